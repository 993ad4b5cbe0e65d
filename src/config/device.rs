//! One device's settings, whether from `--device`, the file or `pvrdmad add`.

use std::collections::HashSet;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use clap::ValueEnum;
use macaddr::MacAddr6;
use pvrdma_device::{Identity, Policy};
use serde::{Deserialize, Serialize};

use super::values::{
    MAX_NAME_LENGTH, is_name_character, parse_address, parse_choice, parse_count, parse_mac,
    parse_name, parse_ports, parse_size, parse_subnets,
};
use super::{Mistake, unknown_key};

const DEFAULT_NETWORK: &str = "default";
/// The keys that take several values.
pub(super) const LIST_KEYS: [&str; 3] = ["addresses", "reach", "host-ports"];
/// The keys that cannot change while a VMM is attached. The others apply at once.
const FIXED_KEYS: [&str; 7] = [
    "network",
    "mac",
    "transport",
    "host-gid",
    "host-ports",
    "traffic-class",
    "worker",
];

type Setter = fn(&mut DeviceConfig, &str) -> anyhow::Result<()>;

/// Every key but `socket`, which the defaults depend on.
#[rustfmt::skip]
const SETTERS: &[(&str, Setter)] = &[
    ("name", |d, text| parse_name(text).map(|name| d.name = name)),
    ("network", |d, text| parse_name(text).map(|name| d.network = name)),
    ("mac", |d, text| parse_mac(text).map(|mac| d.mac = Some(mac))),
    ("transport", |d, text| parse_choice(text).map(|kind| d.transport = kind)),
    ("socket-group", |d, text| { d.socket_group = Some(text.into()); Ok(()) }),
    ("worker", |d, text| parse_count(text).map(|number| d.worker = number)),
    ("host-gid", |d, text| parse_address(text).map(|gid| d.host_gid = Some(gid))),
    ("host-ports", |d, text| parse_ports(text).map(|ports| d.host_ports = ports)),
    ("traffic-class", |d, text| parse_traffic_class(text).map(|n| d.traffic_class = Some(n))),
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SocketSource {
    Path(PathBuf),
    Inherited(RawFd),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "Written", try_from = "Written")]
pub struct DeviceConfig {
    pub socket: SocketSource,
    pub name: Arc<str>,
    pub network: Arc<str>,
    pub mac: Option<MacAddr6>,
    pub transport: Transport,
    /// An address of the host that the guest may use as its own, on the verbs backend.
    pub host_gid: Option<IpAddr>,
    /// The ports of that address at which hosts with no daemon can reach the guest's `rdma_cm`.
    pub host_ports: Vec<u16>,
    /// That of all that the host's adapter sends for the guest.
    pub traffic_class: Option<u8>,
    pub policy: Policy,
    /// A group's name or number, which takes the place of the daemon's `--socket-group`.
    pub socket_group: Option<String>,
    pub worker: Option<usize>,
    /// The settings as they were given, except the socket. All other fields follow from the two.
    settings: Vec<Setting>,
}

#[derive(Serialize, Deserialize)]
struct Written(SocketSource, Vec<Setting>);

impl From<DeviceConfig> for Written {
    fn from(device: DeviceConfig) -> Self {
        Self(device.socket, device.settings)
    }
}

impl TryFrom<Written> for DeviceConfig {
    type Error = Mistake;

