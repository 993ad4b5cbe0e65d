//! The real daemon in a temporary folder.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use pvrdma_conformance::witness::{Objects, Witness, run_subcommand};
use pvrdma_driver::abi::Status;
use pvrdma_driver::{
    DaemonProcess, Guest, Node, Placement, RecvWr, SendWr, numbered_gid, pattern, wait_for,
};
use pvrdma_fd_store::FdStore;
use pvrdmad::config::Transport;
use serde::Deserialize;
use tempfile::TempDir;

/// The RAM of a test guest. It is sparse, so only what is touched counts.
pub const RAM_SIZE: u64 = 8 << 30;

pub const TRANSPORTS: [Transport; 2] = [Transport::VhostUser, Transport::VfioUser];

/// The daemon under test: `$PVRDMAD`, or else the one that cargo built with this program.
pub fn binary() -> OsString {
    let named = ["PVRDMAD", "CARGO_BIN_EXE_pvrdmad"].map(std::env::var_os);
    named.into_iter().flatten().next().unwrap_or_else(|| {
        // Started by hand, from the `deps` folder of its profile.
        let this = std::env::current_exe().expect("this program has a path");
        this.with_file_name("../pvrdmad").into()
    })
}

/// A command for [`Daemon::launch`] that gives the daemon a [`Daemon::store`], as systemd would.
pub fn service_command() -> Command {
    let [shell, words @ ..] = FdStore::LAUNCHER;
    let mut command = Command::new(shell);
    command.args(words).arg(binary());
    command
}

/// The host's device that the verbs backend is tested on, if it is.
pub fn ib_device() -> Option<String> {
    std::env::var("CONFORMANCE_IB_DEVICE").ok()
}

pub fn verbs_args(device: &str) -> Vec<String> {
    vec!["--backend=verbs".into(), format!("--ib-device={device}")]
}

pub const MESSAGE_SIZE: usize = 5000;

