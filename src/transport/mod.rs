//! Transports: the socket protocols by which a VMM gives its guest a device.

mod backlog;
mod incoming;
mod lost_memory;
mod vfio_user;
mod vhost_user;

use std::sync::Arc;
use std::time::Instant;

use pvrdma_backend::SharedDevice;

use self::incoming::IncomingVmm;
use self::lost_memory::LossGuard;
pub use self::vfio_user::Handover;
pub use self::vhost_user::blame_served_guest;
use crate::config::{DeviceConfig, Transport};
use crate::limits;
use crate::socket::{Endpoint, HandoverQueue, Stopper};
use crate::worker::DeviceSlot;

/// What joins a device to that of the last daemon, and to that of the next.
#[derive(Default)]
pub struct Succession {
    pub inherited: Option<Handover>,
    pub queue: Option<Arc<HandoverQueue>>,
}

/// How a connection has ended for this daemon.
enum Parting {
    Left,
    HandedOver,
}

/// Serves one VMM after another until stopped, or until the only one has left.
pub fn serve(
    config: &DeviceConfig,
    endpoint: &Endpoint,
    slot: &Arc<DeviceSlot>,
    stopper: &Stopper,
    mut succession: Succession,
) -> anyhow::Result<()> {
    let refuse = match config.transport {
        // vhost-user has no message for a refusal, so the VMM is only hung up on.
        Transport::VhostUser => |_: &_| {},
        Transport::VfioUser => vfio_user::refuse,
    };
    let serve_one = |succession: &mut Succession| {
        let (mut incoming, loss_guard) = (
            IncomingVmm::new(endpoint, slot, stopper, refuse),
            LossGuard::new(stopper),
        );
        let succession = Succession {
            inherited: succession.inherited.take(),
            queue: succession.queue.clone(),
        };
        incoming.is_accepted = succession.inherited.is_some();
        let result = limits::claim_for_vmm().and_then(|_claim| match config.transport {
            Transport::VhostUser => {
                vhost_user::serve(config, &mut incoming, slot, stopper, &loss_guard)
                    .map(|()| Parting::Left)
            }
            Transport::VfioUser => vfio_user::serve(
                config,
                &mut incoming,
                slot,
                stopper,
                &loss_guard,
                succession,
            ),
        });
        match stopper.is_stopped() {
            // Its objects go with the device.
            true => slot.device.freeze(),
            false => slot.device.disconnect(),
        }
        match loss_guard.check().and(result).map_err(limits::explain) {
            Ok(Parting::Left) => log::info!(target: &config.name, "the VMM has left"),
            Ok(Parting::HandedOver) => {
                log::info!(target: &config.name, "left the VMM's connection to the next daemon");
            }
            Err(error) if incoming.is_accepted => {
                log::warn!(target: &config.name, "dropped the VMM: {error:#}");
            }
            Err(error) => log::warn!(target: &config.name, "refused a VMM: {error:#}"),
        }
    };
    match endpoint {
        Endpoint::Connected(..) => stopper.unless_stopped(|| serve_one(&mut succession)),
        Endpoint::Listening(listener) => {
            while (succession.inherited.is_some() && !stopper.is_stopped())
                || stopper.await_connection(listener)?
            {
                stopper.unless_stopped(|| serve_one(&mut succession));
            }
        }
    }
    // The stop has come before the device could take it.
    if let Some((handover, queue)) = succession.inherited.zip(succession.queue)
        && queue.is_accepting()
    {
        handover.put_back(&queue);
    }
    Ok(())
}

fn log_restored(device: &SharedDevice, start: Instant) {
    let (qps, took) = (device.status().objects.qps, start.elapsed());
    log::info!(target: device.name(), "restored the guest's objects, with {qps} QPs, in {took:.1?}");
}
