//! `pvrdmad attach-args`: what to give a VMM so that its guest has a device.

use std::io::Write;
use std::path::{self, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand, value_parser};
use macaddr::MacAddr6;
use pvrdma_ring::abi::extension::{BORROWED_VIRTIO_ID, Config, QUEUE_COUNT, VIRTIO_ID};
use pvrdmad::config::Transport;
use pvrdmad::control::request_status;
use quick_xml::escape::escape as escape_xml;
use serde_json::json;

use crate::cli::ControlArgs;

pub const QEMU_VHOST_USER_DEVICE: &str = "vhost-user-test-device-pci";
pub const QEMU_VFIO_USER_DEVICE: &str = "vfio-user-pci";
pub const CLOUD_HYPERVISOR_OPTION: &str = "--generic-vhost-user";

/// What the VMM calls the device and its socket.
const ID: &str = "pvrdmad";
const QUEUE_SIZE: u16 = 256;
/// The room in a `sockaddr_un`, less the final NUL.
const MAX_SOCKET_PATH: usize = 107;

#[derive(Subcommand)]
pub enum Vmm {
    /// Arguments for QEMU 10.2 or later (vfio-user: 10.1)
    Qemu {
        #[command(flatten)]
        device: DeviceArgs,
        #[command(flatten)]
        line: CommandLineArgs,
        #[command(flatten)]
        slot: Slot,
        /// For vfio-user: the id of your -netdev, which gets the vmxnet3 that the driver needs
        #[arg(long, value_name = "ID")]
        netdev: Option<String>,
    },
    /// Arguments for cloud-hypervisor 52 or later
    CloudHypervisor {
        #[command(flatten)]
        device: DeviceArgs,
        #[command(flatten)]
        line: CommandLineArgs,
    },
    /// Elements to add inside a QEMU guest's <domain>
    Libvirt {
        #[command(flatten)]
        device: DeviceArgs,
        #[command(flatten)]
        slot: Slot,
    },
}

#[derive(Args)]
pub struct DeviceArgs {
    /// A device of the running daemon, which knows its socket and transport
    #[arg(required_unless_present = "socket", conflicts_with_all = ["socket", "transport"])]
    name: Option<String>,
    #[command(flatten)]
    daemon: ControlArgs,
    /// The device's socket, in place of its name; no daemon needs to run
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// What the daemon speaks at --socket
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    transport: Transport,
    /// For vfio-user: the address of the vmxnet3
    #[arg(long)]
    mac: Option<MacAddr6>,
}

#[derive(Args)]
pub struct CommandLineArgs {
    /// The guest's RAM, such as 512M or 4G, which the arguments share with the daemon
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    memory: String,
    /// Print a JSON array, in place of words quoted for a shell
    #[arg(long)]
    json: bool,
}

/// Left to itself, QEMU would take a slot that libvirt has promised to another device.
#[derive(Args, Clone, Copy)]
pub struct Slot {
    /// A free slot of the guest's first PCI bus
    #[arg(long, value_name = "N", default_value_t = 16)]
    #[arg(value_parser = value_parser!(u8).range(1..32))]
    slot: u8,
}

struct Device {
    socket: String,
    transport: Transport,
    mac: Option<MacAddr6>,
}

