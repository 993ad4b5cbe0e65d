//! The QEMU command line of one guest.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::Transport;
use super::machine::{Folder, KERNEL_ARGUMENTS, Machine, has_kvm, tree_program};
use crate::tree::{Release, Tree};

/// The kernel takes its TSC for one of 40 GHz, and keeps its time and timers by that.
const SLOW_CLOCK_ARGUMENTS: &str = "no-kvmclock tsc_early_khz=40000000";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Qemu {
    /// Debian 12's
    #[value(name = "7.2")]
    V7_2,
    /// Debian 13's
    #[value(name = "10.0")]
    V10_0,
    /// From Debian 13's backports
    #[value(name = "11.1")]
    V11_1,
}

impl Qemu {
    /// A tree in which it is installed.
    pub fn tree(self) -> Result<Tree> {
        let packages = ["qemu-system-x86", "qemu-system-common", "qemu-system-data"];
        match self {
            Self::V7_2 => Tree::of(Release::Debian12)?.with(&packages),
            Self::V10_0 => Tree::base()?.with_from("trixie", &packages),
            Self::V11_1 => Tree::base(),
        }
    }
}

/// The tree's QEMU, as yet without a machine.
pub fn program(tree: &Tree) -> Command {
    let root = &tree.root;
    let mut qemu = tree_program(tree, "usr/bin/qemu-system-x86_64");
    qemu.env(
        "QEMU_MODULE_DIR",
        root.join("usr/lib/x86_64-linux-gnu/qemu"),
    );
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        qemu.arg("-L").arg(root.join(firmware));
    }
    qemu
}

/// `netdevs` has the `-netdev` for each LAN.
pub fn command(machine: &Machine, netdevs: &[&str]) -> Result<Command> {
    let mut qemu = program(machine.vmm_tree);
    add_board(machine, &mut qemu)?;
    add_folders(machine, &mut qemu);
    add_serial_ports(machine, &mut qemu);
    add_nics(machine, netdevs, &mut qemu);
    match machine.attach_arguments(&["qemu", "--netdev", "lan0"])? {
        Some(arguments) => qemu.args(arguments),
        None => qemu.args(["-m", &escape(machine.lab.memory.as_ref())]),
    };
    Ok(qemu)
}

fn add_board(machine: &Machine, qemu: &mut Command) -> Result<()> {
    let cpus = machine.lab.cpus;
    let (accelerator, cpu) = match has_kvm() {
        // An emulated host is slow at all that a richer CPU makes the guest try.
        true if super::nested::is_inside() => ("kvm", "qemu64,+tsc-deadline"),
        true => ("kvm", "host"),
        false => ("tcg", "max,la57=off"),
    };
    let mut kernel_arguments = vec!["console=ttyS0", KERNEL_ARGUMENTS];
    kernel_arguments.extend(machine.lab.slow_clock.then_some(SLOW_CLOCK_ARGUMENTS));
    let qmp = escape(&machine.guest.path("monitor"));
    qemu.args(["-nodefaults", "-no-user-config", "-display", "none"])
        .args(["-machine", "q35,sata=off,smbus=off"])
        .args(["-accel", accelerator, "-cpu", cpu])
        .args([
            "-smp",
            &format!("{cpus},maxcpus={}", machine.lab.possible_cpus()),
        ])
        .arg("-kernel")
        .arg(machine.tree.kernel()?)
        .arg("-initrd")
        .arg(machine.initramfs)
        .args(["-append", &kernel_arguments.join(" ")])
        .args(["-qmp", &format!("unix:{qmp},server=on,wait=off")]);
    Ok(())
}

fn add_folders(machine: &Machine, qemu: &mut Command) {
    for Folder { tag, path } in machine.folders() {
        let path = escape(&path);
        let policy = "security_model=none,readonly=on,multidevs=remap";
        qemu.args(["-fsdev", &format!("local,id={tag},path={path},{policy}")]);
        qemu.args([
            "-device",
            &format!("virtio-9p-pci,fsdev={tag},mount_tag={tag}"),
        ]);
    }
}

fn add_serial_ports(machine: &Machine, qemu: &mut Command) {
    for id in ["console", "job"] {
        let path = escape(&machine.guest.path(id));
        qemu.args(["-chardev", &format!("socket,id={id},path={path}")]);
    }
    qemu.args(["-serial", "chardev:console"])
        .args(["-device", "virtio-serial-pci,max_ports=2"])
        .args(["-device", "virtserialport,nr=1,chardev=job"]);
    if machine.terminal {
        qemu.args(["-chardev", "stdio,id=terminal,signal=off"])
            .args(["-device", "virtconsole,nr=0,chardev=terminal"]);
    }
}

fn add_nics(machine: &Machine, netdevs: &[&str], qemu: &mut Command) {
    for (lan, netdev) in netdevs.iter().enumerate() {
        qemu.args(["-netdev", netdev]);
        if (lan, machine.guest.transport) == (0, Some(Transport::VfioUser)) {
            // This NIC comes with our device.
            qemu.args(["-global", "vmxnet3.romfile="]);
            continue;
        }
        let mac = machine.guest.mac(lan);
        qemu.args([
            "-device",
            &format!("virtio-net-pci,netdev=lan{lan},mac={mac},romfile="),
        ]);
    }
}

/// Makes text safe as the value of a QEMU option.
pub fn escape(value: &Path) -> String {
    value.to_string_lossy().replace(',', ",,")
}
