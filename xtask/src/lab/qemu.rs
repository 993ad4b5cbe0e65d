//! The QEMU command line of one guest.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::guest::Guest;
use super::machine::{Folder, KERNEL_ARGUMENTS, Machine, has_kvm, tree_program};
use super::{Chipset, Lab, Transport, board};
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
    pub fn version(self) -> &'static str {
        match self {
            Self::V7_2 => "7.2",
            Self::V10_0 => "10.0",
            Self::V11_1 => "11.1",
        }
    }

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
    let (before, after) = board::disk_arguments(machine);
    qemu.args(before).args(our_device(machine)?).args(after);
    if machine.guest.earlier_vmms > 0 {
        qemu.args(["-incoming", "defer", "-S"]);
    }
    Ok(qemu)
}

/// The arguments for the guest's RAM, and for our device if it has one.
fn our_device(machine: &Machine) -> Result<Vec<String>> {
    let Machine { lab, guest, .. } = machine;
    if lab.board.has_test_device {
        let (memory, path) = (&lab.memory, escape(&guest.device_socket()));
        let line = format!(
            "-object|memory-backend-memfd,id=pvrdmad-ram,size={memory},share=on|\
             -machine|memory-backend=pvrdmad-ram|-chardev|socket,id=pvrdmad,path={path}|\
             -device|vhost-user-test-device-pci,id=pvrdmad,chardev=pvrdmad,addr=0x10,\
             virtio-id=39,num_vqs=3,vq_size=256,config_size=16"
        );
        return Ok(line.split('|').map(String::from).collect());
    }
    let version = lab.qemu().version();
    let printed =
        machine.attach_arguments(&["qemu", "--netdev=lan0", "--qemu-version", version])?;
    let mut arguments = printed.unwrap_or_else(|| vec!["-m".into(), escape(lab.memory.as_ref())]);
    if lab.qemu() == Qemu::V7_2 && lab.can_migrate() && !has_kvm() {
        // That emulator misses some of the guest's own stores in a migration, since it clears dirty
        // bits 64 at a time without flushing its TLB. RAM of another size takes it a page at a time.
        let uneven = format!("size={}K", (lab.memory_mebibytes()? << 10) + 8);
        for argument in &mut arguments {
            *argument = argument.replace(&format!("size={}", lab.memory), &uneven);
        }
    }
    Ok(arguments)
}

/// What `attach-args` is given for the hot-plug of the guest's spare device.
pub fn spare_device_request(lab: &Lab, guest: &Guest) -> Vec<String> {
    let (name, version) = (guest.spare_name(), lab.qemu().version());
    let words = [
        "attach-args",
        "qemu",
        &name,
        "--device-only",
        "--qemu-version",
        version,
    ];
    let bus = (lab.board.chipset == Chipset::Q35).then_some("--bus=port1");
    words.into_iter().chain(bus).map(String::from).collect()
}

fn add_board(machine: &Machine, qemu: &mut Command) -> Result<()> {
    let cpus = machine.lab.cpus;
    let (accelerator, cpu) = match has_kvm() {
        // An emulated host is slow at all that a richer CPU makes the guest try.
        true if super::nested::is_inside() => ("kvm", "qemu64,+tsc-deadline"),
        true => ("kvm", "host"),
        false => ("tcg", "max,la57=off"),
    };
    let board = machine.lab.board;
    let machine_type = match board.chipset {
        Chipset::Q35 => "q35,sata=off,smbus=off",
        Chipset::I440fx => "pc",
    };
    let qmp = escape(&machine.guest.path("monitor"));
    qemu.args(["-nodefaults", "-no-user-config", "-display", "none"])
        .args(["-machine", machine_type])
        .args(["-accel", accelerator, "-cpu", cpu])
        .args([
            "-smp",
            &format!("{cpus},maxcpus={}", machine.lab.possible_cpus()),
        ])
        .args(["-qmp", &format!("unix:{qmp},server=on,wait=off")]);
    if board.has_spare_device && board.chipset == Chipset::Q35 {
        qemu.args(["-device", "pcie-root-port,id=port1,chassis=1"]);
    }
    if board.disks.is_none() {
        qemu.arg("-kernel").arg(machine.tree.kernel()?);
        qemu.arg("-initrd").arg(machine.initramfs);
        qemu.args(["-append", &kernel_arguments(machine.lab)]);
    }
    Ok(())
}

pub fn kernel_arguments(lab: &Lab) -> String {
    let mut arguments = vec!["console=ttyS0", KERNEL_ARGUMENTS];
    arguments.extend(lab.slow_clock.then_some(SLOW_CLOCK_ARGUMENTS));
    arguments.extend(lab.can_migrate().then_some("LAB_FS=ext4"));
    arguments.join(" ")
}

fn add_folders(machine: &Machine, qemu: &mut Command) {
    if let Some(images) = machine.disks() {
        for (index, image) in images.iter().enumerate() {
            let file = escape(image);
            qemu.args([
                "-drive",
                &format!("if=none,id=folder{index},readonly=on,format=raw,file={file}"),
            ]);
            qemu.args(["-device", &format!("virtio-blk-pci,drive=folder{index}")]);
        }
        return;
    }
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
