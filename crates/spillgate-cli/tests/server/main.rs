//! The real binary, over real sockets.

#[path = "../common/mod.rs"]
mod common;

#[test]
fn serves_and_ends_on_sigterm() {
    let mut server = common::Server::start(&[]);
    let mut client = server.connect();
    assert_eq!(client.send(&common::Request::get("/nowhere")).status, 404);
    server.process.signal("TERM");
    assert!(client.is_closed());
    assert!(server.process.await_exit().success());
}
