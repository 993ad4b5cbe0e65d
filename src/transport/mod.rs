//! Transports: the socket protocols by which a VMM gives its guest a device.

mod backlog;
mod incoming;
mod lost_memory;
mod vfio_user;
mod vhost_user;

use std::sync::Arc;

use self::incoming::IncomingVmm;
use self::lost_memory::LossGuard;
pub use self::vhost_user::blame_served_guest;
use crate::config::{DeviceConfig, Transport};
use crate::limits;
use crate::socket::{Endpoint, Stopper};
use crate::worker::DeviceSlot;

/// Serves one VMM after another until stopped, or until the only one has left.
pub fn serve(
    config: &DeviceConfig,
    endpoint: &Endpoint,
    slot: &Arc<DeviceSlot>,
    stopper: &Stopper,
) -> anyhow::Result<()> {
    let refuse = match config.transport {
        // vhost-user has no message for a refusal, so the VMM is only hung up on.
        Transport::VhostUser => |_: &_| {},
        Transport::VfioUser => vfio_user::refuse,
    };
    let serve_one = || {
        let (mut incoming, loss_guard) = (
            IncomingVmm::new(endpoint, slot, refuse),
            LossGuard::new(stopper),
        );
        let result = limits::claim_for_vmm().and_then(|_claim| match config.transport {
            Transport::VhostUser => {
                vhost_user::serve(config, &mut incoming, slot, stopper, &loss_guard)
            }
            Transport::VfioUser => vfio_user::serve(&mut incoming, slot, stopper, &loss_guard),
        });
        match stopper.is_stopped() {
            // Its objects go with the device.
            true => slot.device.freeze(),
            false => slot.device.disconnect(),
        }
        match loss_guard.check().and(result).map_err(limits::explain) {
            Ok(()) => log::info!(target: &config.name, "the VMM has left"),
            Err(error) if incoming.is_accepted => {
                log::warn!(target: &config.name, "dropped the VMM: {error:#}");
            }
            Err(error) => log::warn!(target: &config.name, "refused a VMM: {error:#}"),
        }
    };
    match endpoint {
        Endpoint::Connected(..) => stopper.unless_stopped(serve_one),
        Endpoint::Listening(listener) => {
            while stopper.await_connection(listener)? {
                stopper.unless_stopped(serve_one);
            }
        }
    }
    Ok(())
}