pub fn run(vmm: Vmm) -> Result<()> {
    let text = match vmm {
        Vmm::Qemu {
            device,
            line,
            slot,
            netdev,
        } => line.show(&qemu(&device.resolve()?, &line.memory, slot, netdev)?),
        Vmm::CloudHypervisor { device, line } => {
            line.show(&cloud_hypervisor(&device.resolve()?, &line.memory)?)
        }
        Vmm::Libvirt { device, slot } => libvirt(&device.resolve()?, slot),
    };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

impl DeviceArgs {
    fn resolve(mut self) -> Result<Device> {
        if let Some(name) = &self.name {
            let mut devices = request_status(&self.daemon.control)?.devices.into_iter();
            let device = devices.find(|device| *device.status.name == **name);
            let device = device.with_context(|| {
                format!("the daemon has no device {name:?}; `pvrdmad status` lists those it has")
            })?;
            self.mac = self.mac.or(device.mac.and_then(|mac| mac.parse().ok()));
            (self.socket, self.transport) = (device.socket, device.transport);
        }
        let socket = self.socket;
        let socket = socket.context("the device's socket was inherited; name it with --socket")?;
        // The VMM may run in another folder.
        let path = path::absolute(socket)?;
        let socket = path.to_str().filter(|text| text.chars().all(is_printable));
        let socket = socket.with_context(|| {
            format!("cannot give a VMM the path {path:?}; use one of printable UTF-8 characters")
        })?;
        ensure!(
            socket.len() <= MAX_SOCKET_PATH,
            "the path {path:?} is too long for a socket; use at most {MAX_SOCKET_PATH} bytes"
        );
        Ok(Device {
            socket: socket.into(),
            transport: self.transport,
            mac: self.mac,
        })
    }
}

/// Whether XML can hold it, and a terminal takes it for text.
fn is_printable(c: char) -> bool {
    !c.is_control() && !matches!(c, '\u{fffe}' | '\u{ffff}')
}

/// Both VMMs count in powers of two, and take a bare number for bytes.
fn parse_memory(text: &str) -> Result<String> {
    let size = text.strip_suffix("iB").unwrap_or(text).to_uppercase();
    let digits = size.strip_suffix(['M', 'G']).unwrap_or_default();
    ensure!(
        digits.starts_with(|c| matches!(c, '1'..='9')) && digits.parse::<u32>().is_ok(),
        "write it like 512M or 4G"
    );
    Ok(size)
}

impl CommandLineArgs {
    fn show(&self, arguments: &[String]) -> String {
        if self.json {
            return json!(arguments).to_string();
        }
        let quoted = arguments.iter();
        let quoted = quoted.map(|word| shell_escape::unix::escape(word.into()));
        quoted.collect::<Vec<_>>().join(" ")
    }
}

fn qemu(device: &Device, memory: &str, slot: Slot, netdev: Option<String>) -> Result<Vec<String>> {
    let mut arguments = vec![
        "-object".into(),
        format!("memory-backend-memfd,id={ID}-ram,size={memory},share=on"),
        "-machine".into(),
        format!("memory-backend={ID}-ram"),
    ];
    if device.transport == Transport::VfioUser {
        let netdev = netdev.context(
            "the stock driver needs a vmxnet3 beside the device; name its -netdev with --netdev",
        )?;
        let (netdev, slot) = (escape_for_qemu(&netdev), slot.slot);
        let mac = device.mac.map(|mac| format!(",mac={mac}"));
        let mac = mac.unwrap_or_default().to_lowercase();
        let nic = format!("vmxnet3,netdev={netdev}{mac},addr={slot:#x}.0,multifunction=on");
        arguments.extend(["-device".into(), nic]);
    }
    arguments.extend(qemu_device(device, slot));
    Ok(arguments)
}

fn qemu_device(device: &Device, Slot { slot }: Slot) -> Vec<String> {
    match device.transport {
        Transport::VhostUser => vec![
            "-chardev".into(),
            format!("socket,id={ID},path={}", escape_for_qemu(&device.socket)),
            "-device".into(),
            format!(
                "{QEMU_VHOST_USER_DEVICE},id={ID},chardev={ID},addr={slot:#x},\
                 virtio-id={BORROWED_VIRTIO_ID},num_vqs={QUEUE_COUNT},vq_size={QUEUE_SIZE},\
                 config_size={}",
                size_of::<Config>()
            ),
        ],
        Transport::VfioUser => {
            let device = json!({
                "driver": QEMU_VFIO_USER_DEVICE,
                "id": ID,
                "addr": format!("{slot:#x}.1"),
                "x-no-posted-writes": true,
                "socket": { "type": "unix", "path": device.socket },
            });
            vec!["-device".into(), device.to_string()]
        }
    }
}

fn escape_for_qemu(value: &str) -> String {
    value.replace(',', ",,")
}

fn cloud_hypervisor(device: &Device, memory: &str) -> Result<Vec<String>> {
    ensure!(
        device.transport == Transport::VhostUser,
        "cloud-hypervisor has no vmxnet3, which the stock driver needs; use vhost-user, or QEMU"
    );
    let mut socket = device.socket.clone();
    if socket.contains([',', '"', '[', ']']) || socket.ends_with(char::is_whitespace) {
        socket = format!("\"{}\"", socket.replace('"', "\"\""));
    }
    let sizes = vec![QUEUE_SIZE.to_string(); QUEUE_COUNT].join(",");
    Ok(vec![
        "--memory".into(),
        format!("size={memory},shared=on"),
        CLOUD_HYPERVISOR_OPTION.into(),
        // Version 53 prefers `device_type`, which 52 does not know.
        format!("id={ID},socket={socket},virtio_id={VIRTIO_ID},queue_sizes=[{sizes}]"),
    ])
}

fn libvirt(device: &Device, slot: Slot) -> String {
    let mut xml = "\
<memoryBacking>
  <source type='memfd'/>
  <access mode='shared'/>
</memoryBacking>
<qemu:commandline xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
"
    .to_owned();
    for argument in qemu_device(device, slot) {
        xml += &format!("  <qemu:arg value='{}'/>\n", escape_xml(argument));
    }
    xml += "</qemu:commandline>";
    if device.transport == Transport::VfioUser {
        let mac = device
            .mac
            .map(|mac| format!("\n    <mac address='{mac}'/>"));
        let (mac, slot) = (mac.unwrap_or_default().to_lowercase(), slot.slot);
        xml += &format!(
            "
<devices>
  <interface type='network'>
    <source network='default'/>{mac}
    <model type='vmxnet3'/>
    <address type='pci' bus='0' slot='{slot:#x}' function='0' multifunction='on'/>
  </interface>
</devices>"
        );
    }
    xml
}
