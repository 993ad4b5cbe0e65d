//! Transports: the socket protocols by which a VMM gives its guest a device.

mod arrival;
mod backlog;
mod lost_memory;
mod vfio_user;
mod vhost_user;

use std::sync::Arc;

use self::arrival::Arrival;
use self::lost_memory::Watch;
use crate::config::{DeviceConfig, Transport};
use crate::limits;
use crate::socket::{Endpoint, Stopper};
use crate::worker::Seat;

/// Serves one VMM after another until stopped, or until the only one has left.
pub fn serve(
    config: &DeviceConfig,
    endpoint: &Endpoint,
    seat: &Arc<Seat>,
    stopper: &Stopper,
) -> anyhow::Result<()> {
    let refuse = match config.transport {
        // It has no way to say no, but to hang up.
        Transport::VhostUser => |_: &_| {},
        Transport::VfioUser => vfio_user::refuse,
    };
    let serve_one = || {
        let (mut arrival, watch) = (Arrival::new(endpoint, seat, refuse), Watch::new(stopper));
        let result = limits::claim_for_vmm().and_then(|_claim| match config.transport {
            Transport::VhostUser => vhost_user::serve(config, &mut arrival, seat, stopper, &watch),
            Transport::VfioUser => vfio_user::serve(&mut arrival, seat, stopper, &watch),
        });
        seat.device.disconnect();
        match watch.check().and(result).map_err(limits::explain) {
            Ok(()) => log::info!(target: &config.name, "the VMM has left"),
            Err(error) if arrival.is_accepted() => {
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
