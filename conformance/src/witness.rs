//! What a case can learn from an end's daemon.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct Objects {
    pub contexts: u64,
    pub pds: u64,
    pub mrs: u64,
    pub cqs: u64,
    pub srqs: u64,
    pub qps: u64,
}

/// [`Witness::ask`], for a daemon with this control socket.
pub fn run_subcommand(program: impl AsRef<OsStr>, control: &Path, args: &[&str]) -> Result<String> {
    let mut client = Command::new(program);
    let output = client.env("PVRDMAD_CONTROL", control).args(args).output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{args:?} failed: {complaint}");
    Ok(String::from_utf8(output.stdout)?)
}

pub trait Witness {
    /// What a subcommand prints. If it fails, its complaint is the error.
    fn ask(&self, args: &[&str]) -> Result<String>;

    /// All that the daemon has logged so far.
    fn log(&self) -> String;

    /// A field of a device's entry in `status --json`.
    fn field(&self, device: usize, name: &str) -> Result<serde_json::Value> {
        let status: serde_json::Value = serde_json::from_str(&self.ask(&["status", "--json"])?)?;
        let found = status["devices"][device].get(name).cloned();
        found.with_context(|| format!("the status has no {name}"))
    }
}
