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
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;

use nix::poll::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use self::channel::Channel;
use self::interrupts::MsixInterrupts;
use self::session::Session;
use super::incoming::IncomingVmm;
use super::lost_memory::LossGuard;
use crate::socket::Stopper;
use crate::worker::{DeviceSlot, time_slice};

/// How long a VMM that is refused has for its first request, and then for hanging up.
const REFUSAL_TIMEOUT_MS: u16 = 1000;

/// Fails the VMM's first request. If it were only hung up on, QEMU 11.1 would abort, and in a
/// hot-plug take its running guest along.
pub(super) fn refuse(socket: &UnixStream) {
    let mut channel = Channel::new(socket);
    // One wait for each request, so that a VMM cannot keep this thread by sending byte by byte.
    let mut fail_next = || {
        let request = PollFd::new(socket.as_fd(), PollFlags::POLLIN);
        let _ = poll(&mut [request], REFUSAL_TIMEOUT_MS);
        matches!(channel.answer_next(|_, _| Err(Errno::BUSY)), Ok(true))
    };
    if socket.set_nonblocking(true).is_ok() && fail_next() {
        fail_next();
    }
}

/// Serves the VMM that has arrived, until it leaves.
pub(super) fn serve(
    incoming: &mut IncomingVmm<'_>,
    slot: &DeviceSlot,
    stopper: &Stopper,
    loss_guard: &Arc<LossGuard>,
) -> anyhow::Result<()> {
    let socket = Arc::new(incoming.accept()?);
    socket.set_nonblocking(false)?;
    let hang_up = {
        let socket = socket.clone();
        move || drop(socket.shutdown(Shutdown::Both))
    };
    let device = &slot.device;
    let interrupts = Arc::new(MsixInterrupts::default());
    device.connect(interrupts.clone());
    time_slice::shorten();
    thread::scope(|scope| {
        // Dropping the session also ends the backlog's thread.
        let mut session = Session::new(device, &interrupts, loss_guard);
        let thread = |name: &str| thread::Builder::new().name(name.into());
        let started = thread("backlog")
            .spawn_scoped(scope, || interrupts.retry_until_closed(device))
            .and_then(|_| {
                thread("listener").spawn_scoped(scope, || incoming.refuse_others(&socket))
            });
        started.inspect_err(|_| refuse(&socket))?;
        let result = stopper.interruptible(hang_up, || session.serve(&mut Channel::new(&socket)));
        let _ = socket.shutdown(Shutdown::Both);
        result
    })
}
