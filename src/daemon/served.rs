//! One device that is being served: its socket, its place at a worker and its thread.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::job::Job;
use crate::config::{DeviceConfig, SocketSource};
use crate::control::Origin;
use crate::inspection::Ages;
use crate::limits::Claim;
use crate::socket::{Endpoint, SocketFile};
use crate::transport;
use crate::worker::DeviceSlot;

/// It outlasts its device if that is made anew, so that a VMM always finds it.
pub struct DeviceSocket {
    /// First, so that the file goes before the listener does.
    pub file: Option<SocketFile>,
    pub source: SocketSource,
    pub endpoint: Arc<Endpoint>,
    pub group: Option<String>,
    /// For all of the device's descriptors.
    pub _claim: Claim,
}

pub struct Served {
    /// As it is in force.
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
    ) -> Result<Self> {
        slot.device.set_policy(config.policy());
        let job = slot.listen_to_backend().map_err(Into::into).and_then(|()| {
            let (device, slot, endpoint) = (config.clone(), slot.clone(), socket.endpoint.clone());
            Job::start(&config.name, move |stopper| {
                log::info!(target: &device.name, "ready for a {} VMM", device.transport);
                transport::serve(&device, &endpoint, &slot, stopper)
            })
        });
        Ok(Self {
            job: job.inspect_err(|_| stop_listening_to_backend(&slot))?,
            config,
            origin,
            socket,
            slot,
            worker,
            ages: Ages::default(),
        })
    }

    /// Takes over all of `wanted` that can change under a VMM.
    pub fn update(&mut self, wanted: &DeviceConfig) {
        let is_new = self.config.policy != wanted.policy;
        self.config.take_live_settings(wanted);
        if is_new {
            self.slot.device.set_policy(self.config.policy());
        }
    }

    /// Drops the VMM if there is one, and frees all but the socket.
    pub fn stop(self) -> DeviceSocket {
        let Self {
            config,
            socket,
            mut job,
            mut slot,
            ..
        } = self;
        if let Err(error) = job.finish() {
            log::warn!(target: &config.name, "had failed: {error:#}");
        }
        stop_listening_to_backend(&slot);
        // The worker lets go after one more turn. Closing the host's device here spares it the wait.
        while let Err(shared) = Arc::try_unwrap(slot) {
            slot = shared;
            std::thread::sleep(Duration::from_millis(1));
        }
        socket
    }
}

/// Closing is not enough: devices share a file, which stays in a worker's set while one has it.
fn stop_listening_to_backend(slot: &DeviceSlot) {
    let _ = (slot.device).for_each_descriptor(|_, descriptor| slot.stop_listening(descriptor));
}
