//! One device's settings, whether from `--device`, the file or `pvrdmad add`.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use bytesize::ByteSize;
use clap::ValueEnum;
use ipnet::IpNet;
use macaddr::MacAddr6;
use pvrdma_backend::AddressSet;
use serde::{Deserialize, Serialize};

use super::{BackendConfig, Mistake, unknown_key};
use crate::device::{Identity, Policy};

const DEFAULT_NETWORK: &str = "default";
/// The keys that take several values.
pub(super) const LIST_KEYS: [&str; 2] = ["addresses", "reach"];
const MAX_NAME_LENGTH: usize = 64;

type Setter = fn(&mut DeviceConfig, &str) -> anyhow::Result<()>;

/// Every key but `socket`, which the defaults depend on.
#[rustfmt::skip]
const SETTERS: &[(&str, Setter)] = &[
    ("name", |d, text| parse_name(text).map(|name| d.name = name)),
    ("network", |d, text| parse_name(text).map(|name| d.network = name)),
    ("mac", |d, text| parse_mac(text).map(|mac| d.mac = Some(mac))),
    ("transport", |d, text| parse_transport(text).map(|kind| d.transport = kind)),
    ("host-gid", |d, text| parse_address(text).map(|gid| d.host_gid = Some(gid))),
    ("addresses", |d, text| parse_subnets(text).map(|set| d.policy.addresses = set)),
    ("reach", |d, text| parse_subnets(text).map(|set| d.policy.reach = set)),
    ("max-contexts", |d, text| parse_count(text).map(|n| d.policy.quotas.contexts = n)),
    ("max-pds", |d, text| parse_count(text).map(|n| d.policy.quotas.pds = n)),
    ("max-mrs", |d, text| parse_count(text).map(|n| d.policy.quotas.mrs = n)),
    ("max-cqs", |d, text| parse_count(text).map(|n| d.policy.quotas.cqs = n)),
    ("max-srqs", |d, text| parse_count(text).map(|n| d.policy.quotas.srqs = n)),
    ("max-qps", |d, text| parse_count(text).map(|n| d.policy.quotas.qps = n)),
    ("max-registered", |d, text| parse_size(text).map(|n| d.policy.quotas.registered_bytes = n)),
];

/// A key and its value.
pub type Setting = (String, String);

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

    pub fn optional_keys() -> Vec<&'static str> {
        SETTERS.iter().map(|&(key, _)| key).collect()
    }

    pub fn from_settings(settings: &[Setting]) -> Result<Self, Mistake> {
        let socket = settings
            .iter()
            .find(|(key, path)| key == "socket" && !path.is_empty());
        let (_, path) = socket.ok_or(Mistake::new("socket", "socket=PATH is missing"))?;
        let mut device = Self::new(SocketSource::Path(path.into()));
        for (index, (key, value)) in settings.iter().enumerate() {
            let wrong = |message| Mistake::new(key, message);
            if settings[..index].iter().any(|(other, _)| other == key) {
                return Err(wrong(format!("{key:?} is given twice")));
            } else if key != "socket" {
                let found = SETTERS.iter().find(|(known, _)| known == key);
                let (_, set) =
                    found.ok_or_else(|| wrong(unknown_key(key, Self::optional_keys())))?;
                set(&mut device, value)
                    .map_err(|fix| wrong(format!("bad {key} {value:?}: {fix}")))?;
            }
        }
        Ok(device)
    }

    /// Whether it can join `others`.
    pub fn check<'a>(
        &self,
        backend: &BackendConfig,
        others: impl IntoIterator<Item = &'a Self>,
    ) -> Result<(), Mistake> {
        if self.host_gid.is_some() && *backend == BackendConfig::Local {
            return Err(Mistake::new("host-gid", "host-gid= needs --backend verbs"));
        }
        others.into_iter().try_for_each(|other| {
            let name = &other.name;
            let (key, message) = if self.name == *name {
                (
                    "name",
                    format!("a device is named {name} already; give each its own name="),
                )
            } else if self.socket == other.socket {
                (
                    "socket",
                    format!("{name} has that socket already; give each device its own"),
                )
            } else if self.host_gid.is_some() && self.host_gid == other.host_gid {
                (
                    "host-gid",
                    format!("that host-gid is in use already, by {name}; grant another"),
                )
            } else {
                return Ok(());
            };
            Err(Mistake::new(key, message))
        })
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

    pub fn policy(&self) -> Policy {
        Policy {
            mac: self.mac.map(MacAddr6::into_array),
            ..self.policy.clone()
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
    text.split(',').map(str::trim).map(parse).collect()
}

fn parse_count(text: &str) -> anyhow::Result<Option<usize>> {
    text.parse().map(Some).context("write it as a whole number")
}

fn parse_size(text: &str) -> anyhow::Result<Option<u64>> {
    let size: ByteSize = text.parse().map_err(|_| anyhow!("write it like 16GiB"))?;
    Ok(Some(size.as_u64()))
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

/// Splits `key=value,…`.
pub fn split_settings(text: &str) -> anyhow::Result<Vec<Setting>> {
    let mut settings: Vec<Setting> = Vec::new();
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
        settings.push((key.trim().to_ascii_lowercase(), value.trim().into()));
    }
    Ok(settings)
}

impl FromStr for DeviceConfig {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        Ok(Self::from_settings(&split_settings(text)?)?)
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
            (
                "socket=a,nmae=b",
                "unknown key \"nmae\"; did you mean name?",
            ),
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
