//! A proxy, and an upstream that the test plays by hand.

use std::io::Read;
use std::net::{Shutdown, SocketAddr, TcpListener};

pub use crate::common::*;

pub const GENEROUS: &str = "rule = [{ name = 'all', limit = '100000/day' }]";
pub const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";
pub const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";

pub struct Proxy {
    pub server: Server,
    pub address: SocketAddr,
}

impl Proxy {
    /// One thread, so that there is one pool.
    pub fn start(policy: &str, upstream: &str, args: &[&str]) -> Self {
        let ours = ["--proxy", "127.0.0.1:0", "--upstream", upstream];
        let server = Server::with_policy(policy, &[&ours, &["--threads", "1"][..], args].concat());
        Self {
            address: server.address_of("Proxy"),
            server,
        }
    }

    pub fn connect(&self) -> Client {
        Client::connect(self.address)
    }

    /// Sends a request on a new connection, and leaves its answer unread.
    pub fn begin(&self, request: &Request) -> Client {
        let mut client = self.connect();
        client.write(request.to_bytes());
        client
    }
}

pub struct Upstream(pub TcpListener);

impl Upstream {
    pub fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Self(listener)
    }

    pub fn url(&self, scheme: &str) -> String {
        format!("{scheme}://{}", self.0.local_addr().unwrap())
    }

    /// The next connection from the proxy.
    #[track_caller]
    pub fn accept(&self) -> Client {
        let (stream, _) = eventually("a connection", || self.0.accept().ok());
        stream.set_nonblocking(false).unwrap();
        Client::over(stream)
    }

    #[track_caller]
    pub fn assert_no_connection(&self) {
        assert!(self.0.accept().is_err(), "the proxy connected");
    }
}

pub fn set_up(args: &[&str]) -> (Proxy, Upstream) {
    set_up_with(GENEROUS, args)
}

pub fn set_up_with(policy: &str, args: &[&str]) -> (Proxy, Upstream) {
    let upstream = Upstream::new();
    (Proxy::start(policy, &upstream.url("http"), args), upstream)
}

/// The head of a request, as the upstream got it.
#[derive(Debug)]
pub struct Seen {
    pub line: String,
    pub headers: Vec<(String, String)>,
}

impl Seen {
    pub fn read(connection: &mut Client) -> Self {
        Self {
            line: connection.read_line(),
            headers: connection.read_headers(),
        }
    }

    /// Every value of the header, joined by "|".
    pub fn header(&self, name: &str) -> String {
        let found = self.headers.iter().filter(|(other, _)| other == name);
        let values: Vec<_> = found.map(|(_, value)| value.as_str()).collect();
        values.join("|")
    }
}

/// Takes `request` through to a new upstream connection, which answers and closes.
pub fn pass(client: &mut Client, upstream: &Upstream, request: impl AsRef<[u8]>) -> Seen {
    client.write(request);
    let mut service = upstream.accept();
    let seen = Seen::read(&mut service);
    service.write("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 2\r\n\r\nok");
    assert_eq!(client.read_reply().body, "ok");
    seen
}

/// Returns once `--upstream-timeout` has run out for a new request, and so for any earlier one.
#[track_caller]
pub fn await_upstream_timeout(proxy: &Proxy, upstream: &Upstream) {
    let mut client = proxy.begin(&Request::get("/"));
    let _silent = upstream.accept();
    client.read_reply().assert_problem(504, "in time");
}

#[track_caller]
pub fn read_bytes(connection: &mut Client, count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    connection.stream.read_exact(&mut bytes).unwrap();
    bytes
}

/// All that arrives until the connection is closed or reset.
#[track_caller]
pub fn read_rest(connection: &mut Client) -> String {
    let mut bytes = Vec::new();
    if let Err(error) = connection.stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Closes a client's connection, and returns once the proxy has noticed.
#[track_caller]
pub fn leave(mut client: Client) {
    (client.stream.get_ref().shutdown(Shutdown::Write)).unwrap();
    read_rest(&mut client);
}

/// Runs an async test, and fails it if it hangs.
pub fn block_on<T>(test: impl Future<Output = T>) -> T {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(PATIENCE, test).await.expect("hung") })
}
