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
/// Feeds `$BATCH` to the `ip` that the arguments name.
const RUN_BATCH: &str = r#"printf %s "$BATCH" | "$@" -batch -"#;

/// Holds the namespace open.
pub struct Bridges(Child);

impl Bridges {
    pub fn new(tree: &Tree, guests: &[Guest], lans: usize) -> Result<Self> {
        let mut batch = String::new();
        for lan in 0..lans {
            batch += &format!("link add lan{lan} up type bridge\n");
            batch.extend(guests.iter().map(|guest| adding_tap(guest, lan)));
        }
        let holder = Command::new("unshare")
            .args(["--user", "--map-root-user", "--net", "sh", "-ec"])
            .arg(format!("{RUN_BATCH}; echo ready; exec cat"))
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

    /// Gives the name of the guest's tap to a new one, for the target of its migration.
    pub fn replace_tap(&self, tree: &Tree, guest: &Guest, lan: usize) -> Result<()> {
        let (name, count) = (tap(guest, lan), guest.earlier_vmms);
        let old = format!("{name}-{count}");
        let renaming =
            format!("link set {name} down\nlink set {name} name {old}\nlink set {old} up\n");
        let mut ip = self.command("sh");
        ip.args(["-c", RUN_BATCH, "sh"]);
        ip.args(tree_program_words(tree, "usr/bin/ip"));
        ip.env("BATCH", renaming + &adding_tap(guest, lan));
        ensure!(ip.status()?.success(), "cannot replace {name}");
        Ok(())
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

fn adding_tap(guest: &Guest, lan: usize) -> String {
    let tap = tap(guest, lan);
    format!("tuntap add {tap} mode tap\nlink set {tap} mtu {MTU} master lan{lan} up\n")
}

pub fn tap(guest: &Guest, lan: usize) -> String {
    format!("{}-{lan}", guest.name())
}
