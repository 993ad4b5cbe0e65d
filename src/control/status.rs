//! What the daemon says of itself. The JSON of these types is a stable interface.
//!
//! After an upgrade the old daemon runs on, so what its release did not send has a default.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use pvrdma_backend::fleet::FleetState;
use pvrdma_backend::link::PeerState;
use pvrdma_device::DeviceStatus;
use pvrdma_device::Queues;
use serde::{Deserialize, Serialize};

use crate::config::Transport;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub version: Option<String>,
    pub backend: Option<String>,
    pub devices: Vec<ServedDevice>,
    #[serde(default)]
    pub waiting: Vec<WaitingDevice>,
    #[serde(default)]
    pub workers: Vec<WorkerStatus>,
    #[serde(default)]
    pub peers: Vec<PeerState>,
    pub etcd: Option<FleetState>,
    #[serde(default)]
    pub lost_log_lines: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ServedDevice {
    #[serde(flatten)]
    pub status: DeviceStatus,
    pub transport: Transport,
    /// An absolute path, or none for `--fd`.
    pub socket: Option<PathBuf>,
    pub mac: Option<String>,
    /// The keys that were given and are in force, except the name and the socket.
    #[serde(default)]
    pub settings: BTreeMap<String, String>,
    pub origin: Option<Origin>,
    pub pending: Option<Pending>,
    pub worker: Option<usize>,
    pub vmm_pid: Option<u32>,
    /// Only from an inspection, and only while the device may read its guest's memory.
    pub queues: Option<Queues>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Origin {
    /// The file or the command line.
    Config,
    Add,
}

/// What is to happen to a device when its VMM leaves.
#[derive(Debug, Serialize, Deserialize)]
pub struct Pending {
    /// The keys that change then. There are none if the device goes.
    pub keys: Vec<String>,
    /// The device's socket from then on.
    pub socket: Option<PathBuf>,
}

impl fmt::Display for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.keys.join(", ") {
            keys if keys.is_empty() => write!(f, "will go when its VMM leaves"),
            keys => write!(f, "{keys} will change when its VMM leaves"),
        }
    }
}

/// A device that is configured or was added, and is not served.
#[derive(Debug, Serialize, Deserialize)]
pub struct WaitingDevice {
    pub name: String,
    pub reason: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerStatus {
    /// The CPU that the worker is pinned to.
    pub cpu: Option<usize>,
    pub devices: usize,
    pub cpu_seconds: f64,
}
