//! What every listening port shares: threads, accepting, connection limits, stalled clients and
//! the drain at shutdown. It speaks no protocol; a handler does.
//!
//! Each thread runs its own single-threaded runtime and a connection stays on the thread it was
//! dealt to, so handlers need not be `Send` and can keep state per thread without locks.

mod admission;
mod buffers;
mod shutdown;
mod socket;
mod watch;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Context;
use tokio::net::TcpListener;
use tokio::runtime::{self, LocalRuntime};
use tokio::sync::mpsc;
use tokio::task::spawn_local;

use crate::settings::ProcessSettings;
use admission::Refusals;
pub use admission::{Places, Slot};
pub use buffers::{Account, Buffers, Held, STEP_BYTES, Unsent};
pub use shutdown::Shutdown;
use shutdown::Stage;
pub use socket::Socket;
use watch::Watches;
pub use watch::{Busy, Watch};

/// Connections that the kernel may queue for us; it lowers this to its own maximum.
const BACKLOG: i32 = 4096;

/// How one port treats its clients.
#[derive(Clone)]
pub struct Options {
    /// The most connections open at once. One client may take half of those that others leave.
    pub max_connections: usize,
    /// Says which peers speak for many clients, and so may use every connection.
    pub is_shared_peer: Arc<dyn Fn(IpAddr) -> bool + Send + Sync>,
    /// How long a client may take over a whole request head, or to take any more of a response.
    pub client_timeout: Duration,
    /// Whether clients speak HTTP without TLS, and so can be told why they are dropped.
    pub plain_http: bool,
    /// The cap on requests and unread answers, which ports share.
    pub buffers: Arc<Buffers>,
}

/// An accepted connection, as a handler gets it.
pub struct Connection {
    /// The stream. It counts against the connection limit until it is dropped.
    pub socket: Socket,
    /// The other end.
    pub peer: SocketAddr,
    /// Where the handler says that a request is in progress, and learns of the drain.
    pub watch: Watch,
}

struct Accepted {
    stream: std::net::TcpStream,
    peer: SocketAddr,
    slot: Slot,
}

/// Starts one port's share of the work on the thread that calls it.
type StartOnThread = Box<dyn FnOnce() -> tokio::task::JoinHandle<()> + Send>;

struct Port {
    listener: std::net::TcpListener,
    options: Options,
    threads: Vec<mpsc::UnboundedSender<Accepted>>,
}

/// The ports of one process and the threads that serve them.
pub struct Listeners {
    runtime: LocalRuntime,
    ports: Vec<Port>,
    threads: Vec<Vec<StartOnThread>>,
    shutdown: Shutdown,
    signals: shutdown::Signals,
}

impl Listeners {
    /// From here on SIGTERM and SIGINT ask for a drain instead of ending the process.
    pub fn new(threads: NonZeroUsize) -> io::Result<Self> {
        let runtime = new_runtime()?;
        let signals = runtime.block_on(async { shutdown::Signals::new() })?;
        Ok(Self {
            runtime,
            ports: Vec::new(),
            threads: (0..threads.get()).map(|_| Vec::new()).collect(),
            shutdown: Shutdown::new(),
            signals,
        })
    }

    /// The first thread's runtime, for set-up that is async and for background tasks.
    pub fn runtime(&self) -> &LocalRuntime {
        &self.runtime
    }

    /// How far shutdown has come.
    pub fn shutdown(&self) -> Shutdown {
        self.shutdown.clone()
    }

    /// Binds `address` and returns it with its actual port.
    ///
    /// `new_handler` is called once on each thread, inside its runtime. The handler it returns is
    /// called for each connection, and its future is spawned.
    pub fn listen<H, F>(
        &mut self,
        address: SocketAddr,
        options: Options,
        new_handler: impl Fn() -> H + Send + Sync + 'static,
    ) -> anyhow::Result<SocketAddr>
    where
        H: Fn(Connection) -> F + 'static,
        F: Future<Output = ()> + 'static,
    {
        let listener = bind(address).with_context(|| format!("cannot listen on {address}"))?;
        let address = listener.local_addr()?;
        let new_handler = Arc::new(new_handler);
        let mut senders = Vec::new();
        for thread in &mut self.threads {
            // The connection limit bounds this queue.
            let (sender, receiver) = mpsc::unbounded_channel();
            senders.push(sender);
            let (new_handler, options) = (Arc::clone(&new_handler), options.clone());
            let shutdown = self.shutdown.clone();
            thread.push(Box::new(move || {
                spawn_local(serve(receiver, new_handler(), options, shutdown))
            }));
        }
        self.ports.push(Port {
            listener,
            options,
            threads: senders,
        });
        Ok(address)
    }

