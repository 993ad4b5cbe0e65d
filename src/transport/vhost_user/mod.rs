//! vhost-user: the device as a virtio device with three virtqueues. See `docs/guest-abi.md`.

mod anchor;
mod blame;
mod block;
mod command_watch;
mod dirty_log;
mod link;
mod memory;
mod relay;
mod session;
mod views;
mod virtqueue;
mod vring;

use std::sync::Arc;

use anyhow::anyhow;
use vhost::vhost_user::{Error as VhostError, Listener};
use vhost_user_backend::{Error as DaemonError, VhostUserDaemon};
use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};
use vmm_sys_util::event::{EventFlag, new_event_consumer_and_notifier};

pub use self::blame::blame_served_guest;
use self::session::Session;
use super::incoming::IncomingVmm;
use super::lost_memory::LossGuard;
use crate::config::DeviceConfig;
use crate::socket::{Endpoint, Stopper};
use crate::worker::DeviceSlot;

/// Serves the VMM that has arrived, until it leaves.
pub(super) fn serve(
    config: &DeviceConfig,
    incoming: &mut IncomingVmm<'_>,
    slot: &Arc<DeviceSlot>,
    stopper: &Stopper,
    loss_guard: &Arc<LossGuard>,
) -> anyhow::Result<()> {
    let describe = |error: DaemonError| anyhow!("{error}");
    // Made here, where it can fail: without an exit event the crate would still start its thread,
    // and later wait for that thread for ever.
    let exit_event = new_event_consumer_and_notifier(EventFlag::NONBLOCK)?;
    let session = Session::new(config, slot.clone(), loss_guard.clone(), exit_event);
    let memory = GuestMemoryAtomic::new(GuestMemoryMmap::new());
    // The crate's daemon cannot take a second connection, so each gets its own.
    let mut daemon =
        VhostUserDaemon::new(config.name.to_string(), session.clone(), memory).map_err(describe)?;
    session.set_event_loop(&daemon.get_epoll_handlers()[0]);
    let (listener, _relay) = match incoming.endpoint {
        Endpoint::Listening(listener) => (listener, None),
        Endpoint::Connected(vmm, loopback) => (
            &loopback.listener,
            Some(relay::start(vmm, &loopback.client)?),
        ),
    };
    let vmm = incoming.accept_through(listener, |listener, is_accepted| {
        let started = daemon.start(&mut Listener::from(listener));
        *is_accepted = !matches!(started, Err(DaemonError::CreateBackendListener(_)));
        started.map_err(describe)
    });
    let vmm = vmm.inspect_err(|_| {
        daemon.request_shutdown();
        let _ = daemon.wait();
        session.stop();
    })?;
    let connection = daemon.shutdown_handle();
    let hang_up = move || {
        connection
            .iter()
            .for_each(|connection| connection.shutdown())
    };
    let result = stopper.interruptible(hang_up, || {
        // The crate is serving already, and memory that was lost until now ended no connection.
        if loss_guard.check().is_err() {
            stopper.hang_up();
        }
        incoming.refuse_others(&vmm);
        daemon.wait()
    });
    session.stop();
    match result {
        Ok(()) | Err(DaemonError::HandleRequest(VhostError::Disconnected)) => Ok(()),
        Err(error) => Err(describe(error)),
    }
}
