//! vhost-user: the device as a virtio device with three virtqueues. See `docs/guest-abi.md`.

mod link;
mod relay;
mod session;
mod virtqueue;
mod vring;

use std::sync::Arc;

use anyhow::anyhow;
use vhost::vhost_user::{Error as VhostError, Listener};
use vhost_user_backend::{Error as DaemonError, VhostUserDaemon};
use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};

use self::session::Session;
use super::lost_memory::Watch;
use crate::config::DeviceConfig;
use crate::socket::{Endpoint, Stopper};
use crate::worker::Seat;

/// Serves the VMM that is at `endpoint`, until it leaves.
pub(super) fn serve(
    config: &DeviceConfig,
    endpoint: &Endpoint,
    seat: &Arc<Seat>,
    stopper: &Stopper,
    watch: &Arc<Watch>,
) -> anyhow::Result<()> {
    let describe = |error: DaemonError| anyhow!("{error}");
    let session = Session::new(config, seat.clone(), watch.clone());
    let memory = GuestMemoryAtomic::new(GuestMemoryMmap::new());
    // The crate's daemon cannot take a second connection, so each gets its own.
    let mut daemon =
        VhostUserDaemon::new(config.name.to_string(), session.clone(), memory).map_err(describe)?;
    session.set_event_loop(&daemon.get_epoll_handlers()[0]);
    let (listener, _relay) = match endpoint {
        Endpoint::Listening(listener) => (listener, None),
        Endpoint::Connected(vmm, loopback) => (
            &loopback.listener,
            Some(relay::start(vmm, &loopback.client)?),
        ),
    };
    daemon
        .start(&mut Listener::from(listener.try_clone()?))
        .map_err(describe)?;
    let connection = daemon.shutdown_handle();
    let hang_up = move || {
        connection
            .iter()
            .for_each(|connection| connection.shutdown())
    };
    let result = stopper.interruptible(hang_up, || {
        // The crate serves already, and a loss until now had nothing to hang up.
        if watch.check().is_err() {
            stopper.hang_up();
        }
        daemon.wait()
    });
    session.stop();
    match result {
        Ok(()) | Err(DaemonError::HandleRequest(VhostError::Disconnected)) => Ok(()),
        Err(error) => Err(describe(error)),
    }
}
