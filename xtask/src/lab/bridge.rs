//! Ethernet between guests whose VMM has only tap devices. They live in a network namespace
//! of their own, which takes no privilege and which no packet can leave.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::guest::Guest;
use super::machine::tree_program_words;
use super::process::tethered;
use crate::tree::Tree;

/// What `lab-init` sets in the guests.
const MTU: u16 = 4200;

/// Holds the namespace open.
pub struct Bridges(Child);

impl Bridges {
    pub fn new(tree: &Tree, guests: &[Guest], lans: usize) -> Result<Self> {
        let mut batch = String::new();
        for lan in 0..lans {
            batch += &format!("link add lan{lan} up type bridge\n");
            for tap in guests.iter().map(|guest| tap(guest, lan)) {
                batch += &format!("tuntap add {tap} mode tap\n");
                batch += &format!("link set {tap} mtu {MTU} master lan{lan} up\n");
            }
        }
        let holder = Command::new("unshare")
            .args(["--user", "--map-root-user", "--net", "sh", "-ec"])
            .arg(r#"printf %s "$BATCH" | "$@" -batch -; echo ready; exec cat"#)
            .arg("sh")
            .args(tree_program_words(tree, "usr/bin/ip"))
            .env("BATCH", batch)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn();
        let mut bridges = Self(holder.context("cannot run unshare")?);
        let output = bridges.0.stdout.take().context("unshare has no output")?;
        ensure!(
            BufReader::new(output).lines().next().is_some(),
            "cannot link the guests; that needs user namespaces, /dev/net/tun and bridges"
        );
        Ok(bridges)
    }

    /// A command whose process sees the tap devices.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = tethered("nsenter");
        command.args(["--target", &self.0.id().to_string()]);
        command.args(["--user", "--net", "--preserve-credentials", "--"]);
        command.arg(program);
        command
    }
}

impl Drop for Bridges {
    fn drop(&mut self) {
        // Waiting closes its input first, which ends it.
        let _ = self.0.wait();
    }
}

pub fn tap(guest: &Guest, lan: usize) -> String {
    format!("{}-{lan}", guest.name())
}
