//! Bad input gets an error that names the cause, and charges nothing.

use std::io::Write;

use serde_json::json;

use crate::common::{Client, Request, Server, eventually};
use crate::remaining;

#[test]
fn a_bad_call_names_its_cause() {
    let server = Server::start(&["--limit", "10/h"]);
    let long_key = format!("/v1/check?key={}", "k".repeat(1025));
    let many_parts = json!({"key": vec!["a"; 17]}).to_string();
    let long_rule = json!({"key": "a", "rule": "r".repeat(300)}).to_string();
    let many_all = json!({"all": vec![json!({"key": "a"}); 65]}).to_string();
    let many_calls = json!(vec![json!({"key": "a"}); 10_001]).to_string();
    let nested = format!(r#"{{"key":{}"#, "[".repeat(100_000));
    #[rustfmt::skip]
    let cases = [
        ("/v1/check", "", "key"),
        ("/v1/check?key=", "", "empty"),
        ("/v1/check", r#"{"key":["a",""]}"#, "empty"),
        ("/v1/check", r#"{"key":"a""#, "not valid JSON"),
        ("/v1/check", r#"{"key":"a"} {"key":"a"}"#, "not valid JSON"),
        ("/v1/check", "key=a", "not valid JSON"),
        ("/v1/check", &nested, "recursion limit"),
        ("/v1/check", r#"[{"key":"a"}]"#, "an object"),
        ("/v1/check", r#"{"key":"a","cots":2}"#, "unknown field `cots`"),
        ("/v1/check?key=a&cots=2", "", "unknown field `cots`"),
        ("/v1/check?key=a&rule=defualt", "", "defualt"),
        ("/v1/check?key=a&plan=gold", "", "gold"),
        ("/v1/check", &long_rule, "`rule` must be"),
        ("/v1/check?key=a&cost=-1", "", "`cost` must be"),
        ("/v1/check?key=a&cost=1000000000001", "", "`cost` must be"),
        ("/v1/check", r#"{"key":"a","cost":-1}"#, "`cost` must be"),
        ("/v1/check", r#"{"key":"a","cost":1.5}"#, "`cost` must be"),
        ("/v1/check", r#"{"key":"a","cost":1e30}"#, "`cost` must be"),
        ("/v1/check", r#"{"key":"a","cost":"1"}"#, "`cost` must be"),
        ("/v1/check", r#"{"key":{"id":"a"}}"#, "`key` must be"),
        ("/v1/check", r#"{"key":[]}"#, "`key` must be"),
        ("/v1/check", r#"{"key":[["a"]]}"#, "`key` must be"),
        ("/v1/check", r#"{"key":18446744073709551616}"#, "`key` must be"),
        ("/v1/check?key=%FF", "", "UTF-8"),
        (&long_key, "", "longer than 1024 bytes"),
        ("/v1/check", &many_parts, "more than 16 parts"),
        ("/v1/check", r#"{"key":"a","key":"b"}"#, "`key` is given twice"),
        ("/v1/check?key=a", r#"{"key":"b"}"#, "`key` is given twice"),
        ("/v1/check?key=a&wait=maybe", "", "true or false"),
        ("/v1/check", r#"{"all":[]}"#, "`all` is empty"),
        ("/v1/check", r#"{"key":"a","all":[{"key":"a"}]}"#, "inside each"),
        ("/v1/check", r#"{"all":[{"key":"a"},{"key":"a","rule":"x"}]}"#, "rule"),
        ("/v1/check", &many_all, "more than 64"),
        ("/v1/peek?key=a&wait=true", "", "cannot `wait`"),
        ("/v1/reset?key=a&cost=1", "", "takes no `cost`"),
        ("/v1/batch", r#"{"key":"a"}"#, "an array"),
        ("/v1/batch", r#"[{"key":"a"},{"key":"a","cost":-1}]"#, "call 2: `cost`"),
        ("/v1/batch", r#"[{"key":"a"},{"key":"a","rule":"nope"}]"#, "nope"),
        ("/v1/batch", r#"[{"key":"a","wait":true}]"#, "`wait` cannot"),
        ("/v1/batch?rule=x", r#"[{"key":"a"}]"#, "no query"),
        ("/v1/batch", &many_calls, "more than 10000"),
    ];
    let mut client = server.connect();
    client.send(&Request::post("/v1/check?key=a"));
    for (target, body, cause) in cases {
        let reply = client.send(&Request::post(target).body(body));
        reply.assert_problem(400, cause);
    }
    let latin1 = Request::post("/v1/check").body(b"{\"key\":\"\xe9\"}");
    client.send(&latin1).assert_problem(400, "not UTF-8");
    assert_eq!(remaining(&server, "key=a"), 9);
}

#[test]
fn a_wrong_path_or_method_charges_nothing() {
    let server = Server::start(&["--limit", "10/h"]);
    server.get("/check?key=a").assert_problem(404, "/v1/check");
    let reply = server.get("/v1/check?key=a");
    reply.assert_problem(405, "POST");
    assert_eq!(reply.header("allow"), Some("POST"));
    assert_eq!(remaining(&server, "key=a"), 10);
}

#[test]
fn an_oversized_body_is_refused_whether_announced_sent_or_chunked() {
    let server = Server::start(&["--limit", "10/h"]);
    let announced = Request::post("/v1/batch").header("Content-Length", "99999999999");
    server.send(&announced).assert_problem(413, "4096 KiB");

    let padded = format!(r#"{{"key":"a"}}{}"#, " ".repeat(1_000_000));
    let reply = server.post("/v1/check", &padded);
    reply.assert_problem(413, "128 KiB");

    let chunked = Request::post("/v1/check").header("Transfer-Encoding", "chunked");
    let mut client = server.connect();
    client.write(chunked.to_bytes());
    client.write(format!("{:x}\r\n{padded}\r\n0\r\n\r\n", padded.len()));
    client.read_reply().assert_problem(413, "128 KiB");
    assert_eq!(remaining(&server, "key=a"), 10);

    let mut client = server.connect();
    client.write(chunked.to_bytes());
    client.write("7\r\n{\"key\":\r\n4\r\n\"a\"}\r\n0\r\n\r\n");
    assert_eq!(client.read_reply().json()["remaining"], 9);
}

#[test]
fn what_is_not_http_is_refused() {
    let server = Server::start(&["--limit", "10/h"]);
    let huge_head = Request::post("/v1/check?key=a").header("X-Filler", &"x".repeat(70_000));
    assert_eq!(server.send(&huge_head).status, 431);
    let mut client = server.connect();
    client.write(b"\x16\x03\x01 not HTTP\r\n\r\n");
    assert_eq!(client.read_reply().status, 400);
    assert_eq!(remaining(&server, "key=a"), 10);
}

#[test]
fn unfinished_batches_share_a_cap_and_give_it_back() {
    const BATCH_BYTES: usize = 4 << 20;
    let server = Server::start(&["--limit", "10/h", "--client-timeout", "10min"]);
    let call = r#"[{"key":"a"}]"#;
    let padded = " ".repeat(BATCH_BYTES - call.len()) + call;
    let whole = Request::post("/v1/batch").body(padded).to_bytes();

    // 64 of them fit in 256 MiB, and 68 do not.
    let mut clients = Vec::from_iter((0..68).map(|_| server.connect()));
    for client in &mut clients {
        let stream = client.stream.get_mut();
        // One that is refused may be cut off.
        _ = stream.write_all(&whole[..whole.len() - 1]);
        stream.set_nonblocking(true).unwrap();
    }
    let is_answered = |client: &Client| client.stream.get_ref().peek(&mut [0]).is_ok();
    let refused = eventually("a refusal", || clients.iter().position(is_answered));
    let mut refused = clients.swap_remove(refused);
    refused.stream.get_ref().set_nonblocking(false).unwrap();
    (refused.read_reply()).assert_problem(503, "too many large batches");
    assert!(clients.iter().filter(|it| !is_answered(it)).count() >= 64);
    assert_eq!(server.post("/v1/batch", call).status, 200);
    assert_eq!(remaining(&server, "key=a"), 9);

    drop(clients);
    eventually("room for a large batch", || {
        let mut client = server.connect();
        client.stream.get_mut().write_all(&whole).ok()?;
        (client.read_reply().status == 200).then_some(())
    });
}
