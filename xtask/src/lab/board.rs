//! How a QEMU guest's machine can differ from the usual one, for the tests of QEMU itself.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Lab;
use super::machine::Machine;
use super::qemu::{escape, kernel_arguments};
use crate::tree::Tree;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Board {
    pub chipset: Chipset,
    /// Without them, QEMU loads the kernel itself.
    pub disks: Option<Disks>,
    /// Whether the daemon has a second device for each guest to plug, on a network of their own.
    pub has_spare_device: bool,
    /// Whether QEMU's test device carries ours, by the arguments that users may have stored.
    pub has_test_device: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Chipset {
    #[default]
    Q35,
    I440fx,
}

/// Two virtio disks, with the serial numbers `boot` and `data`. The second follows our device.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Disks {
    /// It has no boot order, and must find the first by itself.
    pub firmware: Firmware,
    pub first_precedes_our_device: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Firmware {
    SeaBios,
    Ovmf,
}

const BOOT_PACKAGES: &[&str] = &["mtools", "ovmf", "syslinux", "systemd-boot-efi"];

/// One FAT file system with a loader for each firmware. `$1` has the kernel's arguments.
const MAKE_BOOT_DISK: &str = r#"
    cd /mnt
    cp /usr/share/ovmf/OVMF.fd .
    mkdir -p /tmp/files/EFI/BOOT /tmp/files/loader/entries
    cp /usr/lib/systemd/boot/efi/systemd-bootx64.efi /tmp/files/EFI/BOOT/BOOTX64.EFI
    printf 'linux /kernel\ninitrd /initrd\noptions %s\n' "$1" >/tmp/files/loader/entries/lab.conf
    printf 'default kernel initrd=initrd %s\n' "$1" >/tmp/files/syslinux.cfg
    mformat -C -t 128 -h 16 -s 63 -i boot.img ::
    mcopy -s -i boot.img /tmp/files/* kernel initrd ::
    rm kernel initrd
    syslinux --install boot.img"#;

/// A folder with the boot disk and OVMF.
pub struct BootFiles(PathBuf);

impl BootFiles {
    pub fn build(lab: &Lab, guests_tree: &Tree, initramfs: &Path) -> Result<Self> {
        let (tools, arguments) = (Tree::base()?.with(BOOT_PACKAGES)?, kernel_arguments(lab));
        let entry = tools.derive("boot-disk").input(MAKE_BOOT_DISK);
        // The initramfs is named after its kernel's tree.
        let entry = entry.input(&arguments).input(escape(initramfs));
        let folder = entry.get("a boot disk", |build| {
            std::fs::copy(guests_tree.kernel()?, build.out.join("kernel"))?;
            std::fs::copy(initramfs, build.out.join("initrd"))?;
            let mut command = tools.command(&build.out, &build.out);
            build.run(command.args(["sh", "-ec", MAKE_BOOT_DISK, "sh", &arguments]))
        });
        folder.map(Self)
    }
}

/// QEMU's arguments for the disks and the firmware: those before our device's, and those after.
pub fn disk_arguments(machine: &Machine) -> (Vec<String>, Vec<String>) {
    let (mut before, mut after) = (Vec::new(), Vec::new());
    let (Some(disks), Some(BootFiles(folder))) = (machine.lab.board.disks, machine.boot_files)
    else {
        return (before, after);
    };
    let disk = |name: &str, source: &str| {
        [
            "-drive".into(),
            format!("if=none,id={name},readonly=on,{source}"),
            "-device".into(),
            format!("virtio-blk-pci,drive={name},serial={name}"),
        ]
    };
    let image = escape(&folder.join("boot.img"));
    let boot = disk("boot", &format!("format=raw,file={image}"));
    match disks.first_precedes_our_device {
        true => before.extend(boot),
        false => after.extend(boot),
    }
    after.extend(disk("data", "driver=null-co,read-zeroes=on"));
    if disks.firmware == Firmware::Ovmf {
        after.extend(["-bios".into(), folder.join("OVMF.fd").display().to_string()]);
    }
    (before, after)
}