    /// Serves until a signal has come and the drain is over, then runs `last`.
    pub fn run(
        mut self,
        settings: &ProcessSettings,
        last: impl Future<Output = ()>,
    ) -> io::Result<()> {
        let (delay, timeout) = (settings.drain_delay, settings.drain_timeout);
        let first = self.threads.remove(0);
        let mut others = Vec::new();
        for ports in self.threads {
            let builder = thread::Builder::new().name("spillgate-worker".into());
            let run = || new_runtime().map(|runtime| runtime.block_on(work(ports)));
            others.push(builder.spawn(run)?);
        }
        self.runtime.block_on(async {
            for port in self.ports {
                let listener = TcpListener::from_std(port.listener)?;
                let shutdown = self.shutdown.clone();
                spawn_local(accept(listener, port.options, port.threads, shutdown));
            }
            spawn_local(self.shutdown.clone().follow(self.signals, delay, timeout));
            work(first).await;
            // This runtime keeps the drain's clock, so it must outlive the other threads.
            let panicked = |_| io::Error::other("a worker thread panicked");
            let join =
                move || (others.into_iter()).try_for_each(|it| it.join().map_err(panicked)?);
            let joined = tokio::task::spawn_blocking(join).await;
            last.await;
            joined?
        })
    }
}

fn new_runtime() -> io::Result<LocalRuntime> {
    runtime::Builder::new_current_thread()
        .enable_all()
        .build_local(runtime::LocalOptions::default())
}

fn bind(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let domain = socket2::Domain::for_address(address);
    let socket = socket2::Socket::new(domain, socket2::Type::STREAM, None)?;
    // On Windows the same option would let two servers take one port.
    socket.set_reuse_address(cfg!(unix))?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

async fn work(ports: Vec<StartOnThread>) {
    let tasks: Vec<_> = ports.into_iter().map(|start| start()).collect();
    for task in tasks {
        // A panic has been printed already, and the other ports can go on.
        let _ = task.await;
    }
}

/// Deals connections to the threads in turn, until the drain begins.
async fn accept(
    listener: TcpListener,
    options: Options,
    threads: Vec<mpsc::UnboundedSender<Accepted>>,
    shutdown: Shutdown,
) {
    let mut turns = threads.iter().cycle();
    let (places, refusals) = (Places::new(&options), Refusals::default());
    let mut deal = |stream, peer: SocketAddr| match places.take(peer.ip().to_canonical()) {
        Ok(slot) => {
            _ = turns
                .next()
                .map(|it| it.send(Accepted { stream, peer, slot }))
        }
        Err(cause) => refusals.refuse(stream, cause, &options),
    };
    let mut draining = std::pin::pin!(shutdown.reached(Stage::Draining));
    loop {
        let accepted = tokio::select! {
            biased;
            () = &mut draining => break,
            accepted = listener.accept() => accepted,
        };
        match accepted.and_then(|(stream, peer)| Ok((stream.into_std()?, peer))) {
            Ok((stream, peer)) => deal(stream, peer),
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                // Usually out of file descriptors, which trying again at once would not mend.
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
        }
    }
    // Closing the port would reset clients that the kernel has already connected.
    if let Ok(listener) = listener.into_std() {
        let queued = std::iter::from_fn(|| listener.accept().ok());
        for (stream, peer) in queued.take(BACKLOG as usize) {
            if stream.set_nonblocking(true).is_ok() {
                deal(stream, peer);
            }
        }
    }
}

/// One port on one thread. Ends when its connections have drained or the time for that is up.
async fn serve<H, F>(
    mut accepted: mpsc::UnboundedReceiver<Accepted>,
    handler: H,
    options: Options,
    shutdown: Shutdown,
) where
    H: Fn(Connection) -> F,
    F: Future<Output = ()> + 'static,
{
    let mut watches = Watches::new(options.client_timeout);
    loop {
        tokio::select! {
            () = watches.sweep() => {}
            next = accepted.recv() => {
                let Some(Accepted { stream, peer, slot }) = next else { break };
                let watch = watches.add(&options.buffers);
                if let Ok(socket) = Socket::new(stream, slot, watch.clone(), options.plain_http) {
                    spawn_local(handler(Connection { socket, peer, watch }));
                }
            }
        }
    }
    tokio::select! {
        () = watches.drain() => {}
        () = shutdown.reached(Stage::Over) => {}
    }
}
