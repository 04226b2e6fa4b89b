//! A loopback relay that makes a server seem far away.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

/// Passes connections on to a port, late. Dropping it closes its own port.
pub struct Relay {
    address: SocketAddr,
    link: Arc<Link>,
}

#[derive(Default)]
struct Link {
    one_way: Duration,
    is_cut: AtomicBool,
    is_closed: AtomicBool,
    messages: AtomicU64,
}

impl Relay {
    /// Relays to `port` on loopback, adding half of `round_trip` each way.
    pub fn to(port: u16, round_trip: Duration) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let link = Arc::new(Link {
            one_way: round_trip / 2,
            ..Link::default()
        });
        let relay = Self {
            address: listener.local_addr().unwrap(),
            link: link.clone(),
        };
        thread::spawn(move || {
            let clients = listener.incoming().flatten();
            for client in clients.take_while(|_| !link.is_closed.load(SeqCst)) {
                if let Ok(server) = TcpStream::connect((Ipv4Addr::LOCALHOST, port)) {
                    carry(&client, &server, &link, true);
                    carry(&server, &client, &link, false);
                }
            }
        });
        relay
    }

    /// Where clients connect.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// While the link is cut, a connection is dropped as soon as it sends anything.
    pub fn set_cut(&self, is_cut: bool) {
        self.link.is_cut.store(is_cut, SeqCst);
    }

    /// How many writes clients have made. Two that arrive together count as one.
    pub fn messages(&self) -> u64 {
        self.link.messages.load(SeqCst)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.link.is_closed.store(true, SeqCst);
        let _wakes_the_listener = TcpStream::connect(self.address);
    }
}

/// One thread reads and another writes, so that the delay does not limit the rate.
fn carry(from: &TcpStream, to: &TcpStream, link: &Arc<Link>, is_from_client: bool) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    let (link, (sender, on_the_way)) = (link.clone(), mpsc::channel());
    let _ = to.set_nodelay(true);
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            link.messages.fetch_add(is_from_client.into(), SeqCst);
            let message = (Instant::now() + link.one_way, buffer[..length].to_vec());
            if link.is_cut.load(SeqCst) || sender.send(message).is_err() {
                break;
            }
        }
    });
    thread::spawn(move || {
        for (due, bytes) in on_the_way {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            if to.write_all(&bytes).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}
