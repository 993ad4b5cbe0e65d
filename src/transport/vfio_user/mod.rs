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
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rustix::io::Errno;

use self::channel::Channel;
use self::interrupts::Signals;
use self::session::Session;
use super::arrival::Arrival;
use super::lost_memory::Watch;
use crate::socket::Stopper;
use crate::worker::{Seat, time_slice};

/// How long a VMM that is refused has for its first request, and then for hanging up.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(1);

/// Fails the VMM's first request. If it were only hung up on, QEMU 11.1 would abort, and in a
/// hot-plug take its running guest along.
pub(super) fn refuse(socket: &UnixStream) {
    let mut channel = Channel::new(socket);
    let mut fail_next = || matches!(channel.answer_next(|_, _| Err(Errno::BUSY)), Ok(true));
    if socket.set_read_timeout(Some(REFUSAL_TIMEOUT)).is_ok() && fail_next() {
        fail_next();
    }
}

/// Serves the VMM that has arrived, until it leaves.
pub(super) fn serve(
    arrival: &mut Arrival<'_>,
    seat: &Seat,
    stopper: &Stopper,
    watch: &Arc<Watch>,
) -> anyhow::Result<()> {
    let socket = Arc::new(arrival.accept()?);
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
        // Its end also ends the backlog's thread.
        let mut session = Session::new(device, &signals, watch);
        let thread = |name: &str| thread::Builder::new().name(name.into());
        let started = thread("backlog")
            .spawn_scoped(scope, || signals.retry_until_closed(device))
            .and_then(|_| {
                thread("listener").spawn_scoped(scope, || arrival.refuse_others(&socket))
            });
        started.inspect_err(|_| refuse(&socket))?;
        let result = stopper.interruptible(hang_up, || session.serve(&mut Channel::new(&socket)));
        let _ = socket.shutdown(Shutdown::Both);
        result
    })
}
