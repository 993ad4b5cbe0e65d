//! This program as a daemon with two devices, in a temporary folder.

use std::ffi::OsString;
use std::fs::{self, File};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use pvrdma_conformance::witness::{Witness, run_subcommand};
use pvrdma_driver::{DaemonProcess, Guest, Node, numbered_gid};
use tempfile::TempDir;

const DEVICES: [&str; 2] = ["first", "second"];
const CONTROL: &str = "control";
const LOG: &str = "log";

pub struct OwnDaemon {
    process: DaemonProcess,
    folder: TempDir,
}

impl OwnDaemon {
    /// `options` are those of each `--device`.
    pub fn start(arguments: &[OsString], options: [String; 2]) -> Result<Self> {
        let folder = tempfile::tempdir().context("cannot make a folder for the sockets")?;
        let mut command = Command::new(std::env::current_exe()?);
        // Relative paths, since `--device` would split the folder's name at a comma.
        command.current_dir(&folder).args(arguments);
        command.args(["--control", CONTROL]);
        for (name, options) in DEVICES.iter().zip(options) {
            command.arg(format!("--device=socket={name},{options}").trim_end_matches(','));
        }
        let log = folder.path().join(LOG);
        command.env(
            "RUST_LOG",
            std::env::var_os("RUST_LOG").unwrap_or("warn".into()),
        );
        command.stderr(File::create(&log)?);
        let sockets = [DEVICES[0], DEVICES[1], CONTROL].map(|name| folder.path().join(name));
        let process = DaemonProcess::start(&mut command, &sockets)
            .with_context(|| fs::read_to_string(log).unwrap_or_default())?;
        Ok(Self { process, folder })
    }

    pub fn boot(&self, device: usize, ram_size: u64) -> Result<Node> {
        let guest = Guest::connect(self.folder.path().join(DEVICES[device]), ram_size)?;
        Ok(Node::new(guest, numbered_gid(device))?)
    }

    pub fn stop(&mut self) -> Result<()> {
        let status = self.process.stop(Signal::SIGTERM)?;
        ensure!(status.success(), "the daemon ended badly: {status}");
        Ok(())
    }
}

impl Witness for OwnDaemon {
    fn ask(&self, args: &[&str]) -> Result<String> {
        let control = self.folder.path().join(CONTROL);
        run_subcommand(std::env::current_exe()?, &control, args)
    }

    fn log(&self) -> String {
        let bytes = fs::read(self.folder.path().join(LOG)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}
