//! Redis servers. Every call blocks, and panics if it fails.

use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;
use std::thread;
use std::time::Duration;

use crate::process::{Port, Process};

/// One server that saves nothing. Dropping it kills it.
pub struct Server {
    _process: Process,
    port: Port,
}

impl Server {
    /// Starts `redis-server`, and waits until it listens.
    pub fn start() -> Self {
        let port = Port::reserve();
        let mut command = Command::new("redis-server");
        command.args([
            "--bind",
            "127.0.0.1",
            "--save",
            "",
            "--port",
            &port.number.to_string(),
        ]);
        let mut process = Process::spawn(&mut command, &port);
        while TcpStream::connect((Ipv4Addr::LOCALHOST, port.number)).is_err() {
            assert!(
                !process.has_exited(),
                "Redis did not start:\n{}",
                port.log()
            );
            thread::sleep(Duration::from_millis(5));
        }
        Self {
            _process: process,
            port,
        }
    }

    /// Its store URL.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port.number)
    }
}
