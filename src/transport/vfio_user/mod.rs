//! vfio-user: the device as the PCI function that Linux's own driver expects. See
//! `docs/vfio-user.md`.

mod channel;
mod config_space;
mod dma;
mod function;
mod hints;
mod interrupts;
mod session;

use std::net::Shutdown;
use std::sync::Arc;
use std::thread;

use self::channel::Channel;
use self::interrupts::Signals;
use self::session::Session;
use super::lost_memory::Watch;
use crate::socket::{Endpoint, Stopper};
use crate::worker::{Seat, time_slice};

/// Serves the VMM that is at `endpoint`, until it leaves.
pub(super) fn serve(
    endpoint: &Endpoint,
    seat: &Seat,
    stopper: &Stopper,
    watch: &Arc<Watch>,
) -> anyhow::Result<()> {
    let socket = Arc::new(match endpoint {
        Endpoint::Listening(listener) => listener.accept()?.0,
        Endpoint::Connected(vmm, _) => vmm.try_clone()?,
    });
    socket.set_nonblocking(false)?;
    let hang_up = {
        let socket = socket.clone();
        move || drop(socket.shutdown(Shutdown::Both))
    };
    let device = &seat.device;
    let signals = Arc::new(Signals::default());
    device.connect(signals.clone());
    time_slice::shorten();
    thread::scope(|scope| {
        thread::Builder::new()
            .name("backlog".into())
            .spawn_scoped(scope, || signals.retry_until_closed(device))?;
        let mut session = Session::new(device, &signals, watch);
        stopper.interruptible(hang_up, || session.serve(&mut Channel::new(&socket)))
    })
}
