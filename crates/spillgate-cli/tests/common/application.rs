//! The service being protected: it answers 200 with the request it got. A request with the header
//! `Own-Remaining` is told of a limit of the service's own.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

pub struct Application {
    pub address: SocketAddr,
    requests: Arc<AtomicUsize>,
}

impl Application {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let application = Self {
            address: listener.local_addr().unwrap(),
            requests: Arc::default(),
        };
        let requests = Arc::clone(&application.requests);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let requests = Arc::clone(&requests);
                thread::spawn(move || echo(&stream, &requests));
            }
        });
        application
    }

    /// How many requests have reached it.
    pub fn requests(&self) -> usize {
        self.requests.load(Ordering::SeqCst)
    }
}

fn echo(mut stream: &TcpStream, requests: &AtomicUsize) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    let mut request = String::new();
    while !request.ends_with("\r\n\r\n") {
        if reader.read_line(&mut request)? == 0 {
            return Ok(());
        }
    }
    let length = (request.to_lowercase().lines())
        .find_map(|line| line.strip_prefix("content-length:")?.trim().parse().ok());
    reader
        .take(length.unwrap_or(0))
        .read_to_string(&mut request)?;
    requests.fetch_add(1, Ordering::SeqCst);
    let length = request.len();
    let own_limit = (request.to_lowercase().lines())
        .find_map(|line| Some(line.strip_prefix("own-remaining:")?.to_owned()))
        .map(|left| format!("X-RateLimit-Limit: 5000\r\nX-RateLimit-Remaining:{left}\r\n"))
        .unwrap_or_default();
    let head = format!(
        "HTTP/1.1 200 OK\r\n{own_limit}Content-Length: {length}\r\nConnection: close\r\n\r\n"
    );
    let body = if request.starts_with("HEAD ") {
        ""
    } else {
        &request
    };
    stream.write_all((head + body).as_bytes())
}
