//! The backend that a configuration chooses.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal};
use pvrdma_backend::Fabric;
use pvrdma_backend::directory::Directory;
use pvrdma_backend::link::Link;
use pvrdma_backend::local::LocalFabric;
use pvrdma_backend::tcp::{Hosts, Settings};
use pvrdma_backend::verbs::{AdapterChoice, AdapterUse, OpenError, Tenant, VerbsFabric};

use crate::broker::Broker;
use crate::config::{BackendConfig, Config, DeviceConfig};

const PORT_POLL: Duration = Duration::from_millis(250);

pub enum Backend {
    Local(LocalFabric),
    Verbs(VerbsFabric),
}

/// Waits for the host's port and its address. Nothing needs cleaning up yet, so a signal to stop
/// may simply end the process.
fn open_when_ready(open: impl Fn() -> Result<VerbsFabric, OpenError>) -> Result<VerbsFabric> {
    let stops = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    let mut logged = String::new();
    loop {
        let reason = match open() {
            Err(error) if error.may_pass() => error.to_string(),
            opened => return Ok(opened?),
        };
        if reason != logged {
            log::warn!("waiting: {reason}");
            logged = reason;
        }
        stops.thread_unblock()?;
        std::thread::sleep(PORT_POLL);
        stops.thread_block()?;
    }
}

impl Backend {
    pub fn open(config: &Config) -> Result<Self> {
        let hosts = config.peers.read_key()?.map(|key| {
            let settings = Settings {
                key,
                allows_plain_text: config.peers.allows_plain_text(),
                linger: config.tuning.linger,
            };
            Hosts::new(
                Directory::with_fresh_numbers().into(),
                settings,
                config.workers,
            )
        });
        let open = |choice, adapter_use| VerbsFabric::open(choice, adapter_use, hosts.clone());
        let with_adapter = match &config.backend {
            BackendConfig::Local => None,
            BackendConfig::Verbs(choice) => {
                Some(open_when_ready(|| open(choice, AdapterUse::Everything))?)
            }
            BackendConfig::Auto(choice) if *choice != AdapterChoice::default() => {
                Some(open_when_ready(|| open(choice, AdapterUse::OtherHosts))?)
            }
            BackendConfig::Auto(choice) => match open(choice, AdapterUse::OtherHosts) {
                Err(OpenError::NoLibrary | OpenError::NoDevice) => None,
                opened => opened
                    .inspect_err(|error| log::warn!("other hosts are reached over TCP: {error}"))
                    .ok(),
            },
        };
        let local =
            || Self::Local(hosts.map_or_else(LocalFabric::default, LocalFabric::with_peers));
        Ok(with_adapter.map_or_else(local, Self::Verbs))
    }

    pub fn has_adapter(&self) -> bool {
        matches!(self, Self::Verbs(_))
    }

    /// The link to other hosts, if there are any. `broker` looks up those that have names.
    pub fn link(&self, config: &Config, broker: Option<&Arc<Broker>>) -> Result<Option<Link>> {
        let (directory, usual_ip) = match self {
            Self::Local(fabric) => (fabric.directory(), None),
            Self::Verbs(fabric) => {
                let is_usual = fabric.adapter_use() == AdapterUse::Everything;
                (
                    Some(fabric.directory()),
                    is_usual.then(|| fabric.host_gid().ip()),
                )
            }
        };
        let Some(directory) = directory else {
            return Ok(None);
        };
        let broker = broker.cloned();
        let look_up = move |name: &str| broker.as_ref().context("no broker")?.look_up(name);
        let mut link = config.peers.open(directory, usual_ip, look_up)?;
        if let (Some(link), Some(hosts)) = (&mut link, self.hosts().cloned()) {
            link.on_data_connection(move |peer, socket| hosts.accept(peer, socket));
        }
        Ok(link)
    }

    /// The path over TCP, if guests take it.
    pub fn hosts(&self) -> Option<&Arc<Hosts>> {
        match self {
            Self::Local(fabric) => fabric.hosts(),
            Self::Verbs(fabric) => fabric.hosts(),
        }
    }

    /// Finds what [`Self::admit`] would refuse in any case, and opens nothing.
    pub fn check(&self, device: &DeviceConfig) -> Result<()> {
        if let (Self::Verbs(fabric), Some(gid)) = (self, device.host_gid) {
            fabric.check_host_gid(gid.into())?;
        }
        Ok(())
    }

    /// Does the part of attaching `device` that can fail.
    pub fn admit(&self, device: &DeviceConfig) -> Result<()> {
        if let Self::Verbs(fabric) = self {
            fabric.admit(Tenant {
                name: device.name.clone(),
                host_gid: device.host_gid.map(Into::into),
                host_ports: device.host_ports.clone(),
                traffic_class: device.traffic_class.unwrap_or(0),
            })?;
        }
        Ok(())
    }

    /// Counts a socket and a thread's alarm, and on the verbs backend a context of the host's device.
    pub fn descriptors_per_device(&self) -> u64 {
        match self {
            Self::Local(_) => 2,
            Self::Verbs(_) => 8,
        }
    }

    pub fn fabric(&self) -> &dyn Fabric {
        match self {
            Self::Local(fabric) => fabric,
            Self::Verbs(fabric) => fabric,
        }
    }
}
