//! A bad call names its cause, and loses nothing.

use serde_json::json;

use crate::fleet::*;

const POLICY: &str = "rule = [
    { name = 'default', limit = '1000/day', pause = '1h' },
    { name = 'plain', limit = '1000/day' },
]";

#[test]
fn it_is_refused_and_the_ticket_stays_good() {
    let server = Server::with_policy(POLICY, &[]);
    let ticket = reserve(&server, json!({"key": "a", "cost": 100}));
    let (long, deep) = ("A".repeat(100_000), "[".repeat(50_000));
    for (target, body, cause) in [
        ("reserve", "", "key"),
        ("reserve?key=a&cost=-1", "", "`cost` must be"),
        ("reserve?key=a&rule=nope", "", "unknown rule"),
        ("reserve?key=a&ticket=T", "", "unknown field `ticket`"),
        ("reserve?key=a&retry_after=1", "", "/v1/pause"),
        ("settle", "", "`ticket` must be"),
        ("settle", "{", "not valid JSON"),
        ("settle", "[]", "an object such as"),
        ("settle", r#"{"ticket":5}"#, "`ticket` must be"),
        ("settle", r#"{"ticket":"é"}"#, "not a ticket"),
        (
            "settle",
            &format!(r#"{{"ticket":"{long}"}}"#),
            "not a ticket",
        ),
        (
            "settle?ticket=T",
            &format!(r#"{{"cost":{deep}"#),
            "not valid JSON",
        ),
        ("settle?ticket=%ff", "", "UTF-8"),
        ("settle?ticket=T&cost=1", r#"{"cost":2}"#, "given twice"),
        ("settle?ticket=T", r#"{"cost":1,"cost":2}"#, "given twice"),
        ("settle?ticket=T&costs=1", "", "unknown field `costs`"),
        ("settle?ticket=T&cost=", "", "`cost` must be"),
        ("settle?ticket=T&cost=-1", "", "`cost` must be"),
        ("settle?ticket=T&cost=1000000000001", "", "`cost` must be"),
        ("settle?ticket=T", r#"{"cost":1.5}"#, "`cost` must be"),
        ("settle?ticket=T", r#"{"cost":1e99}"#, "`cost` must be"),
        (
            "settle?ticket=T",
            r#"{"cost":{"default":"1"}}"#,
            "`cost` must be",
        ),
        (
            "settle?ticket=T",
            r#"{"cost":{"defualt":1}}"#,
            "unknown rule",
        ),
        ("settle?ticket=T&status=99", "", "`status` must be"),
        ("settle?ticket=T&status=ok", "", "`status` must be"),
        ("renew", "", "`ticket` must be"),
        ("renew?ticket=x", "", "not a ticket"),
        ("renew?ticket=T&cost=1", "", "unknown field `cost`"),
        ("pause?key=a", "", "needs `retry_after`"),
        ("pause?retry_after=1", "", "key"),
        ("pause?key=a&retry_after=", "", "`retry_after` must be"),
        ("pause?key=a&retry_after=soon", "", "`retry_after` must be"),
        (
            "pause?key=a",
            r#"{"retry_after":-1}"#,
            "`retry_after` must be",
        ),
        (
            "pause?key=a",
            r#"{"retry_after":-0.5}"#,
            "`retry_after` must be",
        ),
        ("pause?key=a&retry-after=1", "", "retry_after"),
        ("pause?key=a&retry_after=1&cost=1", "", "no `cost`"),
        ("pause?key=a&retry_after=1&wait=true", "", "no `wait`"),
        ("pause?key=a&retry_after=1&rule=plain", "", "`pause = true`"),
    ] {
        println!("{target} {body:.60}");
        let target = format!("/v1/{}", target.replace("=T", &format!("={ticket}")));
        server.post(&target, body).assert_problem(400, cause);
    }
    // As a shell script might send it: with the line's end, and a whole number as a float.
    let settlement = json!({"ticket": ticket + "\n", "cost": 40.0, "status": null});
    let settled = call(&server, "/v1/settle", settlement);
    assert_eq!(settled, json!({"settled": true, "remaining": 960}));
    let paused = call(
        &server,
        "/v1/pause",
        json!({"key": "a", "retry_after": 1e30}),
    );
    assert_eq!(paused["paused_for"], 3600.0);
}
