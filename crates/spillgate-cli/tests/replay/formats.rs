//! Access logs and JSON lines, and what happens to lines that cannot be read.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;

use crate::{Desk, assert_has, column, combined};

/// Every line is the same request: a POST to shop.example/cart?id=7 by agent/1 from 192.0.2.1.
const WITH_HOST: &[&str] = &[
    r#"shop.example:443 192.0.2.1 - - [31/Jan/2025:12:00:59 +0000] "POST /cart?id=7 HTTP/1.1" 200 5 "-" "agent/1""#,
    r#"shop.example 192.0.2.1 - Jo Doe [31/Jan/2025:13:00:59 +0100] "POST /cart?id=7 HTTP/2.0" 200 5 "a \"b\" c" "agent/1""#,
    r#"[2025-01-31T12:00:59.000Z] "POST /cart?id=7 HTTP/2" 200 - 0 5 3 2 "192.0.2.1" "agent/1" "id" "shop.example" "10.0.0.2:80""#,
    r#"[2025-01-31T12:00:59.000Z] "POST /cart?id=7 HTTP/1.1" 200 - via_upstream - "-" 0 5 3 2 "-" "agent/1" "id" "shop.example" "10.0.0.2:80" outbound|80||shop 10.0.0.3:1 10.0.0.4:80 192.0.2.1:5555 - default"#,
    r#"h2 2025-01-31T12:00:59.000000Z app/shop/1 192.0.2.1:5555 10.0.0.2:80 0.001 0.002 0.000 200 200 0 5 "POST https://shop.example:443/cart?id=7 HTTP/2.0" "agent/1" - - arn "Root=1" "-""#,
    r#"{"level":"info","ts":1738324859.0,"msg":"handled request","request":{"remote_ip":"10.0.0.9","client_ip":"192.0.2.1","method":"POST","host":"shop.example","uri":"/cart?id=7","headers":{"User-Agent":["agent/1"]}}}"#,
    r#"{"ClientAddr":"192.0.2.1:5555","ClientHost":"192.0.2.1","RequestHost":"shop.example","RequestMethod":"POST","RequestPath":"/cart?id=7","StartUTC":"2025-01-31T12:00:59Z","request_User-Agent":"agent/1","msg":"","time":"2025-01-31T12:01:30Z"}"#,
    r#"{"time_local":"31/Jan/2025:12:00:59 +0000","remote_addr":"192.0.2.1","host":"shop.example","request":"POST \/cart?id=7 HTTP/1.1","http_user_agent":"agent/1"}"#,
    r#"{"msec":"1738324859.000","remote_addr":"192.0.2.1","http_host":"shop.example","request_method":"POST","uri":"/cart","args":"id=7","http_user_agent":"agent/1"}"#,
    "Timestamp,IP,Method,Host,Path,User Agent\n2025-01-31 12:00:59,192.0.2.1,POST,shop.example,/cart?id=7,agent/1",
];
const WITHOUT_HOST: &[&str] = &[
    r#"192.0.2.1 - - [31/Jan/2025:12:00:59 +0000] "POST /cart?id=7" 200 5 "-" "agent/1""#,
    r#"192.0.2.1 - - [31/Jan/2025:12:00:59 +0000] "POST /cart?id=7 HTTP/1.1" 200 5 "-" "agent/1" 90 0.001 [shop-80] [] 10.0.0.2:80 5 0.000 200 id"#,
    r#"192.0.2.1 - [192.0.2.1] - - [31/Jan/2025:12:00:59 +0000] "POST  /cart?id=7   HTTP/1.1" 200 5 "-" "agent/1" 90"#,
    r#"192.0.2.1 - - [31/Jan/2025:12:00:59 +0000] "POST /cart?id=7 HTTP/1.1" 200 5 "-" "agent/1" 12 "router "http://10.0.0.2" 3ms"#,
];

#[test]
fn every_format_gives_the_time_the_client_and_the_request() {
    for (lines, host) in [(WITH_HOST, ", host = 'shop.example'"), (WITHOUT_HOST, "")] {
        let policy = format!(
            "[[rule]]\nname = 'cart'\nlimit = '1/min'\nkey = ['ip', 'query:id', 'header:user-agent']\n\
             match = {{ method = 'POST', path = '/cart'{host} }}"
        );
        for line in lines {
            let desk = Desk::with_log(line).and("policy", &policy);
            assert_eq!(
                desk.summary("log --limit 1/min")["first"],
                "2025-01-31T12:00:59Z",
                "{line}"
            );
            assert_eq!(
                desk.decisions("log --limit 1/min")[0]["key"],
                "192.0.2.1",
                "{line}"
            );
            assert_eq!(
                desk.decisions("log --config policy")[0]["key"],
                "192.0.2.1,7,agent/1",
                "{line}"
            );
        }
    }
}

#[test]
fn clients_are_told_apart_as_a_server_would() {
    let clients = [
        "2001:db8::1",
        "2001:DB8:0::2",
        "::ffff:192.0.2.1",
        "192.0.2.1",
        "[2001:db8::3]:443",
        "crawler.example",
    ];
    let desk = Desk::with_log(clients.map(|client| combined(client, 0, "GET /")).concat());
    let decisions = desk.decisions("log --limit 1/min");
    let (v6, v4) = ("2001:db8::/64", "192.0.2.1");
    assert_eq!(
        column(&decisions, "/key"),
        json!([v6, v6, v4, v4, v6, "crawler.example"])
    );
    assert_eq!(
        column(&decisions, "/allowed"),
        json!([true, false, true, false, false, true])
    );
    assert_eq!(desk.summary("log --limit 1/min")["clients"], 3);
}

