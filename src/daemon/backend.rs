//! The backend that a configuration chooses.

use anyhow::Result;
use pvrdma_backend::Fabric;
use pvrdma_backend::link::Link;
use pvrdma_backend::local::LocalFabric;
use pvrdma_backend::verbs::{Tenant, VerbsFabric};

use crate::config::{BackendConfig, Config, DeviceConfig};

pub enum Backend {
    Local(LocalFabric),
    Verbs(VerbsFabric),
}

impl Backend {
    /// Also gives the link to other hosts, if there are any.
    pub fn open(config: &Config) -> Result<(Self, Option<Link>)> {
        Ok(match &config.backend {
            BackendConfig::Local => (Self::Local(LocalFabric::default()), None),
            BackendConfig::Verbs(choice) => {
                let fabric = VerbsFabric::open(choice)?;
                let link = config.peers.open(&fabric)?;
                (Self::Verbs(fabric), link)
            }
        })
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

    /// Its socket and its thread's alarm, and on the verbs backend its context of the host's device.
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
