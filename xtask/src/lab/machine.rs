//! What one guest is made of, whichever VMM runs it.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::board::BootFiles;
use super::guest::Guest;
use super::kit::Share;
use super::process::tethered;
use super::{Lab, Transport, Vmm};
use crate::tree::Tree;

/// `no_timer_check`: on a busy host the kernel would take the emulated timer for broken.
/// `norandmaps` lets the emulator reuse its translations from one process to the next.
pub const KERNEL_ARGUMENTS: &str =
    "quiet no_timer_check tsc=reliable mitigations=off norandmaps cryptomgr.notests oops=panic";

#[derive(Clone, Copy)]
pub struct Machine<'a> {
    pub tree: &'a Tree,
    pub vmm_tree: &'a Tree,
    pub initramfs: &'a Path,
    /// The tree's image, if the guests can migrate.
    pub tree_disk: Option<&'a Path>,
    pub boot_files: Option<&'a BootFiles>,
    pub daemon: Option<&'a Path>,
    pub lab: &'a Lab,
    pub guest: &'a Guest,
    pub shares: &'a [Share],
    /// Whether the guest's `hvc0` is our terminal.
    pub terminal: bool,
}

/// A host folder that the guest mounts by its tag.
pub struct Folder<'a> {
    pub tag: &'a str,
    pub path: PathBuf,
}

impl Machine<'_> {
    pub fn folders(&self) -> Vec<Folder<'_>> {
        let root = [
            ("tree", self.tree.root.clone()),
            ("kit", self.guest.path("kit")),
        ];
        let shares = self.shares.iter();
        let shares = shares.map(|share| (share.tag.as_str(), share.folder.clone()));
        let folders = root.into_iter().chain(shares);
        let folders = folders.map(|(tag, path)| Folder { tag, path });
        folders.collect()
    }

    /// The same as images, in the order in which the guest is to see them, if it can migrate.
    pub fn disks(&self) -> Option<Vec<PathBuf>> {
        let own = [self.tree_disk?.into(), self.guest.lasting_path("disk")];
        let shares = self.shares.iter().map(|share| share.disk.clone());
        Some(own.into_iter().chain(shares).collect())
    }

    /// What `pvrdmad attach-args` prints for the guest's device, if it has one.
    pub fn attachment(&self, arguments: &[&str]) -> Result<Option<String>> {
        let Some(transport) = self.guest.transport else {
            return Ok(None);
        };
        let daemon = self.daemon.context("the lab has no daemon")?;
        let mut command = Command::new(daemon);
        command.arg("attach-args").args(arguments);
        // Each boot then shows that the VMM gets such a path as it is.
        let (name, socket) = (r#"a,b 'c"<&>[d"#, self.guest.device_socket());
        let socket = if self.lab.vmm == Vmm::Qemu {
            // The source of a migration that is cancelled still needs its own.
            symlink(socket, self.guest.path(name)).map(|()| self.guest.path(name))?
        } else if self.lab.vmm == Vmm::Libvirt && self.lab.can_migrate() {
            // It leaves this path unescaped in the XML that it sends to a target.
            self.guest.lasting_link("a,b", &socket)?
        } else {
            self.guest.lasting_link(name, &socket)?
        };
        command.arg("--socket").arg(socket);
        command.args(["--transport", transport.name()]);
        if transport == Transport::VfioUser {
            command.args(["--mac", &self.guest.mac(0)]);
        }
        let output = command.output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{}", complaint.trim_end());
        Ok(Some(String::from_utf8(output.stdout)?))
    }

    /// The same for a VMM's command line. They give the guest its RAM as well.
    pub fn attach_arguments(&self, arguments: &[&str]) -> Result<Option<Vec<String>>> {
        let memory = ["--json", "--memory", &self.lab.memory];
        let json = self.attachment(&[arguments, &memory].concat())?;
        Ok(json.as_deref().map(serde_json::from_str).transpose()?)
    }
}

/// A program of the tree, run on the host through the tree's own loader and libraries.
pub fn tree_program(tree: &Tree, program: &str) -> Command {
    let [loader, arguments @ ..] = tree_program_words(tree, program);
    let mut command = tethered(loader);
    command.args(arguments);
    command
}

pub fn tree_program_words(tree: &Tree, program: &str) -> [PathBuf; 4] {
    let libraries = tree.root.join("usr/lib/x86_64-linux-gnu");
    let loader = libraries.join("ld-linux-x86-64.so.2");
    let program = tree.root.join(program);
    [loader, "--library-path".into(), libraries, program]
}

/// Some virtual machines have a `/dev/kvm` that cannot work, so the CPU is asked first.
pub fn has_kvm() -> bool {
    let cpu = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let mut flags = cpu.split_whitespace();
    flags.any(|flag| matches!(flag, "vmx" | "svm"))
        && std::fs::File::options()
            .write(true)
            .open("/dev/kvm")
            .is_ok()
}