#[test]
fn an_ipv4_client_is_one_client_however_it_arrived() {
    let clients = [
        "192.0.2.1",
        "64:ff9b::192.0.2.1",
        "2002:c000:201:7::1",
        "64:ff9b::192.0.2.2",
        "64:ff9b::192.0.2.3",
    ];
    let desk = Desk::with_log(clients.map(|it| combined(it, 0, "GET /")).concat());
    assert_eq!(desk.summary("log --limit 1/min")["clients"], 3);
}

#[test]
fn forwarded_addresses_count_only_behind_a_trusted_proxy() {
    let trailing = combined("10.0.0.1", 0, "GET /").replace('\n', " \"198.51.100.9, 192.0.2.1\"\n");
    let leading = [
        "198.51.100.9, 192.0.2.1, 10.0.0.1",
        "\"192.0.2.1, 10.0.0.2\" 10.0.0.1",
    ];
    for line in leading
        .map(|clients| combined(clients, 0, "GET /"))
        .into_iter()
        .chain([trailing])
    {
        let desk = Desk::with_log(&line);
        let (out, notes) = desk.text("log --limit 1/min --decisions");
        assert_has(&out, r#""key":"10.0.0.1""#);
        assert_has(&notes, "--trusted-proxies");
        assert_eq!(
            desk.decisions("log --limit 1/min --trusted-proxies 10.0.0.0/8")[0]["key"],
            "192.0.2.1",
            "{line}"
        );
    }
}

#[test]
fn json_fields_can_be_named() {
    let desk = Desk::with_log(
        r#"[
        {"At": 1738324859.25, "user": {"id": 42}, "usage": {"tokens": 7}, "ip": "192.0.2.1"},
        {"At": "2025-01-31T12:00:59.5Z", "user": {"id": "42"}, "usage": {"tokens": "4"}, "ip": "192.0.2.2"},
        {"At": 1738324860, "user": null, "usage": {"tokens": 0}, "ip": "192.0.2.3"}
        ]"#,
    );
    let decisions =
        desk.decisions("log --limit 10/min --time at --key user.id --cost usage.tokens");
    assert_eq!(column(&decisions, "/key"), json!(["42", "42", "192.0.2.3"]));
    assert_eq!(column(&decisions, "/remaining"), json!([3, 3, 10]));
    assert_eq!(decisions[1]["retry_after"], 59.75);
    desk.assert_fails("log --limit 10/min", "--time NAME");
    desk.assert_fails(
        "log --limit 10/min --time at --cost tokens",
        "no cost in \"tokens\"",
    );
    desk.assert_fails(
        "log --limit 10/min --time at --key usr",
        "no line has \"usr\", which --key names",
    );
}

#[test]
fn gzip_and_standard_input_give_the_same_result() {
    let line = combined("192.0.2.1", 0, "GET /");
    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    gzip.write_all(line.as_bytes()).unwrap();
    let packed = gzip.finish().unwrap().repeat(2);
    let desk = Desk::with_log(&packed)
        .and("plain", line.repeat(2))
        .and("cut", &packed[..packed.len() - 12]);
    let expected = desk.decisions("plain --limit 1/min");
    assert_eq!(expected.len(), 2);
    for source in ["log ", "- ", ""] {
        assert_eq!(desk.decisions(&format!("{source}--limit 1/min")), expected);
    }
    desk.assert_fails("cut --limit 1/min", "cut: the gzip data is cut short");
}

#[test]
fn unreadable_lines_are_counted_and_the_first_few_shown() {
    let good = combined("192.0.2.1", 0, "GET /");
    let log = [
        good.repeat(6000),
        "rubbish\n\n".to_owned(),
        good.replace("31/Jan", "31/Feb"),
        good.replace("GET /", &"x".repeat(3 << 20)),
        "{\"ts\":1738324859,\"msg\":\"server started\"}\n".to_owned(),
        "{\"time\":\n".repeat(3),
        "{\"ts\":1738324859,\"logger\":\"http.log.error\",\"ip\":\"192.0.2.1\"}\n".to_owned(),
        good,
    ];
    let desk = Desk::with_log(log.concat());
    let summary = desk.summary("log --limit 1/min");
    assert_eq!(
        (&summary["requests"], &summary["unreadable"]["count"]),
        (&json!(6001), &json!(8))
    );
    let first = summary["unreadable"]["first"].as_array().unwrap();
    assert_eq!(
        column(first, "/line"),
        json!([6001, 6003, 6004, 6005, 6006])
    );
    let (_, warnings) = desk.text("log --limit 1/min");
    for part in [
        "8 lines could not be read",
        "log:6001: not in a known format: rubbish",
        "log:6004: longer than 1 MiB",
    ] {
        assert_has(&warnings, part);
    }
}

#[test]
fn a_log_with_nothing_to_read_fails_and_says_what_was_expected() {
    for content in [
        "",
        "hello\nworld\n",
        "time,key\n",
        "[{\"time\":1},{\"time\":2}]",
        "{\n \"time\": 1\n}\n",
    ] {
        Desk::with_log(content).assert_fails("log --limit 1/min", "Expected one of:");
    }
    Desk::with_log(b"PK\x03\x04").assert_fails("log --limit 1/min", "save it as CSV");
    let desk = Desk::with_log(combined("192.0.2.1", 0, "GET /")).and("notes", "hello");
    desk.assert_fails("log notes --limit 1/min", "no request found in notes");
    desk.assert_fails("log absent --limit 1/min", "absent: ");
    desk.assert_fails("log --limit 1/min --key user", "this is a plain access log");
}
