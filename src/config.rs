//! What the daemon is to serve, checked.

use std::collections::HashSet;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use bytesize::ByteSize;
use clap::ValueEnum;
use ipnet::IpNet;
use macaddr::MacAddr6;
use nix::unistd::{Gid, Group};
use pvrdma_backend::AddressSet;
use pvrdma_backend::verbs::AdapterChoice;
use serde::{Deserialize, Serialize};

use crate::device::{Identity, Policy, Tuning};
use crate::peers::Peers;

const DEFAULT_NETWORK: &str = "default";
/// The keys of `--device` that take several values.
const LIST_KEYS: [&str; 2] = ["addresses", "reach"];
const MAX_NAME_LENGTH: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Transport {
    #[default]
    VhostUser,
    VfioUser,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SocketSource {
    Path(PathBuf),
    Inherited(RawFd),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceConfig {
    pub socket: SocketSource,
    pub name: Arc<str>,
    pub network: Arc<str>,
    pub mac: Option<MacAddr6>,
    pub transport: Transport,
    /// An address of the host that the guest may use as its own, on the verbs backend.
    pub host_gid: Option<IpAddr>,
    pub policy: Policy,
}

impl DeviceConfig {
    /// A device with defaults, named after its socket.
    pub fn new(socket: SocketSource) -> Self {
        let name: String = match &socket {
            SocketSource::Path(path) => {
                let stem = path
                    .file_stem()
                    .unwrap_or(path.as_os_str())
                    .to_string_lossy();
                let tame = |c| if is_name_character(c) { c } else { '_' };
                stem.chars().map(tame).take(MAX_NAME_LENGTH).collect()
            }
            SocketSource::Inherited(fd) => format!("fd{fd}"),
        };
        Self {
            socket,
            name: name.into(),
            network: DEFAULT_NETWORK.into(),
            mac: None,
            transport: Transport::default(),
            host_gid: None,
            policy: Policy::default(),
        }
    }

    /// The GUID is the MAC's EUI-64, or else random.
    pub fn identity(&self) -> Identity {
        let guid = match self.mac.map(MacAddr6::into_array) {
            Some([a, b, c, d, e, f]) => [a ^ 2, b, c, 0xff, 0xfe, d, e, f],
            None => (RandomState::new().hash_one(&self.name) >> 8 | 2 << 56).to_be_bytes(),
        };
        Identity {
            name: self.name.clone(),
            network: self.network.clone(),
            guid,
        }
    }
}

/// Names go into logs and metrics as they are, so they hold nothing that needs quoting.
fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._-".contains(c)
}

fn parse_name(text: &str) -> anyhow::Result<Arc<str>> {
    ensure!(
        (1..=MAX_NAME_LENGTH).contains(&text.len()) && text.chars().all(is_name_character),
        "use 1 to {MAX_NAME_LENGTH} letters, digits, dots, dashes and underscores"
    );
    Ok(text.into())
}

fn parse_mac(text: &str) -> anyhow::Result<MacAddr6> {
    let mac: MacAddr6 = text
        .parse()
        .map_err(|_| anyhow!("write it like 52:54:00:12:34:56"))?;
    ensure!(
        mac.is_unicast() && !mac.is_nil(),
        "no NIC can have that address"
    );
    Ok(mac)
}

fn parse_address(text: &str) -> anyhow::Result<IpAddr> {
    text.parse()
        .map_err(|_| anyhow!("write it as an IPv4 or IPv6 address"))
}

fn parse_subnets(text: &str) -> anyhow::Result<AddressSet> {
    let parse = |text: &str| {
        let subnet = (text.parse().ok()).or(text.parse::<IpAddr>().ok().map(IpNet::from));
        subnet.context("write it like 192.0.2.0/24,2001:db8::1")
    };
    text.split(',').map(parse).collect()
}

fn parse_count(text: &str) -> anyhow::Result<Option<usize>> {
    text.parse().map(Some).context("write it as a whole number")
}

fn parse_size(text: &str) -> anyhow::Result<Option<u64>> {
    let size: ByteSize = text.parse().map_err(|_| anyhow!("write it like 16GiB"))?;
    Ok(Some(size.as_u64()))
}

/// Takes a group's name or number.
pub fn parse_group(text: &str) -> anyhow::Result<Gid> {
    let named = Group::from_name(text)?.map(|group| group.gid);
    let group = named.or(text.parse().ok().map(Gid::from_raw));
    group.context("there is no such group")
}

fn parse_transport(text: &str) -> anyhow::Result<Transport> {
    <Transport as ValueEnum>::from_str(text, true).map_err(|_| {
        let known: Vec<_> = Transport::value_variants()
            .iter()
            .map(ToString::to_string)
            .collect();
        anyhow!("use {}", known.join(" or "))
    })
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Parses the `key=value,…` of `--device`.
impl FromStr for DeviceConfig {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let mut settings: Vec<(String, String)> = Vec::new();
        for setting in text.split(',').map(str::trim).filter(|s| !s.is_empty()) {
            if let Some((key, list)) = settings.last_mut()
                && LIST_KEYS.contains(&key.as_str())
                && !setting.contains('=')
            {
                list.extend([",", setting]);
                continue;
            }
            let (key, value) = setting
                .split_once('=')
                .with_context(|| format!("{setting:?} is not key=value"))?;
            let key = key.trim().to_ascii_lowercase();
            ensure!(
                settings.iter().all(|(other, _)| *other != key),
                "{key:?} is given twice"
            );
            settings.push((key, value.trim().into()));
        }
        let socket = settings
            .iter()
            .find(|(key, path)| key == "socket" && !path.is_empty());
        let (_, path) = socket.context("socket=PATH is missing")?;
        let mut device = Self::new(SocketSource::Path(path.into()));
        for (key, value) in &settings {
            let Policy {
                addresses,
                reach,
                quotas,
            } = &mut device.policy;
            let set = match key.as_str() {
                "socket" => Ok(()),
                "name" => parse_name(value).map(|name| device.name = name),
                "network" => parse_name(value).map(|network| device.network = network),
                "mac" => parse_mac(value).map(|mac| device.mac = Some(mac)),
                "transport" => parse_transport(value).map(|transport| device.transport = transport),
                "host-gid" => parse_address(value).map(|gid| device.host_gid = Some(gid)),
                "addresses" => parse_subnets(value).map(|set| *addresses = set),
                "reach" => parse_subnets(value).map(|set| *reach = set),
                "max-contexts" => parse_count(value).map(|most| quotas.contexts = most),
                "max-pds" => parse_count(value).map(|most| quotas.pds = most),
                "max-mrs" => parse_count(value).map(|most| quotas.mrs = most),
                "max-cqs" => parse_count(value).map(|most| quotas.cqs = most),
                "max-srqs" => parse_count(value).map(|most| quotas.srqs = most),
                "max-qps" => parse_count(value).map(|most| quotas.qps = most),
                "max-registered" => parse_size(value).map(|most| quotas.registered_bytes = most),
                _ => bail!("unknown key {key:?}; --help lists the keys"),
            };
            set.map_err(|fix| anyhow!("bad {key} {value:?}: {fix}"))?;
        }
        Ok(device)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BackendConfig {
    Local,
    Verbs(AdapterChoice),
}

#[derive(Clone, Debug)]
pub struct Config {
    pub devices: Vec<DeviceConfig>,
    pub backend: BackendConfig,
    pub peers: Peers,
    pub control: Option<PathBuf>,
    /// Who may open the devices' sockets, besides their owner.
    pub socket_group: Option<Gid>,
    pub sandbox: bool,
    pub workers: NonZeroUsize,
    pub tuning: Tuning,
}

impl Config {
    pub fn check(&self) -> anyhow::Result<()> {
        ensure!(
            !self.devices.is_empty(),
            "there is no device to serve; give --socket-path, --fd or --device"
        );
        ensure!(
            self.peers.is_empty() || self.backend != BackendConfig::Local,
            "--peer needs --backend verbs"
        );
        let mut names = HashSet::new();
        for device in &self.devices {
            ensure!(
                names.insert(&device.name),
                "two devices are named {}; give each its own name=",
                device.name
            );
            ensure!(
                device.host_gid.is_none() || self.backend != BackendConfig::Local,
                "host-gid= needs --backend verbs"
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_parses_as_people_type_it() {
        let typed = " Socket=/run/a.sock, NAME = db-1,mac=52:54:00:AB:cd:01,transport=VHOST-USER,";
        let device: DeviceConfig = typed.parse().unwrap();
        assert_eq!(device.socket, SocketSource::Path("/run/a.sock".into()));
        assert_eq!((&*device.name, &*device.network), ("db-1", "default"));
        assert_eq!(
            device.identity().guid,
            [0x50, 0x54, 0, 0xff, 0xfe, 0xab, 0xcd, 1]
        );
    }

    #[test]
    fn a_default_name_is_safe_to_log() {
        let device: DeviceConfig = "socket=/run/vm\x1b[1m\n1.sock".parse().unwrap();
        assert_eq!(&*device.name, "vm__1m_1");
    }

    #[test]
    fn a_mistake_is_named_with_its_fix() {
        for (text, message) in [
            ("name=a", "socket=PATH is missing"),
            ("/run/a", "\"/run/a\" is not key=value"),
            ("socket=a,socket=b", "\"socket\" is given twice"),
            ("socket=a,nmae=b", "unknown key \"nmae\""),
            ("socket=a,name=a b", "bad name \"a b\": use 1 to 64 letters"),
            ("socket=a,mac=52:54", "bad mac \"52:54\": write it like"),
            ("socket=a,mac=01:00:00:00:00:01", "no NIC can have"),
            ("socket=a,reach=", "bad reach \"\": write it like"),
            ("socket=a,reach=::1,10.0.0.0/33", "bad reach"),
            ("socket=a,reach=::1,name=a,::2", "\"::2\" is not key=value"),
            ("socket=a,max-qps=-1", "write it as a whole number"),
            ("socket=a,max-registered=lots", "write it like 16GiB"),
            ("socket=a,transport=pci", "use vhost-user"),
        ] {
            let error = text.parse::<DeviceConfig>().unwrap_err().to_string();
            assert!(error.contains(message), "{text}: {error}");
        }
    }
}
