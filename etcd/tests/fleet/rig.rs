//! An etcd in a temporary folder, and daemons that use it.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use pvrdma_driver::{DaemonProcess, Node, numbered_gid};
use pvrdma_testkit::{Daemon, binary};
use serde_json::Value;
use tempfile::TempDir;

pub struct Fleet {
    etcd: DaemonProcess,
    command: Command,
    pub endpoint: String,
    /// Host H has this address plus H, and etcd has host 254's.
    subnet: Ipv4Addr,
    pub folder: TempDir,
}

/// Asks seldom, since each question starts a process.
pub fn eventually(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !holds()? {
        ensure!(
            start.elapsed() < Duration::from_secs(90),
            "it never held that {what}"
        );
        std::thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}

impl Fleet {
    pub fn start() -> Result<Self> {
        Self::start_with("http", |_, _| Ok(()))
    }

    /// `prepare` gets etcd's command, which runs in the folder, and its address.
    pub fn start_with(
        scheme: &str,
        prepare: impl FnOnce(&mut Command, Ipv4Addr) -> Result<()>,
    ) -> Result<Self> {
        static FLEETS: AtomicU8 = AtomicU8::new(0);
        let number = FLEETS.fetch_add(1, Ordering::Relaxed);
        let subnet = Ipv4Addr::new(127, 1 + (std::process::id() % 250) as u8, 200 + number, 0);
        let (ip, folder) = (Ipv4Addr::from_bits(subnet.to_bits() + 254), TempDir::new()?);
        let free = [TcpListener::bind((ip, 0))?, TcpListener::bind((ip, 0))?];
        let endpoint = format!("{scheme}://{}", free[0].local_addr()?);
        let cluster = format!("http://{}", free[1].local_addr()?);
        drop(free);
        let mut command = Command::new("etcd");
        command.current_dir(&folder).args([
            format!("--listen-client-urls={endpoint}"),
            format!("--advertise-client-urls={endpoint}"),
            format!("--listen-peer-urls={cluster}"),
            format!("--initial-advertise-peer-urls={cluster}"),
            format!("--initial-cluster=default={cluster}"),
        ]);
        command
            .stdout(Stdio::null())
            .stderr(File::create(folder.path().join("log"))?);
        prepare(&mut command, ip)?;
        fs::write(folder.path().join("peer-key"), [0x5a; 32])?;
        fs::set_permissions(
            folder.path().join("peer-key"),
            fs::Permissions::from_mode(0o600),
        )?;
        let etcd = DaemonProcess::start(&mut command, &[])
            .context("cannot run etcd; `cargo xtask setup` installs it")?;
        Ok(Self {
            etcd,
            command,
            endpoint,
            subnet,
            folder,
        })
    }

    pub fn kill_etcd(&mut self) -> Result<()> {
        Ok(self.etcd.stop(Signal::SIGKILL).map(drop)?)
    }

    pub fn restart_etcd(&mut self) -> Result<()> {
        self.etcd = DaemonProcess::start(&mut self.command, &[])?;
        Ok(())
    }

    pub fn etcdctl(&self, args: &[&str]) -> Result<String> {
        let mut command = Command::new("etcdctl");
        command
            .env("ETCDCTL_API", "3")
            .args(["--endpoints", &self.endpoint]);
        let output = command.args(args).output().context("cannot run etcdctl")?;
        ensure!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(String::from_utf8(output.stdout)?)
    }

    pub fn keys(&self) -> Result<Vec<String>> {
        let keys = self.etcdctl(&["get", "--prefix", "/pvrdmad/", "--keys-only"])?;
        Ok(keys.split_whitespace().map(Into::into).collect())
    }

    pub fn revision(&self) -> Result<u64> {
        let answer: Value =
            serde_json::from_str(&self.etcdctl(&["get", "a", "--write-out=json"])?)?;
        answer["header"]["revision"].as_u64().context("no revision")
    }

    pub fn address(&self, host: u8) -> SocketAddr {
        (
            Ipv4Addr::from_bits(self.subnet.to_bits() + u32::from(host)),
            17820,
        )
            .into()
    }

    /// Starts a daemon, which may not have reached etcd yet. `args` may name endpoints to try first.
    pub fn launch(&self, host: u8, devices: &[&str], args: &[&str]) -> Result<Daemon> {
        let mut command = Command::new(binary());
        command.current_dir(&self.folder).args(args);
        command.args(["--peer-key=peer-key", "--etcd", &self.endpoint]);
        command.arg(format!("--peer-listen={}", self.address(host)));
        Daemon::launch(command, devices, &[])
    }

    pub fn join(&self, host: u8, devices: &[&str], args: &[&str]) -> Result<Daemon> {
        let daemon = self.launch(host, devices, args)?;
        await_etcd(&daemon).with_context(|| daemon.log())?;
        Ok(daemon)
    }

    /// Boots a guest, and waits until etcd has its claim.
    pub fn boot_and_claim(
        &self,
        host: u8,
        daemon: &Daemon,
        device: usize,
        number: usize,
    ) -> Result<Node> {
        let node = boot(daemon, device, number)?;
        let claim = format!(
            "/pvrdmad/{}/devices/device{device}/claims/default/{}",
            self.address(host),
            node.gid
        );
        eventually("etcd has the claim", || Ok(self.keys()?.contains(&claim)))?;
        Ok(node)
    }
}

pub fn boot(daemon: &Daemon, device: usize, number: usize) -> Result<Node> {
    Ok(Node::new(daemon.guest(device)?, numbered_gid(number))?)
}

pub fn await_etcd(daemon: &Daemon) -> Result<()> {
    eventually("it is in step with etcd", || {
        Ok(daemon.status_json()?["etcd"]["problem"].is_null())
    })
}

pub fn await_others(daemon: &Daemon, count: usize) -> Result<()> {
    let what = format!("it knows {count} other daemons");
    eventually(&what, || {
        Ok(daemon.status_json()?["etcd"]["daemons"] == count)
    })
}

/// The peers that it has needed.
pub fn peers(daemon: &Daemon) -> Result<Vec<String>> {
    let status = daemon.status_json()?;
    let peers = status["peers"].as_array().context("no peers")?.iter();
    Ok(peers
        .filter_map(|peer| Some(peer["name"].as_str()?.into()))
        .collect())
}

/// Its `pvrdmad-etcd`, which is the child of its broker.
pub fn client_of(daemon: &Daemon) -> Result<Pid> {
    let child = |parent: Pid| -> Result<_> {
        let children = fs::read_to_string(format!("/proc/{parent}/task/{parent}/children"))?;
        Ok(Pid::from_raw(children.trim().parse()?))
    };
    child(child(daemon.process.pid())?)
}
