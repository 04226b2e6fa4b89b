//! What `check --envoy-config` takes and refuses.

use crate::support::*;

fn check(text: impl AsRef<[u8]>) -> (bool, String) {
    run(
        &[("a.yaml", text.as_ref())],
        "check --envoy-config a.yaml",
        &[],
    )
}

#[test]
fn a_fault_is_given_with_its_file_line_and_cause() {
    for (descriptors, fault) in [
        ("- value: a", "3: this descriptor needs a `key`"),
        (
            "- key: a\n- key: b\n- key: a",
            "5: this descriptor repeats the key and value of the one at a.yaml:3",
        ),
        (
            "- key: a_b\n- { key: a, value: b }",
            "4: this descriptor repeats",
        ),
        (
            "- key: a\n  ratelimit: {}",
            "4: unknown field \"ratelimit\": did you mean `rate_limit`?",
        ),
        (
            "- key: a\n  value: 1.5",
            "4: `value`: YAML reads this as a decimal number",
        ),
        ("- key: a\n  value: [b]", "4: `value`: expected one value"),
        (
            "- key: a\n  shadow_mode: 'true'",
            "4: `shadow_mode`: expected true or false",
        ),
        (
            "- { key: a, value: b, share_threshold: true }",
            "3: `share_threshold` needs",
        ),
        ("- a", "3: expected a mapping"),
        ("  key: a", "3: `descriptors`: expected a list"),
        ("- key: 'a", "3: this is not YAML"),
        (
            "- key: a\n  rate_limit:\n    unit: seconds",
            "5: `unit`: \"seconds\" is not second,",
        ),
        (
            "- { key: a, rate_limit: { requests_per_unit: 1 } }",
            "3: this limit needs a `unit`",
        ),
        (
            "- { key: a, <1, unlimited: true> }",
            "3: `unit`: an `unlimited` limit takes no unit",
        ),
        (
            "- { key: a, <-1> }",
            "3: `requests_per_unit`: expected a whole number",
        ),
        (
            "- { key: a, <4294967296> }",
            "3: `requests_per_unit`: expected a whole number",
        ),
        (
            "- { key: a, <'5'> }",
            "3: `requests_per_unit`: expected a whole number",
        ),
        (
            "- { key: a, <1, name: n, replaces: [{ name: n }]> }",
            "3: `replaces` names the limit itself",
        ),
        (
            "- { key: a, <1, replaces: [{ name: }]> }",
            "3: this item of `replaces` needs a `name`",
        ),
        (
            "- { key: a, <1, algorithm: leaky-bucket> }",
            "3: `algorithm`: Envoy delays no request",
        ),
        (
            "- { key: a, <1, algorithm: gcra> }",
            "3: `algorithm`: unknown algorithm",
        ),
        ("- { key: a, <1, burst: 5> }", "3: `burst`: "),
        (
            "- { key: a, <1>, algorithm: sliding-log }",
            "3: `algorithm` belongs inside `rate_limit`",
        ),
    ] {
        assert_fails(check(file(descriptors)), &format!("a.yaml:{fault}"));
    }
    assert_fails(
        check("domain:\u{a0}d\ndescriptors: []"),
        "line 1 has a non-breaking space",
    );
    for text in ["", "# nothing\n", "---\n", "descriptors: []", "domain: ''"] {
        assert_fails(check(text), "a.yaml:1: the file needs a `domain`");
    }
    assert_fails(
        run(&[], "check --envoy-config a.yaml", &[]),
        "a.yaml: cannot be read",
    );
    assert_fails(run(&[], "check --envoy-config .", &[]), ". holds no files");
}

#[test]
fn a_file_cannot_grow_without_end() {
    let mut text = String::from("domain: d\nmetadata:\n  - &n0 [a, a]\n");
    for level in 1..40 {
        text += &format!("  - &n{level} [*n{0}, *n{0}]\n", level - 1);
    }
    assert_fails(check(text), "too large once its aliases are written out");
    assert_fails(check("- ".repeat(200)), "nested more than 128 deep");
    assert_fails(check("&a [*a]"), "inside its own anchor");
    assert_fails(check(vec![b'#'; (16 << 20) + 1]), "larger than 16 MiB");
}

