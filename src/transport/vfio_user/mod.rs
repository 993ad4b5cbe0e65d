//! vfio-user: the device as the PCI function that Linux's own driver expects. See
//! `docs/vfio-user.md`.

mod channel;
mod config_space;
mod dma;
mod function;
mod handover;
mod hints;
mod interrupts;
mod session;

use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;

use anyhow::Context;
use nix::poll::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use self::channel::Channel;
pub use self::handover::Handover;
use self::interrupts::MsixInterrupts;
use self::session::Session;
use super::incoming::IncomingVmm;
use super::lost_memory::LossGuard;
use super::{Parting, Succession};
use crate::config::DeviceConfig;
use crate::socket::{Interrupter, Stopper};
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

/// Serves the VMM that has arrived or was inherited, until it leaves or is handed over.
pub(super) fn serve(
    config: &DeviceConfig,
    incoming: &mut IncomingVmm<'_>,
    slot: &DeviceSlot,
    stopper: &Stopper,
    loss_guard: &Arc<LossGuard>,
    Succession { inherited, queue }: Succession,
) -> anyhow::Result<Parting> {
    let socket = Arc::new(match &inherited {
        Some(handover) => incoming.note_accepted(handover.connection()?),
        None => incoming.accept()?,
    });
    socket.set_nonblocking(false)?;
    let device = &slot.device;
    let interrupter = Arc::new(Interrupter::for_this_thread());
    let end_serving = {
        let (socket, queue, interrupter) = (socket.clone(), queue.clone(), interrupter.clone());
        move || {
            let is_wanted = queue.is_some_and(|queue| queue.is_accepting());
            if !is_wanted || interrupter.interrupt(&socket).is_err() {
                let _ = socket.shutdown(Shutdown::Both);
            }
        }
    };
    let interrupts = Arc::new(MsixInterrupts::default());
    device.connect(interrupts.clone());
    time_slice::shorten();
    thread::scope(|scope| {
        // Dropping the session also ends the backlog's thread.
        let mut session = Session::new(device, &interrupts, loss_guard, queue.is_some());
        let thread = |name: &str| thread::Builder::new().name(name.into());
        let started = thread("backlog")
            .spawn_scoped(scope, || interrupts.retry_until_closed(device))
            .and_then(|_| {
                thread("listener").spawn_scoped(scope, || incoming.refuse_others(&socket))
            });
        started.inspect_err(|_| refuse(&socket))?;
        let serve = || {
            let mut channel = Channel::new(&socket);
            if let Some(handover) = inherited {
                handover.resume(&mut channel, &mut session)?;
            }
            stopper.interruptible(end_serving, || {
                // Memory that was lost while it was restored has ended no connection.
                loss_guard.check()?;
                session.serve(&mut channel, &interrupter)
            })?;
            let Some(queue) = queue.filter(|_| interrupter.has_interrupted()) else {
                return Ok(Parting::Left);
            };
            device.freeze();
            loss_guard.check()?;
            handover::hand_over(&queue, config, &channel, &session)
                .context("cannot leave it to the next daemon")?;
            Ok(Parting::HandedOver)
        };
        let parting = serve();
        if !matches!(parting, Ok(Parting::HandedOver)) {
            let _ = socket.shutdown(Shutdown::Both);
        }
        parting
    })
}