    fn try_from(Written(socket, settings): Written) -> Result<Self, Mistake> {
        Self::new(socket).with(&settings)
    }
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
            host_ports: Vec::new(),
            traffic_class: None,
            policy: Policy::default(),
            socket_group: None,
            worker: None,
            settings: Vec::new(),
        }
    }

    pub fn optional_keys() -> Vec<&'static str> {
        SETTERS.iter().map(|&(key, _)| key).collect()
    }

    /// A device that has a name needs no socket if there is a socket `folder`.
    pub fn from_settings(settings: &[Setting], folder: Option<&Path>) -> Result<Self, Mistake> {
        let wrong = |message: &str| Mistake::new("socket", message);
        let [socket, name] = ["socket", "name"].map(|key| value_of(settings, key));
        let path = match (socket, name, folder) {
            (Some(path), ..) => path.into(),
            (None, Some(name), Some(folder)) => folder.join(format!("{name}.sock")),
            (None, None, Some(_)) => return Err(wrong("give the device a name or a socket")),
            (None, _, None) => {
                return Err(wrong(
                    "socket=PATH is missing; give it, or a name and a socket-folder",
                ));
            }
        };
        let path =
            std::path::absolute(path).map_err(|error| wrong(&format!("bad socket: {error}")))?;
        Self::new(SocketSource::Path(path)).with(settings)
    }

    fn with(mut self, settings: &[Setting]) -> Result<Self, Mistake> {
        check_unique(settings)?;
        for (key, value) in settings.iter().filter(|(key, _)| key != "socket") {
            let wrong = |message| Mistake::new(key, message);
            let found = SETTERS.iter().find(|(known, _)| known == key);
            let (_, set) = found.ok_or_else(|| wrong(unknown_key(key, Self::optional_keys())))?;
            set(&mut self, value).map_err(|fix| wrong(format!("bad {key} {value:?}: {fix}")))?;
            self.settings.push((key.clone(), value.clone()));
        }
        Ok(self)
    }

    /// Sets the keys of `changes`, and leaves the others. An empty value brings back the default.
    pub fn amended(&self, changes: &[Setting], folder: Option<&Path>) -> Result<Self, Mistake> {
        check_unique(changes)?;
        let socket = self.path().unwrap_or(Path::new(""));
        let mut settings = Vec::from_iter(self.all_settings(socket));
        settings.retain(|(key, _)| changes.iter().all(|(changed, _)| changed != key));
        let is_reset = |(key, value): &&Setting| {
            value.is_empty() && (key == "socket" || Self::optional_keys().contains(&key.as_str()))
        };
        settings.extend(changes.iter().filter(|it| !is_reset(it)).cloned());
        Self::from_settings(&settings, folder)
    }

    /// The settings as they were given, except the name and the socket.
    pub fn settings(&self) -> impl Iterator<Item = &Setting> {
        self.settings.iter().filter(|(key, _)| key != "name")
    }

    /// The settings that make this device again, with `socket` as its socket.
    pub(super) fn all_settings(&self, socket: &Path) -> impl Iterator<Item = Setting> {
        let name = ("name".into(), self.name.to_string());
        let socket = ("socket".into(), socket.to_string_lossy().into_owned());
        [name, socket].into_iter().chain(self.settings().cloned())
    }

    pub fn path(&self) -> Option<&Path> {
        match &self.socket {
            SocketSource::Path(path) => Some(path),
            SocketSource::Inherited(_) => None,
        }
    }

    /// Whether the two differ only in how they were written.
    pub fn means_the_same(&self, other: &Self) -> bool {
        let meaning = |device: &Self| Self {
            settings: Vec::new(),
            ..device.clone()
        };
        meaning(self) == meaning(other)
    }

    /// The keys of `new` that differ, and that cannot change while a VMM is attached.
    pub fn fixed_keys_changed_in(&self, new: &Self) -> Vec<&'static str> {
        let changes = [
            ("socket", self.socket != new.socket),
            ("network", self.network != new.network),
            ("mac", self.mac != new.mac),
            ("transport", self.transport != new.transport),
            ("host-gid", self.host_gid != new.host_gid),
            ("host-ports", self.host_ports != new.host_ports),
            ("traffic-class", self.traffic_class != new.traffic_class),
            ("worker", self.worker != new.worker),
        ];
        let changed = changes.into_iter().filter(|&(_, changed)| changed);
        changed.map(|(key, _)| key).collect()
    }

    /// Takes from `new` all that can change while a VMM is attached.
    pub fn take_live_settings(&mut self, new: &Self) {
        let is_fixed = |(key, _): &Setting| key == "name" || FIXED_KEYS.contains(&key.as_str());
        self.settings.retain(is_fixed);
        (self.settings).extend(new.settings.iter().filter(|it| !is_fixed(it)).cloned());
        self.policy = new.policy.clone();
        self.socket_group = new.socket_group.clone();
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

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The value of `key`, unless it is missing or empty.
pub fn value_of<'a>(settings: &'a [Setting], key: &str) -> Option<&'a str> {
    let (_, value) = settings.iter().find(|(other, _)| other == key)?;
    Some(value.as_str()).filter(|value| !value.is_empty())
}

fn parse_traffic_class(text: &str) -> anyhow::Result<u8> {
    (text.parse().ok()).context("write it as a number from 0 to 255, which is 4 times the DSCP")
}

fn check_unique(settings: &[Setting]) -> Result<(), Mistake> {
    let mut seen = HashSet::new();
    match settings.iter().find(|(key, _)| !seen.insert(key)) {
        Some((key, _)) => Err(Mistake::new(key, format!("{key:?} is given twice"))),
        None => Ok(()),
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

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> anyhow::Result<DeviceConfig> {
        Ok(DeviceConfig::from_settings(&split_settings(text)?, None)?)
    }

    #[test]
    fn a_device_parses_as_people_type_it() {
        let typed = " Socket=/run/a.sock, NAME = db-1,mac=52:54:00:AB:cd:01,transport=VHOST-USER,";
        let device = parse(typed).unwrap();
        assert_eq!(device.socket, SocketSource::Path("/run/a.sock".into()));
        assert_eq!((&*device.name, &*device.network), ("db-1", "default"));
        assert_eq!(
            device.identity().guid,
            [0x50, 0x54, 0, 0xff, 0xfe, 0xab, 0xcd, 1]
        );
    }

    #[test]
    fn a_default_name_is_safe_to_log() {
        let device = parse("socket=/run/vm\x1b[1m\n1.sock").unwrap();
        assert_eq!(&*device.name, "vm__1m_1");
    }

    #[test]
    fn a_mistake_is_named_with_its_fix() {
        for (text, message) in [
            ("name=a", "socket=PATH is missing"),
            ("socket=a,worker=first", "write it as a whole number"),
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
            ("socket=a,traffic-class=256", "a number from 0 to 255"),
            ("socket=a,max-qps=-1", "write it as a whole number"),
            ("socket=a,max-registered=lots", "write it like 16GiB"),
            ("socket=a,transport=pci", "use vhost-user"),
        ] {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.contains(message), "{text}: {error}");
        }
    }
}
