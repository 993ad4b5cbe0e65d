//! A snapshot of one device, for operators.

mod queues;
mod walk;

use std::net::IpAddr;

use pvrdma_backend::Clash;
use pvrdma_backend::objects::Counters;
use pvrdma_ring::abi::PAGE_SIZE;
use serde::{Deserialize, Serialize};

use super::Device;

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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectCounts {
    pub contexts: usize,
    pub pds: usize,
    pub mrs: usize,
    pub cqs: usize,
    pub srqs: usize,
    pub qps: usize,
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
    pub counters: Counters,
}

impl Device {
    pub fn status(&self) -> DeviceStatus {
        let state = self.state.lock();
        let objects = &state.objects;
        DeviceStatus {
            name: self.identity.name.to_string(),
            network: self.identity.network.to_string(),
            state: match (&state.link, &state.dialect) {
                (None, _) => DeviceState::Listening,
                (_, None) => DeviceState::Connected,
                _ if objects.frozen => DeviceState::Stopped,
                _ => DeviceState::Running,
            },
            gids: state.permitted_gids().map(|entry| entry.gid.ip()).collect(),
            clashes: state.backend.clashes(),
            link_down: !objects.is_link_up,
            objects: ObjectCounts {
                contexts: objects.contexts.len(),
                pds: objects.pds.len(),
                mrs: objects.mrs.len(),
                cqs: objects.cqs.len(),
                srqs: objects.srqs.len(),
                qps: objects.qps.len(),
            },
            registered_bytes: state.listed_pages * PAGE_SIZE,
            counters: objects.counters,
        }
    }
}