/// Sends one message over a new connection, and checks it.
pub fn send_between(from: &mut Node, to: &mut Node) -> Result<()> {
    let (sender, receiver) = from.pair_with(to, |config| config)?;
    let (source, source_mr) = from.registered(MESSAGE_SIZE, Placement::Scattered)?;
    let (target, target_mr) = to.registered(MESSAGE_SIZE, Placement::Scattered)?;
    let bytes = pattern(sender.number.into(), MESSAGE_SIZE);
    from.guest.write(&source, 0, &bytes)?;
    to.guest
        .post_recv(receiver, RecvWr::new(target_mr.sge(0, MESSAGE_SIZE)))?;
    from.guest
        .post_send(sender, SendWr::send(source_mr.sge(0, MESSAGE_SIZE)))?;
    assert_eq!(from.guest.wait_completion(from.cq)?.status, Status::SUCCESS);
    assert_eq!(to.guest.wait_completion(to.cq)?.status, Status::SUCCESS);
    assert!(to.guest.read(&target, 0, MESSAGE_SIZE)? == bytes);
    Ok(())
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Counters {
    pub wakeups: u64,
    pub commands: u64,
    pub messages_sent: u64,
    pub bytes_sent: u64,
    pub messages_received: u64,
    pub bytes_received: u64,
    pub error_completions: u64,
    pub watchdog_warnings: u64,
}

#[derive(Clone, Debug, Deserialize)]
pub struct DeviceStatus {
    pub name: String,
    pub transport: String,
    pub network: String,
    pub state: String,
    pub gids: Vec<String>,
    pub objects: Objects,
    pub counters: Counters,
}

/// When dropped, it fails the test if the daemon panicked, and shows the log if the test failed.
pub struct Daemon {
    pub process: DaemonProcess,
    pub store: Option<FdStore>,
    folder: TempDir,
    command: Command,
    /// Those of its command line.
    device_count: usize,
}

impl Daemon {
    /// Serves `count` devices with default options.
    pub fn start(count: usize, args: &[&str]) -> Result<Self> {
        Self::with_devices(&vec![""; count], args)
    }

    /// Serves a device for each list of options, such as `network=red,name=a`, or an empty one.
    pub fn with_devices(devices: &[&str], args: &[&str]) -> Result<Self> {
        Self::launch(Command::new(binary()), devices, args)
    }

    /// Like [`Self::with_devices`], by a `command` that ends in the daemon's name.
    pub fn launch(command: Command, devices: &[&str], args: &[&str]) -> Result<Self> {
        Self::launch_in(TempDir::new()?, command, devices, args)
    }

    /// Like [`Self::start`], with a socket folder: one added as `deviceN` has the number N.
    pub fn extensible(count: usize, args: &[&str]) -> Result<Self> {
        let (folder, mut command) = (TempDir::new()?, Command::new(binary()));
        command.arg("--socket-folder").arg(folder.path());
        Self::launch_in(folder, command, &vec![""; count], args)
    }

    /// Like [`Self::launch`], with its sockets and its log in `folder`.
    pub fn launch_in(
        folder: TempDir,
        mut command: Command,
        devices: &[&str],
        args: &[&str],
    ) -> Result<Self> {
        let mut sockets = vec![folder.path().join("control")];
        command.arg("--control").arg(&sockets[0]).args(args);
        for (index, options) in devices.iter().enumerate() {
            let socket = socket_in(&folder, index);
            let device = format!("socket={},{options}", socket.display());
            command.args(["--device", device.trim_end_matches(',')]);
            sockets.push(socket);
        }
        let log = folder.path().join("log");
        command.stdout(Stdio::null()).stderr(File::create(&log)?);
        let is_service = command.get_args().any(|word| word == FdStore::LAUNCHER[2]);
        let store = is_service.then(|| FdStore::new(folder.path().join("notify")));
        let mut store = store.transpose()?;
        let process = start(&mut command, &sockets, store.as_mut())
            .with_context(|| fs::read_to_string(&log).unwrap_or_default())?;
        Ok(Self {
            process,
            store,
            folder,
            command,
            device_count: devices.len(),
        })
    }

    /// Like [`Self::extensible`], with `text` as its configuration file.
    pub fn with_config(text: &str) -> Result<Self> {
        Self::launch_with_config(Command::new(binary()), text)
    }

    /// The same, by a `command` that ends in the daemon's name.
    pub fn launch_with_config(mut command: Command, text: &str) -> Result<Self> {
        let folder = TempDir::new()?;
        let file = folder.path().join("a.toml");
        fs::write(&file, text)?;
        command
            .arg("--config")
            .arg(file)
            .arg("--socket-folder")
            .arg(folder.path());
        let daemon = Self::launch_in(folder, command, &[], &[])?;
        daemon.ask(&["status"]).with_context(|| daemon.log())?;
        Ok(daemon)
    }

    /// Ends it by `signal`, and starts it again in the same way.
    pub fn restart(&mut self, signal: Signal) -> Result<()> {
        self.process.stop(signal)?;
        self.start_again()?;
        self.ask(&["status"]).map(drop).with_context(|| self.log())
    }

    /// It has ended. Returns as soon as the new one's sockets can be used.
    pub fn start_again(&mut self) -> Result<()> {
        let mut sockets = vec![self.control_socket()];
        sockets.extend((0..self.device_count).map(|device| self.socket(device)));
        let started = start(&mut self.command, &sockets, self.store.as_mut());
        self.process = started.with_context(|| self.log())?;
        Ok(())
    }

    /// A file beside its sockets.
    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn socket(&self, device: usize) -> PathBuf {
        socket_in(&self.folder, device)
    }

    pub fn control_socket(&self) -> PathBuf {
        self.folder.path().join("control")
    }

    /// A guest on a vhost-user device.
    pub fn guest(&self, device: usize) -> Result<Guest> {
        Ok(Guest::connect(self.socket(device), RAM_SIZE)?)
    }

    pub fn guest_over(&self, transport: Transport, device: usize) -> Result<Guest> {
        match transport {
            Transport::VhostUser => self.guest(device),
            Transport::VfioUser => Ok(Guest::connect_stock(self.socket(device), RAM_SIZE)?),
        }
    }

    /// A guest on a vhost-user device, set up with the GID that has the device's number.
    pub fn node(&self, device: usize) -> Result<Node> {
        Ok(Node::new(self.guest(device)?, numbered_gid(device))?)
    }

    /// What a subcommand prints. If it fails, its complaint is the error.
    pub fn ask(&self, args: &[&str]) -> Result<String> {
        run_subcommand(binary(), &self.control_socket(), args)
    }

    fn devices(&self) -> Result<Vec<DeviceStatus>> {
        #[derive(Deserialize)]
        struct Status {
            devices: Vec<DeviceStatus>,
        }
        let Status { devices } = serde_json::from_str(&self.ask(&["status", "--json"])?)?;
        Ok(devices)
    }

    pub fn status(&self, device: usize) -> Result<DeviceStatus> {
        let found = self.devices()?.into_iter().nth(device);
        found.context("no such device")
    }

    pub fn device_names(&self) -> Result<Vec<String>> {
        Ok(self.devices()?.into_iter().map(|it| it.name).collect())
    }

    pub fn status_json(&self) -> Result<serde_json::Value> {
        Ok(serde_json::from_str(&self.ask(&["status", "--json"])?)?)
    }

    /// Runs a subcommand that must fail with `reason`.
    #[track_caller]
    pub fn expect_refusal(&self, args: &[&str], reason: &str) {
        crate::expect_error(self.ask(args), reason);
    }

    /// All that it has logged so far.
    pub fn log(&self) -> String {
        // The thread that writes the log sleeps only when no line is waiting.
        let is_writing = |task: fs::DirEntry| {
            let stat = fs::read_to_string(task.path().join("stat")).unwrap_or_default();
            stat.contains("(log) R") || stat.contains("(log) D")
        };
        let _ = wait_for("the log to be written", || {
            let mut tasks = fs::read_dir(self.proc_path("task"))?.flatten();
            Ok((!tasks.any(is_writing)).then_some(()))
        });
        let bytes = fs::read(self.folder.path().join("log")).expect("the log is readable");
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub fn await_log(&self, words: &str) -> Result<()> {
        let found = wait_for("a line", || Ok(self.log().contains(words).then_some(())));
        found.with_context(|| format!("no {words:?} in:\n{}", self.log()))
    }

    pub fn proc_path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.process.pid()).into()
    }
}

impl Witness for Daemon {
    fn ask(&self, args: &[&str]) -> Result<String> {
        self.ask(args)
    }

    fn log(&self) -> String {
        self.log()
    }
}

fn start(
    command: &mut Command,
    sockets: &[PathBuf],
    store: Option<&mut FdStore>,
) -> Result<DaemonProcess> {
    let Some(store) = store else {
        return Ok(DaemonProcess::start(command, sockets)?);
    };
    store.pass_to(command)?;
    let started = DaemonProcess::start(command, sockets);
    // Its copies would outlive the store.
    command.stdin(Stdio::null()).stdout(Stdio::null());
    Ok(started?)
}

fn socket_in(folder: &TempDir, device: usize) -> PathBuf {
    folder.path().join(format!("device{device}.sock"))
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.process.stop(Signal::SIGKILL);
        let log = self.log();
        if std::thread::panicking() {
            eprintln!("the daemon's log:\n{log}");
        } else {
            assert!(!log.contains("panicked"), "the daemon panicked:\n{log}");
        }
    }
}
