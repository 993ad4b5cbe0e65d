//! One device that is being served: its socket, its place at a worker and its thread.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use pvrdma_device::Ages;

use super::job::Job;
use crate::config::{DeviceConfig, SocketSource};
use crate::control::Origin;
use crate::limits::Claim;
use crate::socket::{Endpoint, SocketFile};
use crate::transport::{self, Succession};
use crate::worker::DeviceSlot;

/// A device's socket, which stays while the device is made anew, so that a VMM always finds it.
pub struct DeviceSocket {
    /// Declared first, so that the file goes before the listener does.
    pub file: Option<SocketFile>,
    pub source: SocketSource,
    pub endpoint: Arc<Endpoint>,
    pub group: Option<String>,
    /// Sets aside all the descriptors that the device needs.
    pub _claim: Claim,
}

pub struct Served {
    /// The settings in force, which lag behind the wanted ones while a VMM is in the way.
    pub config: DeviceConfig,
    pub origin: Origin,
    pub socket: DeviceSocket,
    pub job: Job,
    pub slot: Arc<DeviceSlot>,
    pub worker: usize,
    pub ages: Ages,
}

impl Served {
    pub fn start(
        config: DeviceConfig,
        origin: Origin,
        socket: DeviceSocket,
        slot: Arc<DeviceSlot>,
        worker: usize,
        succession: Succession,
    ) -> Result<Self> {
        slot.device.set_policy(config.policy());
        let job = slot.listen_to_backend().map_err(Into::into).and_then(|()| {
            let (device, slot, endpoint) = (config.clone(), slot.clone(), socket.endpoint.clone());
            Job::start(&config.name, move |stopper| {
                log::info!(target: &device.name, "ready for a {} VMM", device.transport);
                transport::serve(&device, &endpoint, &slot, stopper, succession)
            })
        });
        Ok(Self {
            job: job.inspect_err(|_| slot.stop_listening_to_backend())?,
            config,
            origin,
            socket,
            slot,
            worker,
            ages: Ages::default(),
        })
    }

    /// Takes over the settings of `wanted` that can change while a VMM is attached.
    pub fn update(&mut self, wanted: &DeviceConfig) {
        let is_new = self.config.policy != wanted.policy;
        self.config.take_live_settings(wanted);
        if is_new {
            self.slot.device.set_policy(self.config.policy());
        }
    }

    /// Drops the VMM if there is one, and frees all but the socket.
    pub fn stop(mut self) -> DeviceSocket {
        if let Err(error) = self.job.finish() {
            log::warn!(target: &self.config.name, "had failed: {error:#}");
        }
        let mut slot = self.slot;
        slot.stop_listening_to_backend();
        // The worker drops its reference after one more turn. The last one must be dropped here,
        // because closing the host's device is slow.
        while let Err(shared) = Arc::try_unwrap(slot) {
            slot = shared;
            std::thread::sleep(Duration::from_millis(1));
        }
        self.socket
    }
}
