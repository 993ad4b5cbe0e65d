//! One host's `pvrdmad`, with one device for each of its guests.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::Sender;

use anyhow::{Context, Result, ensure};
use pvrdma_fd_store::FdStore;
use serde_json::Value;

use super::guest::Guest;
use super::process::{Event, Process, tethered};
use super::{Backend, Lab, Source, Transport};

pub struct Daemon {
    process: Process,
    program: PathBuf,
    control: PathBuf,
    sockets: Vec<PathBuf>,
}

impl Daemon {
    pub fn start(
        program: PathBuf,
        lab: &Lab,
        host: u8,
        guests: &[Guest],
        run_folder: &Path,
        store: &mut FdStore,
        events: &Sender<Event>,
    ) -> Result<Self> {
        let control = run_folder.join(format!("host{host}.control"));
        let mut sockets = vec![control.clone()];
        let [shell, words @ ..] = FdStore::LAUNCHER;
        let mut command = tethered(shell);
        command.args(words).arg(&program);
        command.arg("--control").arg(&control);
        for guest in guests.iter().filter(|guest| guest.host == host) {
            let socket = guest.device_socket();
            let mut device = format!("socket={},name={}", socket.display(), guest.device_name());
            device += &match guest.transport {
                Some(Transport::VfioUser) => ",transport=vfio-user".to_owned(),
                _ => format!(",mac={}", guest.mac(0)),
            };
            command.args(["--device", &device]);
            sockets.push(socket);
            if lab.board.has_spare_device {
                let (socket, name) = (guest.path("spare"), guest.spare_name());
                let device = format!("socket={},name={name},network=spare", socket.display());
                command.args(["--device", &device]);
                sockets.push(socket);
            }
        }
        // The default would use the adapter of a host that has one.
        command.arg(match lab.backend {
            Backend::Local => "--backend=local",
            Backend::Verbs => "--backend=verbs",
        });
        let is_linked = lab.hosts > 1;
        if is_linked {
            link(&mut command, lab, host, run_folder)?;
        }
        if lab.can_migrate() || guests.iter().all(|guest| guest.host != host) {
            command.arg("--socket-folder").arg(run_folder);
        }
        command.args(&lab.daemon_arguments);
        store.pass_to(&mut command)?;
        Ok(Self {
            process: Process::spawn(command, Source::Daemon(is_linked.then_some(host)), events)?,
            program,
            control,
            sockets,
        })
    }

    /// Ends it as a crash would.
    pub fn kill(mut self) -> Result<()> {
        self.process.kill()
    }

    pub fn stop(mut self) -> Result<()> {
        let status = self.process.stop()?;
        ensure!(status.success(), "pvrdmad ended with {status}");
        Ok(())
    }

    pub fn is_ready(&self) -> bool {
        self.sockets.iter().all(|socket| socket.exists())
    }

    /// Whether it is linked to all other hosts.
    pub fn is_linked(&self) -> bool {
        let status = self.ask(&["status", "--json"]).unwrap_or_default();
        serde_json::from_str(&status).is_ok_and(|status: Value| {
            let mut peers = status["peers"].as_array().into_iter().flatten();
            peers.all(|peer| peer["problem"].is_null())
        })
    }

    /// Its private memory in KiB, and how many descriptors it has.
    pub fn holdings(&self) -> Result<(u64, usize)> {
        let folder = PathBuf::from(format!("/proc/{}", self.process.id()));
        let status = fs::read_to_string(folder.join("status"))?;
        let mut words = status.split_whitespace().skip_while(|&it| it != "RssAnon:");
        let memory = words.nth(1).context("no RssAnon")?.parse()?;
        Ok((memory, fs::read_dir(folder.join("fd"))?.count()))
    }

    /// What a subcommand prints.
    pub fn ask(&self, arguments: &[impl AsRef<OsStr>]) -> Result<String> {
        let output = Command::new(&self.program)
            .args(arguments)
            .arg("--control")
            .arg(&self.control)
            .output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{complaint}");
        Ok(String::from_utf8(output.stdout)?)
    }

    /// How many GIDs the guest has bound, if its driver is running.
    pub fn gid_count(&self, guest: &Guest) -> Result<Option<usize>> {
        let status = self.status(guest)?;
        let gids = status["gids"].as_array().map(Vec::len);
        Ok(gids.filter(|_| status["state"] == "running"))
    }

    /// The part of `pvrdmad status --json` that is about `guest`.
    pub fn status(&self, guest: &Guest) -> Result<Value> {
        let status: Value = serde_json::from_str(&self.ask(&["status", "--json"])?)?;
        let mut devices = status["devices"].as_array().into_iter().flatten();
        let device = devices.find(|device| device["name"] == guest.device_name());
        device.cloned().context("the status omits the device")
    }

    /// One of the device's counters or object counts.
    pub fn counter(&self, guest: &Guest, name: &str) -> Result<u64> {
        let status = self.status(guest)?;
        ["counters", "objects"]
            .iter()
            .find_map(|group| status[group][name].as_u64())
            .with_context(|| format!("the device has no counter {name:?}"))
    }
}

/// On the loopback interface, and apart from those of a lab that runs at the same time.
fn address_of(host: u8) -> SocketAddr {
    let [_, _, high, low] = std::process::id().to_be_bytes();
    ([127, high | 0x80, low, host], 17820).into()
}

fn link(command: &mut Command, lab: &Lab, host: u8, run_folder: &Path) -> Result<()> {
    let key = run_folder.join("peer-key");
    if !key.exists() {
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&key)?;
        io::copy(&mut File::open("/dev/urandom")?.take(32), &mut file)?;
    }
    command.arg("--peer-key").arg(key);
    command.arg(format!("--peer-listen={}", address_of(host)));
    command.args((1..=lab.hosts).map(|peer| format!("--peer={}", address_of(peer))));
    Ok(())
}
