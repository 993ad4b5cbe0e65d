//! What operators are told of a device and its queues. All of it is public, as JSON.

mod ages;
mod inspection;

use std::net::IpAddr;

use pvrdma_ring::abi::PAGE_SIZE;
use serde::{Deserialize, Serialize};

pub use self::ages::Ages;
pub use self::inspection::Inspection;
use crate::address::Clash;
use crate::device::Device;
use crate::objects::{Counters, ObjectCounts};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DeviceState {
    /// No VMM is connected.
    Listening,
    /// A VMM is connected, and no driver has started the device.
    Connected,
    Running,
    /// The VM is paused, or was reset and has no driver yet.
    Stopped,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceStatus {
    pub name: String,
    pub network: String,
    pub state: DeviceState,
    pub gids: Vec<IpAddr>,
    #[serde(default)]
    pub clashes: Vec<Clash>,
    /// The guest has said that its NIC is down.
    #[serde(default)]
    pub link_down: bool,
    pub objects: ObjectCounts,
    /// What counts against `max-registered`.
    #[serde(default)]
    pub registered_bytes: u64,
    /// Memory windows, which also count as MRs.
    #[serde(default)]
    pub windows: usize,
    #[serde(default)]
    pub multicast_groups: usize,
    /// The payload of its requests and datagrams that took the path over TCP, repeats included.
    #[serde(default)]
    pub tcp_bytes: u64,
    pub counters: Counters,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Queues {
    pub qps: Vec<QpStatus>,
    pub cqs: Vec<CqStatus>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerQp {
    pub gid: IpAddr,
    pub qp: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[serde(rename_all = "lowercase")]
#[display(rename_all = "lowercase")]
pub enum Path {
    Local,
    Tcp,
    Verbs,
}

impl Path {
    /// Why a connection takes it, where nothing is out of the ordinary.
    pub fn usual_reason(self) -> &'static str {
        match self {
            Self::Local => "same host",
            Self::Tcp => "no adapter here",
            Self::Verbs => "both have adapters",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QpStatus {
    pub number: u32,
    #[serde(rename = "type")]
    pub kind: String,
    pub state: String,
    pub peer: Option<PeerQp>,
    /// How it reaches that peer, unless its address leads nowhere.
    #[serde(default)]
    pub path: Option<Path>,
    /// Why it takes that path, for people.
    #[serde(default)]
    pub path_reason: Option<String>,
    /// The other daemon's address, on the path over TCP.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<IpAddr>,
    pub send_cq: u32,
    pub recv_cq: u32,
    pub srq: Option<u32>,
    /// The multicast groups that it is attached to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<IpAddr>,
    /// Posted, and not finished.
    pub sends: usize,
    pub receives: usize,
    pub oldest_send_seconds: Option<f64>,
    pub oldest_receive_seconds: Option<f64>,
    /// Set if the queue is stalled.
    pub likely_cause: Option<String>,
}

impl QpStatus {
    /// The age of the oldest send, or else of the oldest receive, which may wait long by design.
    pub fn oldest_seconds(&self) -> Option<f64> {
        self.oldest_send_seconds.or(self.oldest_receive_seconds)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CqStatus {
    pub handle: u32,
    pub missing_cqes: u64,
    pub missing_is_lower_bound: bool,
    pub srq_receives: u64,
    pub unpolled_cqes: u32,
    pub oldest_unpolled_seconds: Option<f64>,
    pub empty_polls: u64,
    pub warnings: u64,
    /// Set if the queue is stalled.
    pub likely_cause: Option<String>,
}

impl Device {
    pub fn status(&self) -> DeviceStatus {
        let objects = &self.objects;
        DeviceStatus {
            name: self.identity.name.to_string(),
            network: self.identity.network.to_string(),
            state: match (&objects.channel, &self.abi) {
                (None, _) => DeviceState::Listening,
                (_, None) => DeviceState::Connected,
                _ if objects.is_frozen => DeviceState::Stopped,
                _ => DeviceState::Running,
            },
            gids: self.permitted_gids().map(|entry| entry.gid.ip()).collect(),
            clashes: self.backend.clashes(),
            link_down: !objects.is_link_up,
            objects: objects.counts(),
            registered_bytes: self.listed_pages * PAGE_SIZE,
            windows: objects.window_count,
            multicast_groups: objects.groups.len(),
            tcp_bytes: self.backend.tcp_bytes(),
            counters: objects.counters,
        }
    }
}
