//! One of two hosts with an RDMA device. These tests change its network, so it is a lab guest.

use std::env;
use std::io::Write;
use std::net::IpAddr;
use std::process::{Child, Command};
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use pvrdma_conformance::endpoint::GuestEndpoint;
use pvrdma_driver::{Context, Node, numbered_gid};
use pvrdma_testkit::{Daemon, ib_device, verbs_args};
use tempfile::NamedTempFile;

/// The NIC under the lab's rxe.
pub const NIC: &str = "lan0";

/// How a guest is set up.
#[derive(Clone, Default)]
pub struct Role {
    pub network: String,
    /// It has the host's GID as its own.
    pub granted: bool,
    /// Its objects are the kernel's.
    pub kernel: bool,
    /// Its host drops some of the RoCE packets that arrive.
    pub lossy: bool,
}

#[derive(Clone)]
pub struct Host {
    pub device: String,
    pub address: IpAddr,
    pub peer: IpAddr,
}

impl Host {
    /// `CONFORMANCE_HOSTS` holds this host's address and the other's, with a comma between.
    pub fn from_environment() -> Option<Self> {
        let hosts = env::var("CONFORMANCE_HOSTS").ok()?;
        let addresses = hosts
            .split(',')
            .map(|text| text.parse().expect("an IP address"));
        let addresses: Vec<_> = addresses.collect();
        Some(Self {
            device: ib_device()?,
            address: addresses[0],
            peer: addresses[1],
        })
    }

    /// A new daemon that is linked to the other host's, with one guest.
    pub fn guest(&self, role: &Role) -> Result<(GuestEndpoint, Option<Loss>)> {
        let mut key = NamedTempFile::new()?;
        key.write_all(&[0x5a; 32])?;
        let mut args = verbs_args(&self.device);
        args.push(format!("--peer={}", self.peer));
        args.push(format!("--peer-key={}", key.path().display()));
        let args: Vec<_> = args.iter().map(String::as_str).collect();

        let mut options = format!("network={}", role.network);
        let mut gid = numbered_gid((self.address > self.peer).into());
        if role.granted {
            options += &format!(",host-gid={}", self.address);
            gid = self.address.into();
        }
        let daemon = Arc::new(Daemon::with_devices(&[&options], &args)?);
        let mut node = Node::new(daemon.guest(0)?, gid)?;
        if role.kernel {
            node.context = Context::KERNEL;
        }
        let loss = role.lossy.then(Loss::start).transpose()?;
        Ok((GuestEndpoint::new(node, Some((daemon, 0))), loss))
    }
}

pub fn has_rxe() -> bool {
    ib_device().is_some_and(|device| device.starts_with("rxe"))
}

/// Runs a program with arguments, and returns its output.
pub fn run(words: &[&str]) -> Result<String> {
    let output = Command::new(words[0]).args(&words[1..]).output();
    let output = output.with_context(|| format!("cannot run {}", words[0]))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{words:?} failed: {complaint}");
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Removes the rxe `device`, and adds it again. The removal waits for whoever has it open.
pub fn replace_device(device: &str) -> Result<Child> {
    let script = "rdma link delete \"$0\" && rdma link add \"$0\" type rxe netdev \"$1\"";
    Ok(Command::new("sh")
        .args(["-c", script, device, NIC])
        .spawn()?)
}

/// While it lives, this host drops 5% of the RoCE packets that arrive, at random.
pub struct Loss(());

impl Loss {
    pub fn start() -> Result<Self> {
        let rules = "table ip loss { chain input { type filter hook input priority 0; \
            udp dport 4791 numgen random mod 100 < 5 counter drop; }; }";
        run(&["nft", rules]).map(|_| Self(()))
    }

    pub fn dropped(&self) -> Result<u64> {
        let table = run(&["nft", "list table ip loss"])?;
        let mut words = table
            .split_whitespace()
            .skip_while(|&word| word != "packets");
        Ok(words.nth(1).context("the rule has no counter")?.parse()?)
    }
}

impl Drop for Loss {
    fn drop(&mut self) {
        let _ = run(&["nft", "delete table ip loss"]);
    }
}