#[test]
fn a_generated_file_has_every_field_written_out() {
    let (is_valid, output) = check(
        r#"name: default/gateway/http
domain: default/gateway/http
descriptors:
  - key: httproute/default/api/rule/0/match/0/*
    value: httproute/default/api/rule/0/match/0/*
    rate_limit: null
    descriptors:
      - key: rule-0-match-0
        value: ""
        rate_limit: { requests_per_unit: 5, unit: SECOND, unlimited: false, name: "", replaces: [] }
        descriptors: []
        shadow_mode: false
        detailed_metric: false
        value_to_metric: true
        metadata: { weight: 0.5, anything: [1, 2] }
      - key: free
        rate_limit: { requests_per_unit: 0, unit: UNKNOWN, unlimited: true }
"#,
    );
    assert!(is_valid && !output.contains("warning"), "{output}");
    assert!(
        output.contains("rule-0-match-0): 5 per second (fixed-window) [a.yaml:8]\n"),
        "{output}"
    );
    assert!(output.contains("free): unlimited [a.yaml:16]"), "{output}");
}

#[test]
fn what_upstream_passes_over_in_silence_gets_a_warning() {
    for (descriptors, warning) in [
        (
            "- { key: a, <1, shadow_mode: true> }",
            "3: `shadow_mode` is ignored here",
        ),
        (
            "- { key: a, rate_limit: { unit: day } }",
            "3: this limit has no `requests_per_unit`",
        ),
        (
            "- { key: a, <010> }",
            "3: a leading zero makes this an octal number: 8",
        ),
        ("- key: a\n  key: b", "4: \"key\" is given twice"),
        (
            "---\ndomain: e",
            "4: this is ignored: only the first document",
        ),
    ] {
        let (is_valid, output) = check(file(descriptors));
        assert!(
            is_valid && output.contains(&format!("warning: a.yaml:{warning}")),
            "{output}"
        );
    }
}

#[test]
fn values_keep_their_spelling_and_anchors_work() {
    let limits = "
- { key: k, value: 007, rate_limit: &base { unit: year, requests_per_unit: 1_000 } }
- { key: k, value: yes, rate_limit: *base }
- { key: k, value: '1.50', shadow_mode: on, <0> }";
    let server = serve_with("", |_, directory| {
        let merged = "\n- { key: m, rate_limit: { <<: *base, requests_per_unit: 2 } }";
        std::fs::write(directory.join("limits/d.yaml"), file(limits) + merged).unwrap();
    });
    let answer = ask(&server, "k=007 k=7 k=yes k=true k=1.50 m=a");
    assert_eq!(answer, "200 ok:999/1000 - ok:999/1000 - ok:0/0 ok:1/2");
}

#[test]
fn a_file_saved_on_windows_reads_the_same_and_no_value_is_shown() {
    let text = file("- key: api_key\n  value: hunter2\n  <5>\n");
    let clean = check(&text);
    assert!(
        clean.0 && clean.1.contains("5 per") && !clean.1.contains("hunter2"),
        "{clean:?}"
    );
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(check(&marked), clean);
    assert_eq!(
        check(Vec::from_iter(
            marked.encode_utf16().flat_map(u16::to_le_bytes)
        )),
        clean
    );
}

#[test]
fn files_share_a_domain_only_when_told_to() {
    let (a, b) = (file("- { key: a, <1> }"), file("- { key: b, <2> }"));
    let files = [
        ("a.yaml", a.as_bytes()),
        ("b", b.as_bytes()),
        (".b.swp", b"{"),
        ("b~", b"{"),
    ];
    let args = "check --envoy-config .";
    assert_fails(
        run(&files, args, &[]),
        "./b:1: the domain \"d\" is already declared at ./a.yaml:1",
    );
    let merged = run(&files, &format!("{args} --envoy-merge-domains"), &[]);
    assert!(
        merged.0 && merged.1.contains("d (a)") && merged.1.contains("d (b)"),
        "{merged:?}"
    );
    assert_eq!(
        run(&files, args, &[("MERGE_DOMAIN_CONFIG", "true")]),
        merged
    );
    let twice = "check --envoy-merge-domains --envoy-config b --envoy-config b";
    assert_fails(run(&files, twice, &[]), "b:3: this descriptor repeats");
}

#[test]
fn domains_count_apart_even_if_their_limits_have_one_name_in_metrics() {
    let server = Server::start_with(|command, directory| {
        for (file, domain, name) in [("1.yaml", "a", "b/c"), ("2.yaml", "a/b", "c")] {
            let limit = format!("{{ name: {name}, unit: year, requests_per_unit: 2 }}");
            let text =
                format!("domain: {domain}\ndescriptors: [{{ key: k, rate_limit: {limit} }}]");
            std::fs::write(directory.join(file), text).unwrap();
            command.args(["--envoy-config", file]);
        }
        command.args(["--grpc", "127.0.0.1:0"]);
    });
    for domain in ["a", "a/b"] {
        let mut call = call("k=v");
        call["domain"] = domain.into();
        assert_eq!(ask_json(&server, &call), "200 ok:1/2", "{domain}");
    }
}
