//! A guest under the tree's libvirt. Each VMM has a session daemon of its own, in namespaces from
//! which nothing of the host's libvirt or network is in reach.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::Transport;
use super::guest::Guest;
use super::machine::{Machine, has_kvm, tree_program};
use super::process::tethered;
use super::qemu::kernel_arguments;
use super::transfer::patiently;
use crate::tree::Tree;

pub const PACKAGES: &[&str] = &[
    "libvirt-clients",
    "libvirt-daemon",
    "libvirt-daemon-driver-qemu",
    "libxml2-utils",
];

/// As `nobody`, libvirt wants neither cgroups nor a security driver.
const SANDBOX: &str = "--unshare-all --uid 65534 --gid 65534 --die-with-parent --clearenv \
    --setenv PATH /usr/sbin:/usr/bin --setenv HOME /tmp \
    --symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64 \
    --dev /dev --proc /proc --ro-bind /sys /sys --tmpfs /tmp";

/// Starts the domain in the file `$1`, if there is one, and ends with it unless it has moved on.
/// The schema is what `virsh edit` holds a domain to.
const START: &str = r#"
    mkdir -p ~/.config/libvirt
    echo 'stdio_handler = "file"' >~/.config/libvirt/qemu.conf
    echo "host_uuid = '$(cat /proc/sys/kernel/random/uuid)'" >~/.config/libvirt/libvirtd.conf
    libvirtd 2>/dev/null &
    until [ -S "$XDG_RUNTIME_DIR/libvirt/libvirt-sock" ]; do sleep 0.1; done
    [ $# = 0 ] || virsh create --validate "$1"
    virsh event --event lifecycle --loop | {
        grep -Em 1 'Stopped (Crashed|Failed|Shutdown)' && tail ~/.cache/libvirt/qemu/log/* >&2
        kill $$
    }"#;

/// A cable to nowhere, in place of libvirt's default network.
const NIC: &str = "<interface type='udp'>
    <source address='127.0.0.1' port='5000'><local address='127.0.0.1' port='5001'/></source>";

/// `netdev` joins the lab's LAN.
pub fn command(machine: &Machine, netdev: &str) -> Result<Command> {
    let guest = machine.guest;
    let (file, sockets) = (guest.path("xml"), guest.path("monitor"));
    fs::write(&file, domain(machine, netdev)?)?;
    fs::create_dir(&sockets)?;

    let mut command = tethered("bwrap");
    command.args(SANDBOX.split_whitespace());
    if has_kvm() {
        command.args(["--dev-bind", "/dev/kvm", "/dev/kvm"]);
    }
    for top in ["usr", "etc"] {
        let folder = machine.vmm_tree.root.join(top);
        command.arg("--ro-bind").arg(folder).arg(format!("/{top}"));
    }
    let folders = machine.folders().into_iter().map(|folder| folder.path);
    let images = [machine.initramfs].into_iter().chain(machine.tree_disk);
    // The folders of a guest that can migrate are on its disks, and only the first has a kit.
    for path in folders.chain(images.map(PathBuf::from)) {
        command.arg("--ro-bind-try").args([&path, &path]);
    }
    let run_folder = file.with_file_name("");
    command.arg("--bind").args([&run_folder, &run_folder]);
    command.args(["--setenv", "XDG_RUNTIME_DIR"]).arg(sockets);
    command.args(["--hostname", &guest.device_name()]);
    command.args(["sh", "-ec", START, "sh"]);
    command.args((guest.earlier_vmms == 0).then_some(file));
    Ok(command)
}

pub fn migrate(source: &Guest, target: &Guest) -> Result<String> {
    let (name, destination) = (source.name(), uri(target)?);
    let data = format!("unix://{}", target.path("incoming").display());
    let live = ["migrate", "--live", &name, &destination, &data];
    // A busy host may never get down to QEMU's limit for the downtime.
    virsh(source, &[&live[..], &["--timeout=30"]].concat())?;
    let job = virsh(target, &["domjobinfo", "--completed", &name])?;
    let downtime = job
        .lines()
        .find_map(|it| it.strip_prefix("Total downtime:"));
    let downtime = Vec::from_iter(downtime.context("no downtime")?.split_whitespace());
    Ok(format!("libvirt's downtime was {}", downtime.join(" ")))
}

pub fn save(guest: &Guest, file: &Path) -> Result<()> {
    virsh(guest, &["save", &guest.name(), &file.to_string_lossy()]).map(drop)
}

pub fn restore(guest: &Guest, file: &Path) -> Result<()> {
    // libvirt 11.3 then gives QEMU a pipe. It would pass the file, which QEMU 11.1 refuses.
    virsh(
        guest,
        &["restore", "--bypass-cache", &file.to_string_lossy()],
    )
    .map(drop)
}

/// That of the guest's libvirtd, once it listens.
fn uri(guest: &Guest) -> Result<String> {
    let socket = guest.path("monitor").join("libvirt/libvirt-sock");
    patiently(|| Ok(socket.metadata()?)).context("libvirtd did not start")?;
    Ok(format!("qemu+unix:///session?socket={}", socket.display()))
}

fn virsh(guest: &Guest, arguments: &[&str]) -> Result<String> {
    let mut virsh = tree_program(&Tree::base()?.with(PACKAGES)?, "usr/bin/virsh");
    virsh.args(["--connect", &uri(guest)?]).args(arguments);
    let output = virsh.env("LC_ALL", "C").stdout(Stdio::piped()).output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "virsh: {}", complaint.trim());
    Ok(String::from_utf8(output.stdout)?)
}

fn domain(machine: &Machine, netdev: &str) -> Result<String> {
    let Machine { lab, guest, .. } = machine;
    let printed = machine.attachment(&["libvirt"])?;
    let printed = printed.context("libvirt's guest needs our device")?;
    let printed = printed.replace("<devices>", &format!("<devices>{}", devices(machine)?));
    let attached = if guest.transport == Some(Transport::VfioUser) {
        ensure!(lab.guests == 1, "libvirt's stock guests have no LAN");
        let default_network = "<interface type='network'>\n    <source network='default'/>";
        printed.replace(default_network, NIC)
    } else {
        // libvirt has no words for a NIC on a Unix socket.
        let (netdev, mac) = (escape(netdev), guest.mac(0));
        format!(
            "{printed}
             <commandline xmlns='http://libvirt.org/schemas/domain/qemu/1.0'>
               <arg value='-netdev'/><arg value='{netdev}'/>
               <arg value='-device'/>
               <arg value='virtio-net-pci,netdev=lan0,mac={mac},romfile=,bus=pcie.0,addr=0x1c'/>
             </commandline>"
        )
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
             <cmdline>{arguments}</cmdline>
           </os>
           <features><acpi/></features>
           {attached}
         </domain>",
        accelerator = if has_kvm() { "kvm" } else { "qemu" },
        name = guest.name(),
        arguments = kernel_arguments(lab),
        memory = lab.memory_mebibytes()?,
        cpus = lab.cpus,
        possible_cpus = lab.possible_cpus(),
        kernel = escape(machine.tree.kernel()?),
        initramfs = escape(machine.initramfs),
    ))
}

fn devices(machine: &Machine) -> Result<String> {
    let guest = machine.guest;
    let port = |purpose| guest.lasting_link(purpose, &guest.path(purpose));
    let (console, job) = (escape(port("console")?), escape(port("job")?));
    let mut xml = format!(
        "<serial type='unix'><source mode='connect' path='{console}'/></serial>
         <channel type='unix'>
           <source mode='connect' path='{job}'/><target type='virtio' name='job'/>
         </channel>"
    );
    if let Some(images) = machine.disks() {
        for (letter, image) in ('a'..).zip(images.iter().map(escape)) {
            xml += &format!(
                "<disk type='file'>
                   <driver name='qemu' type='raw'/><source file='{image}'/>
                   <target dev='vd{letter}'/><readonly/>
                 </disk>"
            );
        }
        return Ok(xml);
    }
    for folder in machine.folders() {
        let (path, tag) = (escape(&folder.path), folder.tag);
        xml += &format!(
            "<filesystem accessmode='squash' multidevs='remap'>
               <source dir='{path}'/><target dir='{tag}'/><readonly/>
             </filesystem>"
        );
    }
    Ok(xml)
}

fn escape(text: impl AsRef<Path>) -> String {
    quick_xml::escape::escape(text.as_ref().to_string_lossy()).into_owned()
}
