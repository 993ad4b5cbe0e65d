//! The backend that a configuration chooses.

use std::sync::Arc;

use anyhow::{Context, Result};
use pvrdma_backend::Fabric;
use pvrdma_backend::link::Link;
use pvrdma_backend::local::LocalFabric;
use pvrdma_backend::verbs::{Tenant, VerbsFabric};

use crate::broker::Broker;
use crate::config::{BackendConfig, Config, DeviceConfig};

pub enum Backend {
    Local(LocalFabric),
    Verbs(VerbsFabric),
}

impl Backend {
    pub fn open(config: &Config) -> Result<Self> {
        Ok(match &config.backend {
            BackendConfig::Local => Self::Local(LocalFabric::default()),
            BackendConfig::Verbs(choice) => Self::Verbs(VerbsFabric::open(choice)?),
        })
    }

    /// The link to other hosts, if there are any. `broker` looks up those that have names.
    pub fn link(&self, config: &Config, broker: Option<&Arc<Broker>>) -> Result<Option<Link>> {
        let Self::Verbs(fabric) = self else {
            return Ok(None);
        };
        let broker = broker.cloned();
        let look_up = move |name: &str| broker.as_ref().context("no broker")?.look_up(name);
        config.peers.open(fabric, look_up)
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
