//! One guest under the tree's libvirt, as an embedded driver: no libvirt daemon runs, and
//! nothing of the host's libvirt or network is in reach.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::Transport;
use super::machine::{KERNEL_ARGUMENTS, Machine, has_kvm};
use super::process::tethered;

pub const PACKAGES: &[&str] = &[
    "libvirt-clients",
    "libvirt-daemon-driver-qemu",
    "libxml2-utils",
];

/// As `nobody`, libvirt wants neither cgroups nor a security driver.
const SANDBOX: &str = "--unshare-all --uid 65534 --gid 65534 --die-with-parent --clearenv \
    --setenv PATH /usr/sbin:/usr/bin --setenv HOME /tmp \
    --symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64 \
    --dev /dev --proc /proc --ro-bind /sys /sys --tmpfs /tmp";

/// The schema is what `virsh edit` holds a domain to.
const START: &str = r#"
    virt-xml-validate "$1" domain
    mkdir -p /tmp/libvirt/etc
    echo 'stdio_handler = "file"' >/tmp/libvirt/etc/qemu.conf
    exec virt-qemu-run --root /tmp/libvirt "$1""#;

/// A cable to nowhere, in place of libvirt's default network.
const NIC: &str = "<interface type='udp'>
    <source address='127.0.0.1' port='5000'><local address='127.0.0.1' port='5001'/></source>";

pub fn command(machine: &Machine) -> Result<Command> {
    ensure!(machine.lab.guests == 1, "libvirt's guests have no LAN");
    let file = machine.guest.path("xml");
    fs::write(&file, domain(machine)?)?;

    let mut command = tethered("bwrap");
    command.args(SANDBOX.split_whitespace());
    if has_kvm() {
        command.args(["--dev-bind", "/dev/kvm", "/dev/kvm"]);
    }
    for top in ["usr", "etc"] {
        let folder = machine.vmm_tree.root.join(top);
        command.arg("--ro-bind").arg(folder).arg(format!("/{top}"));
    }
    let folders = machine.folders();
    let folders = folders.iter().map(|folder| folder.path.as_path());
    for path in folders.chain(file.parent()).chain([machine.initramfs]) {
        command.arg("--ro-bind").args([path, path]);
    }
    command.args(["sh", "-ec", START, "sh"]).arg(file);
    Ok(command)
}

fn domain(machine: &Machine) -> Result<String> {
    let Machine { lab, guest, .. } = machine;
    let printed = machine.attachment(&["libvirt"])?;
    let printed = printed.context("libvirt's guest needs our device")?;
    let devices = format!("<devices>{}", devices(machine));
    let attached = if guest.transport == Some(Transport::VfioUser) {
        let default_network = "<interface type='network'>\n    <source network='default'/>";
        let printed = printed.replace(default_network, NIC);
        printed.replace("<devices>", &devices)
    } else {
        let mac = guest.mac(0);
        let nic = format!("{NIC}<mac address='{mac}'/><model type='virtio'/></interface>");
        format!("{printed}{devices}{nic}</devices>")
    };
    Ok(format!(
        "<domain type='{accelerator}'>
           <name>{name}</name>
           <memory unit='MiB'>{memory}</memory>
           <vcpu current='{cpus}'>{possible_cpus}</vcpu>
           <os>
             <type arch='x86_64' machine='q35'>hvm</type>
             <kernel>{kernel}</kernel>
             <initrd>{initramfs}</initrd>
             <cmdline>console=ttyS0 {KERNEL_ARGUMENTS}</cmdline>
           </os>
           <features><acpi/></features>
           {attached}
         </domain>",
        accelerator = if has_kvm() { "kvm" } else { "qemu" },
        name = guest.name(),
        memory = lab.memory_mebibytes()?,
        cpus = lab.cpus,
        possible_cpus = lab.possible_cpus(),
        kernel = escape(&machine.tree.kernel()?),
        initramfs = escape(machine.initramfs),
    ))
}

fn devices(machine: &Machine) -> String {
    let [console, job] = ["console", "job"].map(|purpose| escape(&machine.guest.path(purpose)));
    let mut xml = format!(
        "<serial type='unix'><source mode='connect' path='{console}'/></serial>
         <channel type='unix'>
           <source mode='connect' path='{job}'/><target type='virtio' name='job'/>
         </channel>"
    );
    for folder in machine.folders() {
        let (path, tag) = (escape(&folder.path), folder.tag);
        xml += &format!(
            "<filesystem accessmode='squash' multidevs='remap'>
               <source dir='{path}'/><target dir='{tag}'/><readonly/>
             </filesystem>"
        );
    }
    xml
}

fn escape(path: &Path) -> String {
    quick_xml::escape::escape(path.to_string_lossy()).into_owned()
}
