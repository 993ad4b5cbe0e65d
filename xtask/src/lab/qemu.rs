//! The QEMU command line of one guest.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::json;

use super::guest::Guest;
use super::kit::Share;
use super::process::tethered;
use super::{Lab, Transport};
use crate::tree::Tree;

/// `no_timer_check`: on a busy host the kernel would take the emulated timer for broken.
/// `norandmaps` lets the emulator reuse its translations from one process to the next.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet no_timer_check tsc=reliable \
    mitigations=off norandmaps cryptomgr.notests oops=panic";

pub struct Machine<'a> {
    pub tree: &'a Tree,
    pub initramfs: &'a Path,
    pub lab: &'a Lab,
    pub guest: &'a Guest,
    pub shares: &'a [Share],
    /// The `-netdev` for each LAN.
    pub netdevs: Vec<&'a str>,
    /// Whether the guest's `hvc0` is our terminal.
    pub terminal: bool,
}

impl Machine<'_> {
    pub fn command(&self) -> Result<Command> {
        let mut qemu = program(self.tree);
        self.add_board(&mut qemu)?;
        self.add_folders(&mut qemu);
        self.add_serial_ports(&mut qemu);
        self.add_nics(&mut qemu);
        self.add_rdma_device(&mut qemu);
        Ok(qemu)
    }

    fn add_board(&self, qemu: &mut Command) -> Result<()> {
        let Lab { memory, cpus, .. } = self.lab;
        let memory = escape(memory.as_ref());
        let (accelerator, cpu) = match has_kvm() {
            // An emulated host is slow at all that a richer CPU makes the guest try.
            true if super::nested::is_inside() => ("kvm", "qemu64"),
            true => ("kvm", "host"),
            false => ("tcg", "max,la57=off"),
        };
        qemu.args(["-nodefaults", "-no-user-config", "-display", "none"])
            .args(["-machine", "q35,memory-backend=ram,sata=off,smbus=off"])
            .args(["-accel", accelerator, "-cpu", cpu])
            // With room for only one CPU the emulator drops the guest's fences, which
            // order its stores against the daemon's.
            .args(["-smp", &format!("{cpus},maxcpus={}", cpus.max(&2))])
            .arg("-object")
            .arg(format!(
                "memory-backend-memfd,id=ram,size={memory},share=on"
            ))
            .arg("-kernel")
            .arg(self.tree.kernel()?)
            .arg("-initrd")
            .arg(self.initramfs)
            .args(["-append", KERNEL_ARGUMENTS])
            .args([
                "-qmp",
                &format!("unix:{},server=on,wait=off", self.path("qmp")),
            ]);
        Ok(())
    }

    fn add_folders(&self, qemu: &mut Command) {
        let kit = self.guest.path("kit");
        let shares = self.shares.iter();
        let shares = shares.map(|share| (share.tag.as_str(), &share.folder));
        for (tag, folder) in [("tree", &self.tree.root), ("kit", &kit)]
            .into_iter()
            .chain(shares)
        {
            let path = escape(folder);
            let policy = "security_model=none,readonly=on,multidevs=remap";
            qemu.args(["-fsdev", &format!("local,id={tag},path={path},{policy}")]);
            qemu.args([
                "-device",
                &format!("virtio-9p-pci,fsdev={tag},mount_tag={tag}"),
            ]);
        }
    }

    fn add_serial_ports(&self, qemu: &mut Command) {
        self.add_chardev(qemu, "console");
        self.add_chardev(qemu, "job");
        qemu.args(["-serial", "chardev:console"])
            .args(["-device", "virtio-serial-pci,max_ports=2"])
            .args(["-device", "virtserialport,nr=1,chardev=job"]);
        if self.terminal {
            qemu.args(["-chardev", "stdio,id=terminal,signal=off"])
                .args(["-device", "virtconsole,nr=0,chardev=terminal"]);
        }
    }

    fn add_nics(&self, qemu: &mut Command) {
        for (lan, netdev) in self.netdevs.iter().enumerate() {
            let model = match (lan, self.guest.transport) {
                // The stock driver insists on a vmxnet3 in function 0 of its own slot.
                (0, Some(Transport::VfioUser)) => "vmxnet3,addr=10.0,multifunction=on",
                _ => "virtio-net-pci",
            };
            let mac = self.guest.mac(lan);
            qemu.args(["-netdev", netdev]);
            qemu.args([
                "-device",
                &format!("{model},netdev=lan{lan},mac={mac},romfile="),
            ]);
        }
    }

    fn add_rdma_device(&self, qemu: &mut Command) {
        match self.guest.transport {
            Some(Transport::VhostUser) => {
                self.add_chardev(qemu, "device");
                let shape = "virtio-id=39,num_vqs=3,vq_size=256,config_size=16";
                qemu.arg("-device");
                qemu.arg(format!("vhost-user-test-device-pci,chardev=device,{shape}"));
            }
            Some(Transport::VfioUser) => {
                let device = json!({
                    "driver": "vfio-user-pci",
                    "addr": "10.1",
                    "x-no-posted-writes": true,
                    "socket": { "type": "unix", "path": self.guest.path("device") },
                });
                qemu.args(["-device", &device.to_string()]);
            }
            None => {}
        }
    }

    fn add_chardev(&self, qemu: &mut Command, id: &str) {
        qemu.args([
            "-chardev",
            &format!("socket,id={id},path={}", self.path(id)),
        ]);
    }

    fn path(&self, purpose: &str) -> String {
        escape(&self.guest.path(purpose))
    }
}

/// The tree's QEMU, run on the host through the tree's own loader and libraries.
fn program(tree: &Tree) -> Command {
    let libraries = tree.root.join("usr/lib/x86_64-linux-gnu");
    let mut qemu = tethered(libraries.join("ld-linux-x86-64.so.2"));
    qemu.env("QEMU_MODULE_DIR", libraries.join("qemu"))
        .arg("--library-path")
        .arg(&libraries)
        .arg(tree.root.join("usr/bin/qemu-system-x86_64"));
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        qemu.arg("-L").arg(tree.root.join(firmware));
    }
    qemu
}

/// Some virtual machines have a `/dev/kvm` that cannot work, so the CPU is asked first.
fn has_kvm() -> bool {
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    cpu.split_whitespace()
        .any(|flag| matches!(flag, "vmx" | "svm"))
        && fs::File::options().write(true).open("/dev/kvm").is_ok()
}

/// Makes text safe as the value of a QEMU option.
pub fn escape(value: &Path) -> String {
    value.to_string_lossy().replace(',', ",,")
}
