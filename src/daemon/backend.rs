//! The backend that a configuration chooses.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal};
use pvrdma_backend::Fabric;
use pvrdma_backend::link::Link;
use pvrdma_backend::local::LocalFabric;
use pvrdma_backend::tcp::{Hosts, Settings};
use pvrdma_backend::verbs::{AdapterChoice, Tenant, VerbsFabric};

use crate::broker::Broker;
use crate::config::{BackendConfig, Config, DeviceConfig};

const PORT_POLL: Duration = Duration::from_millis(250);

pub enum Backend {
    Local(LocalFabric),
    Verbs(VerbsFabric),
}

/// Waits for the host's port and its address. Nothing needs cleaning up yet, so a signal to stop
/// may simply end the process.
fn open_when_ready(choice: &AdapterChoice) -> Result<VerbsFabric> {
    let stops = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    let mut logged = String::new();
    loop {
        let reason = match VerbsFabric::open(choice) {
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
        Ok(match &config.backend {
            BackendConfig::Local => Self::Local(match config.peers.read_key()? {
                None => LocalFabric::default(),
                Some(key) => {
                    let settings = Settings {
                        key,
                        allows_plain_text: config.peers.allows_plain_text(),
                        linger: config.tuning.linger,
                    };
                    LocalFabric::with_peers(Hosts::new(Arc::default(), settings, config.workers))
                }
            }),
            BackendConfig::Verbs(choice) => Self::Verbs(open_when_ready(choice)?),
        })
    }

    /// The link to other hosts, if there are any. `broker` looks up those that have names.
    pub fn link(&self, config: &Config, broker: Option<&Arc<Broker>>) -> Result<Option<Link>> {
        let (directory, usual_ip) = match self {
            Self::Local(fabric) => (fabric.directory(), None),
            Self::Verbs(fabric) => (Some(fabric.directory()), Some(fabric.host_gid().ip())),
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
            Self::Verbs(_) => None,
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
                traffic_class: device.traffic_class.unwrap_or(0),
            })?;
        }
        Ok(())
    }

    /// Counts a socket and a thread's alarm, and on the verbs backend a context of the host's device.
    pub fn descriptors_per_device(&self) -> u64 {
        match self {
            Self::Local(_) => 2,
            Self::Verbs(_) => 6,
        }
    }

    pub fn fabric(&self) -> &dyn Fabric {
        match self {
            Self::Local(fabric) => fabric,
            Self::Verbs(fabric) => fabric,
        }
    }
}
