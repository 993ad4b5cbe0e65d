//! Whether a device fits the daemon and the other devices.

use pvrdma_device::Limits;

use super::{BackendConfig, Config, DeviceConfig, Mistake};

/// Less holds few rings and no MR, and most likely lacks its unit.
const LEAST_REGISTERED_BYTES: u64 = 1_000_000;

impl DeviceConfig {
    /// Whether a daemon with `config` can serve it beside `others`.
    pub fn check<'a>(
        &self,
        config: &Config,
        others: impl IntoIterator<Item = &'a Self>,
    ) -> Result<(), Mistake> {
        if self.host_gid.is_some() && !matches!(config.backend, BackendConfig::Verbs(_)) {
            return Err(Mistake::new("host-gid", "host-gid= needs --backend verbs"));
        } else if !self.host_ports.is_empty() && self.host_gid.is_none() {
            return Err(Mistake::new("host-ports", "host-ports= needs host-gid="));
        } else if self.traffic_class.is_some() && config.backend == BackendConfig::Local {
            let message = "traffic-class= needs --backend verbs, or auto with peers";
            return Err(Mistake::new("traffic-class", message));
        } else if let Some(worker) = self.worker.filter(|&it| it >= config.workers.get()) {
            let workers = config.workers;
            let message = format!(
                "there is no worker {worker}: workers count from 0, and the daemon has {workers}"
            );
            return Err(Mistake::new("worker", message));
        }
        others
            .into_iter()
            .try_for_each(|other| self.check_beside(other))
    }

    pub fn check_beside(&self, other: &Self) -> Result<(), Mistake> {
        let name = &other.name;
        let wrong = |key, message: String| Err(Mistake::new(key, message));
        if self.name == *name {
            let fix = format!("a device is named {name} already; give each its own name=");
            wrong("name", fix)
        } else if self.socket == other.socket {
            let fix = format!("{name} has that socket already; give each device its own");
            wrong("socket", fix)
        } else if self.host_gid.is_some() && self.host_gid == other.host_gid {
            let fix = format!("that host-gid is in use already, by {name}; grant another");
            wrong("host-gid", fix)
        } else {
            Ok(())
        }
    }

    pub fn shares_mac_with(&self, other: &Self) -> bool {
        self.mac.is_some() && (self.mac, &self.network) == (other.mac, &other.network)
    }

    /// Finds settings with which a daemon can run, but which cannot be what was meant.
    pub fn check_sense<'a>(
        &self,
        others: impl IntoIterator<Item = &'a Self>,
    ) -> Result<(), Mistake> {
        let (quotas, most) = (&self.policy.quotas, Limits::DEVICE);
        for (key, quota, most) in [
            // The guest's kernel has one.
            ("max-contexts", quotas.contexts, most.contexts - 1),
            ("max-pds", quotas.pds, most.pds),
            ("max-mrs", quotas.mrs, most.mrs),
            ("max-cqs", quotas.cqs, most.cqs),
            ("max-srqs", quotas.srqs, most.srqs),
            ("max-qps", quotas.qps, most.qps),
        ] {
            if let Some(quota) = quota.filter(|&quota| quota > most as usize) {
                let message =
                    format!("{key}={quota} is more than a device can have; use at most {most}");
                return Err(Mistake::new(key, message));
            }
        }
        if let Some(bytes) = quotas
            .registered_bytes
            .filter(|&it| it < LEAST_REGISTERED_BYTES)
        {
            let message = format!(
                "max-registered is {bytes} bytes, too few for a guest's rings; give 1MiB or more, \
                 with a unit, like 16GiB"
            );
            return Err(Mistake::new("max-registered", message));
        }
        self.check_mac(others)
    }

    pub fn check_mac<'a>(&self, others: impl IntoIterator<Item = &'a Self>) -> Result<(), Mistake> {
        match others.into_iter().find(|other| self.shares_mac_with(other)) {
            Some(Self { name, network, .. }) => Err(Mistake::new(
                "mac",
                format!(
                    "{name} has that mac already, in the network {network}; give each device that of its own guest's NIC"
                ),
            )),
            None => Ok(()),
        }
    }
}
