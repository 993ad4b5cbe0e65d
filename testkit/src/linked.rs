//! Two real daemons that are each other's peers.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;
use pvrdma_driver::wait_for;
use tempfile::NamedTempFile;

use crate::{Daemon, binary};

pub const PEER_KEY: [u8; 32] = [0x5a; 32];

/// Where two daemons listen, and the key that they share.
pub struct Peering {
    pub addresses: [SocketAddr; 2],
    key: NamedTempFile,
}

impl Peering {
    /// On loopback. Tests run side by side, so the addresses are unlike those of any other pair.
    pub fn new() -> Result<Self> {
        static PAIRS: AtomicU32 = AtomicU32::new(0);
        let (pair, process) = (PAIRS.fetch_add(1, Ordering::Relaxed), std::process::id());
        let address = |host: u32| {
            let ip = Ipv4Addr::new(
                127,
                1 + (process % 250) as u8,
                (pair / 120) as u8,
                (1 + pair % 120 * 2 + host) as u8,
            );
            TcpListener::bind((ip, 0))?.local_addr()
        };
        Self::at([address(0)?, address(1)?])
    }

    pub fn at(addresses: [SocketAddr; 2]) -> Result<Self> {
        let mut key = NamedTempFile::new()?;
        key.write_all(&PEER_KEY)?;
        Ok(Self { addresses, key })
    }

    /// Starts the daemon of host 0 or 1. The arguments are as for [`Daemon::with_devices`].
    pub fn start(&self, host: usize, devices: &[&str], args: &[&str]) -> Result<Daemon> {
        self.launch(Command::new(binary()), host, devices, args)
    }

    /// The same, by a `command` that ends in the daemon's name.
    pub fn launch(
        &self,
        mut command: Command,
        host: usize,
        devices: &[&str],
        args: &[&str],
    ) -> Result<Daemon> {
        command.arg(format!("--peer-listen={}", self.addresses[host]));
        command.arg(format!("--peer={}", self.addresses[1 - host]));
        command.arg("--peer-key").arg(self.key.path());
        Daemon::launch(command, devices, args)
    }
}

/// Returns once the daemon is linked to its one peer, in both directions.
pub fn await_link(daemon: &Daemon) -> Result<()> {
    let is_linked = || {
        daemon.status_json().is_ok_and(|status| {
            let peer = &status["peers"][0];
            peer.is_object() && peer["problem"].is_null()
        })
    };
    Ok(wait_for("the link", || Ok(is_linked().then_some(())))?)
}
