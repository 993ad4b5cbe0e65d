//! `pvrdmad attach-args`: what to give a VMM so that its guest has a device.

use std::io::Write;
use std::path::{self, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand, value_parser};
use macaddr::MacAddr6;
use pvrdma_ring::abi::extension::{QUEUE_COUNT, VIRTIO_ID};
use pvrdmad::config::Transport;
use pvrdmad::control::request_status;
use pvrdmad::socket::MAX_PATH_BYTES;
use quick_xml::escape::escape as escape_xml;
use serde_json::{Value, json};

use super::vmm_program::QemuVersion;
use crate::arguments::ControlArgs;

pub const QEMU_VHOST_USER_DEVICE: &str = "vhost-user-blk-pci";
pub const QEMU_VFIO_USER_DEVICE: &str = "vfio-user-pci";
pub const CLOUD_HYPERVISOR_OPTION: &str = "--generic-vhost-user";

const QUEUE_SIZE: u16 = 256;
/// For the stock device and its vmxnet3, which must share a slot.
const STOCK_SLOT: u8 = 16;
/// The first QEMU with `reconnect-ms`. Later ones have dropped `reconnect`.
const RECONNECT_MS_SINCE: QemuVersion = QemuVersion(9, 2);

#[derive(Subcommand)]
pub enum Vmm {
    /// Arguments for QEMU 7.2 or later (vfio-user: 10.1)
    Qemu {
        #[command(flatten)]
        device: DeviceArgs,
        #[command(flatten)]
        line: CommandLineArgs,
        #[command(flatten)]
        qemu: QemuArgs,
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
        /// Print only the device's element, for `virsh attach-device` and `detach-device`
        #[arg(long)]
        device_only: bool,
        /// For vhost-user: libvirt's name for the device, which no disk may have; the guest never sees it [default: made from the socket's path]
        #[arg(long, value_name = "vdXYZ", value_parser = parse_target)]
        target: Option<String>,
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
    #[arg(required_unless_present = "device_only")]
    memory: Option<String>,
    /// Leave the RAM out, for a guest whose RAM is shared already: a second device, or hot-plug
    #[arg(long, conflicts_with = "memory")]
    device_only: bool,
    /// Print a JSON array, in place of words quoted for a shell
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct QemuArgs {
    #[command(flatten)]
    slot: Slot,
    /// The id of the PCI bus to use, such as a pcie-root-port for hot-plug on q35
    #[arg(long, value_name = "ID")]
    bus: Option<String>,
    /// Such as 7.2; the option for reconnecting changed in 9.2 [default: that of the QEMU in PATH, or else the latest]
    #[arg(long, value_name = "VERSION")]
    qemu_version: Option<QemuVersion>,
    /// For vfio-user: the id of your -netdev, which gets the vmxnet3 that the driver needs
    #[arg(long, value_name = "ID")]
    netdev: Option<String>,
}

#[derive(Args, Clone, Copy)]
pub struct Slot {
    /// A free slot of the guest's PCI bus [default: the VMM's choice, or 16 for vfio-user]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..32))]
    slot: Option<u8>,
}

struct Device {
    socket: String,
    transport: Transport,
    mac: Option<MacAddr6>,
}

impl Device {
    /// Tells the device from a VM's other devices, and is the same each time.
    fn checksum(&self) -> u32 {
        crc32fast::hash(self.socket.as_bytes())
    }

    /// What the VMM calls the device and its socket.
    fn id(&self) -> String {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        let name = self.socket.strip_prefix("/run/pvrdmad/");
        match name.and_then(|name| name.strip_suffix(".sock")) {
            Some(name) if name.chars().all(is_plain) => format!("pvrdmad-{name}"),
            _ => format!("pvrdmad-{:08x}", self.checksum()),
        }
    }

    /// A disk name far beyond those of real disks, which libvirt therefore puts first.
    fn libvirt_target(&self) -> String {
        let letter = |place| char::from(b'a' + (self.checksum() / 26u32.pow(place) % 26) as u8);
        format!("vdr{}", String::from_iter((0..3).map(letter)))
    }
}

pub fn run(vmm: Vmm) -> Result<()> {
    let text = match vmm {
        Vmm::Qemu { device, line, qemu } => {
            line.show(&qemu.arguments(&device.resolve()?, line.memory.as_deref())?)
        }
        Vmm::CloudHypervisor { device, line } => line.show(&cloud_hypervisor(
            &device.resolve()?,
            line.memory.as_deref(),
        )?),
        Vmm::Libvirt {
            device,
            slot: Slot { slot },
            device_only,
            target,
        } => {
            let device = device.resolve()?;
            match (device.transport, device_only) {
                (Transport::VhostUser, true) => libvirt_disk(&device, slot, target),
                (Transport::VhostUser, false) => {
                    let disk = libvirt_disk(&device, slot, target).replace('\n', "\n  ");
                    format!("{LIBVIRT_MEMORY}<devices>\n  {disk}\n</devices>")
                }
                (Transport::VfioUser, true) => {
                    bail!("libvirt has no element for a vfio-user device; leave --device-only out")
                }
                (Transport::VfioUser, false) => libvirt_stock(&device, slot.unwrap_or(STOCK_SLOT)),
            }
        }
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
            socket.len() <= MAX_PATH_BYTES,
            "the path {path:?} is too long for a socket; use at most {MAX_PATH_BYTES} bytes"
        );
        Ok(Device {
            socket: socket.into(),
            transport: self.transport,
            mac: self.mac,
        })
    }
}

/// Whether XML can hold `c`, and a terminal takes it for text.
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

fn parse_target(text: &str) -> Result<String> {
    let letters = text.strip_prefix("vd").unwrap_or_default();
    ensure!(
        (1..=6).contains(&letters.len()) && letters.chars().all(|c| c.is_ascii_lowercase()),
        "write it like vdz"
    );
    Ok(text.into())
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

impl QemuArgs {
    fn arguments(&self, device: &Device, memory: Option<&str>) -> Result<Vec<String>> {
        let mut arguments = Vec::new();
        if let Some(memory) = memory {
            arguments.extend([
                "-object".into(),
                format!("memory-backend-memfd,id=pvrdmad-ram,size={memory},share=on"),
                "-machine".into(),
                "memory-backend=pvrdmad-ram".into(),
            ]);
        }
        arguments.extend(match device.transport {
            Transport::VhostUser => self.carrier(device),
            Transport::VfioUser => self.stock_pair(device)?,
        });
        Ok(arguments)
    }

    fn bus_option(&self) -> String {
        let bus = self.bus.as_deref().map(escape_for_qemu);
        bus.map(|bus| format!(",bus={bus}")).unwrap_or_default()
    }

    fn carrier(&self, device: &Device) -> [String; 4] {
        let reconnect = match self.qemu_version.or_else(QemuVersion::in_path) {
            Some(version) if version < RECONNECT_MS_SINCE => "reconnect=1",
            _ => "reconnect-ms=1000",
        };
        let (id, bus) = (device.id(), self.bus_option());
        let path = escape_for_qemu(&device.socket);
        let address = self.slot.slot.map(|slot| format!(",addr={slot:#x}"));
        let address = address.unwrap_or_default();
        [
            "-chardev".into(),
            format!("socket,id={id},path={path},{reconnect}"),
            "-device".into(),
            format!(
                "{QEMU_VHOST_USER_DEVICE},id={id},chardev={id},num-queues={QUEUE_COUNT},\
                 queue-size={QUEUE_SIZE},disable-legacy=on{bus}{address}"
            ),
        ]
    }

    fn stock_pair(&self, device: &Device) -> Result<[String; 4]> {
        let netdev = self.netdev.as_deref().context(
            "the stock driver needs a vmxnet3 beside the device; name its -netdev with --netdev",
        )?;
        let (netdev, bus) = (escape_for_qemu(netdev), self.bus_option());
        // A root port has only slot 0.
        let default_slot = if self.bus.is_some() { 0 } else { STOCK_SLOT };
        let slot = self.slot.slot.unwrap_or(default_slot);
        let mac = device.mac.map(|mac| format!(",mac={mac}"));
        let mac = mac.unwrap_or_default().to_lowercase();
        let mut stock = stock_device(device, slot);
        if let Some(bus) = &self.bus {
            stock["bus"] = json!(bus);
        }
        Ok([
            "-device".into(),
            format!("vmxnet3,netdev={netdev}{mac}{bus},addr={slot:#x}.0,multifunction=on"),
            "-device".into(),
            stock.to_string(),
        ])
    }
}

fn stock_device(device: &Device, slot: u8) -> Value {
    json!({
        "driver": QEMU_VFIO_USER_DEVICE,
        "id": device.id(),
        "addr": format!("{slot:#x}.1"),
        "x-no-posted-writes": true,
        "socket": { "type": "unix", "path": device.socket },
    })
}

fn escape_for_qemu(value: &str) -> String {
    value.replace(',', ",,")
}

fn cloud_hypervisor(device: &Device, memory: Option<&str>) -> Result<Vec<String>> {
    ensure!(
        device.transport == Transport::VhostUser,
        "cloud-hypervisor has no vmxnet3, which the stock driver needs; use vhost-user, or QEMU"
    );
    let mut socket = device.socket.clone();
    if socket.contains([',', '"', '[', ']']) || socket.ends_with(char::is_whitespace) {
        socket = format!("\"{}\"", socket.replace('"', "\"\""));
    }
    let sizes = vec![QUEUE_SIZE.to_string(); QUEUE_COUNT].join(",");
    let memory = memory.map(|size| ["--memory".into(), format!("size={size},shared=on")]);
    let id = device.id();
    // Version 53 prefers `device_type`, which 52 does not know.
    let device = format!("id={id},socket={socket},virtio_id={VIRTIO_ID},queue_sizes=[{sizes}]");
    let device = [CLOUD_HYPERVISOR_OPTION.into(), device];
    Ok(memory.into_iter().flatten().chain(device).collect())
}

const LIBVIRT_MEMORY: &str = "\
<memoryBacking>
  <source type='memfd'/>
  <access mode='shared'/>
</memoryBacking>
";

fn libvirt_disk(device: &Device, slot: Option<u8>, target: Option<String>) -> String {
    let path = escape_xml(&device.socket);
    let target = target.unwrap_or_else(|| device.libvirt_target());
    let address = slot.map(|slot| format!("\n  <address type='pci' bus='0' slot='{slot:#x}'/>"));
    let address = address.unwrap_or_default();
    format!(
        "\
<disk type='vhostuser' device='disk' model='virtio-non-transitional' snapshot='no'>
  <driver name='qemu' type='raw' queues='{QUEUE_COUNT}' queue_size='{QUEUE_SIZE}'/>
  <source type='unix' path='{path}'>
    <reconnect enabled='yes' timeout='1'/>
  </source>
  <target dev='{target}' bus='virtio'/>{address}
</disk>"
    )
}

fn libvirt_stock(device: &Device, slot: u8) -> String {
    let stock = escape_xml(stock_device(device, slot).to_string());
    let mac = device
        .mac
        .map(|mac| format!("\n    <mac address='{mac}'/>"));
    let mac = mac.unwrap_or_default().to_lowercase();
    format!(
        "{LIBVIRT_MEMORY}\
<qemu:commandline xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
  <qemu:arg value='-device'/>
  <qemu:arg value='{stock}'/>
</qemu:commandline>
<devices>
  <interface type='network'>
    <source network='default'/>{mac}
    <model type='vmxnet3'/>
    <address type='pci' bus='0' slot='{slot:#x}' function='0' multifunction='on'/>
  </interface>
</devices>"
    )
}
