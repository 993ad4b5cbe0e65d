//! What the daemon is to serve, checked.

mod device;
mod file;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Context;
use nix::unistd::{Gid, Group};
use pvrdma_backend::verbs::AdapterChoice;

pub use self::device::{DeviceConfig, Setting, SocketSource, Transport, split_settings};
pub use self::file::ConfigFile;
use crate::device::Tuning;
use crate::peers::Peers;

/// A wrong setting. It says which, so that a file can give the line.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Mistake {
    key: String,
    /// The index of the device whose key it is.
    device: Option<usize>,
    message: String,
}

impl Mistake {
    pub fn new(key: &str, message: impl Into<String>) -> Self {
        Self {
            key: key.into(),
            device: None,
            message: message.into(),
        }
    }

    fn of_device(self, index: usize) -> Self {
        let device = Some(index);
        Self { device, ..self }
    }
}

fn unknown_key(key: &str, known: Vec<&str>) -> String {
    let distance = |other: &str| strsim::damerau_levenshtein(&key.to_lowercase(), other);
    match known.iter().min_by_key(|other| distance(other)) {
        Some(near) if distance(near) <= 2 => format!("unknown key {key:?}; did you mean {near}?"),
        _ => format!("unknown key {key:?}; use one of {}", known.join(", ")),
    }
}

/// Takes a group's name or number.
pub fn parse_group(text: &str) -> anyhow::Result<Gid> {
    let named = Group::from_name(text)?.map(|group| group.gid);
    let group = named.or(text.parse().ok().map(Gid::from_raw));
    group.context("there is no such group; `getent group` lists them")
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
    /// Where the sockets of devices that are added later go.
    pub socket_folder: Option<PathBuf>,
    /// Who may open the devices' sockets, besides their owner.
    pub socket_group: Option<Gid>,
    pub sandbox: bool,
    pub workers: NonZeroUsize,
    pub tuning: Tuning,
}

impl Config {
    pub fn check(&self) -> Result<(), Mistake> {
        let wrong = |key, message| Err(Mistake::new(key, message));
        if self.devices.is_empty() && self.socket_folder.is_none() {
            return wrong(
                "device",
                "there is no device to serve; give --socket-path, --fd or --device, or \
                 --socket-folder to add devices later",
            );
        } else if self.socket_folder.is_some() && self.control.is_none() {
            return wrong("socket-folder", "--socket-folder needs --control");
        } else if !self.peers.is_empty() && self.backend == BackendConfig::Local {
            return wrong("peer", "--peer needs --backend verbs");
        }
        self.peers.check()?;
        for (index, device) in self.devices.iter().enumerate() {
            let checked = device.check(&self.backend, &self.devices[..index]);
            checked.map_err(|mistake| mistake.of_device(index))?;
        }
        Ok(())
    }
}
