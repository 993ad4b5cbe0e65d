//! Accepting a VMM's connection, and refusing others for as long as it lasts.

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};

use anyhow::Result;
use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::socket::{UnixAddr, getsockname, getsockopt, sockopt};

use crate::limits::refuse_next;
use crate::socket::{Endpoint, Stopper};
use crate::worker::DeviceSlot;

/// A VMM that was killed, or that forks, can hold its connection a moment longer than it meant to.
const HANG_UP_GRACE_MS: u16 = 200;
/// More descriptors than the library and other threads make while a VMM is accepted.
const NUMBERS_MEANWHILE: RawFd = 64;
/// The other side writes no more. An end of both directions is always reported.
pub(super) const HUNG_UP: PollFlags = PollFlags::from_bits_retain(libc::POLLRDHUP);

/// A VMM that waits at an endpoint. If this is dropped before the VMM is accepted, it is refused.
pub(super) struct IncomingVmm<'a> {
    pub endpoint: &'a Endpoint,
    slot: &'a DeviceSlot,
    stopper: &'a Stopper,
    /// Tells a VMM that it is refused, as its protocol has it.
    refuse: fn(&UnixStream),
    pub is_accepted: bool,
    /// See [`listener_above`].
    high_listener: Option<OwnedFd>,
}

impl<'a> IncomingVmm<'a> {
    pub fn new(
        endpoint: &'a Endpoint,
        slot: &'a DeviceSlot,
        stopper: &'a Stopper,
        refuse: fn(&UnixStream),
    ) -> Self {
        Self {
            endpoint,
            slot,
            stopper,
            refuse,
            is_accepted: false,
            high_listener: None,
        }
    }

    pub fn accept(&mut self) -> io::Result<UnixStream> {
        let connection = match self.endpoint {
            Endpoint::Listening(listener) => listener.accept()?.0,
            Endpoint::Connected(vmm, _) => vmm.try_clone()?,
        };
        Ok(self.note_accepted(connection))
    }

    /// Like [`Self::accept`], for a library that insists on accepting from `listener` by itself and
    /// does not show the connection. `accept` must keep that open. If it fails, its second argument
    /// must say whether it had taken the connection.
    pub fn accept_through(
        &mut self,
        listener: &UnixListener,
        accept: impl FnOnce(UnixListener, &mut bool) -> Result<()>,
    ) -> Result<UnixStream> {
        let lent = listener.try_clone()?;
        // Unless another thread is quicker, the connection gets the lowest free number.
        let likely = listener.try_clone()?.as_raw_fd();
        accept(lent, &mut self.is_accepted)?;
        let connection = match self.endpoint {
            Endpoint::Listening(_) => {
                let connection = find_connection(listener, likely)?;
                self.high_listener = listener_above(listener, likely.max(connection.as_raw_fd()));
                connection
            }
            Endpoint::Connected(vmm, _) => vmm.try_clone()?,
        };
        Ok(self.note_accepted(connection))
    }

    pub fn note_accepted(&mut self, connection: UnixStream) -> UnixStream {
        self.is_accepted = true;
        let process = process_of(&connection);
        *self.slot.vmm_process.lock() = process;
        log::info!(target: self.slot.device.name(), "a VMM has connected{}", mention(process));
        connection
    }

    /// Returns at the stop, or once either side has ended `connection`. Whoever connects later is
    /// the next VMM.
    pub fn refuse_others(&self, connection: &UnixStream) {
        let (Endpoint::Listening(listener), Some(alarm)) = (self.endpoint, self.stopper.alarm())
        else {
            return;
        };
        let stop = || PollFd::new(alarm.as_fd(), PollFlags::POLLIN);
        let hang_up = || PollFd::new(connection.as_fd(), HUNG_UP);
        loop {
            let caller = PollFd::new(listener.as_fd(), PollFlags::POLLIN);
            // Looking at the connection afresh tells a VMM that reconnects from a second one.
            let is_over = poll(&mut [caller, hang_up(), stop()], PollTimeout::NONE)
                .and_then(|_| poll(&mut [hang_up(), stop()], HANG_UP_GRACE_MS));
            match is_over {
                Ok(0) => refuse_next(listener, |second| {
                    let first = *self.slot.vmm_process.lock();
                    log::warn!(
                        target: self.slot.device.name(),
                        "refused a second VMM{}: the socket is in use by another{}; give each VM \
                         its own device",
                        mention(process_of(second)),
                        mention(first),
                    );
                    (self.refuse)(second);
                }),
                Err(nix::Error::EINTR) => {}
                _ => return,
            }
        }
    }
}

impl Drop for IncomingVmm<'_> {
    fn drop(&mut self) {
        *self.slot.vmm_process.lock() = None;
        if let (Endpoint::Listening(listener), false) = (self.endpoint, self.is_accepted) {
            refuse_next(listener, self.refuse);
        }
    }
}

/// A process outside the daemon's PID namespace has no number.
fn process_of(connection: &UnixStream) -> Option<u32> {
    let credentials = getsockopt(connection, sockopt::PeerCredentials).ok()?;
    credentials.pid().try_into().ok().filter(|&pid| pid != 0)
}

fn mention(process: Option<u32>) -> String {
    process.map_or(String::new(), |pid| format!(" (process {pid})"))
}

/// A copy of `listener` with a higher number than those of the connection near `number`, if there
/// is room for one. Linux ends a dead process's files from the highest down, so after a crash the
/// listener is gone before the VMM hears of it. cloud-hypervisor would else call that again at
/// once, and give up for good when the handshake fails.
#[allow(unsafe_code)]
fn listener_above(listener: &UnixListener, number: RawFd) -> Option<OwnedFd> {
    let copy = fcntl(
        listener,
        FcntlArg::F_DUPFD_CLOEXEC(number + NUMBERS_MEANWHILE),
    )
    .ok()?;
    // SAFETY: the copy was just made, and has no other owner.
    Some(unsafe { OwnedFd::from_raw_fd(copy) })
}

/// Duplicates the one open connection that was accepted from `listener`, whose address it shares.
#[allow(unsafe_code)]
fn find_connection(listener: &UnixListener, likely: RawFd) -> Result<UnixStream> {
    let address: UnixAddr = getsockname(listener.as_raw_fd())?;
    let has_address = |number: &RawFd| getsockname(*number) == Ok(address);
    let (most, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let numbers = std::iter::once(likely).chain(0..most.try_into().unwrap_or(RawFd::MAX));
    for number in numbers.filter(has_address) {
        // SAFETY: duplicating a descriptor is harmless, whatever the number.
        let copy =
            match nix::Error::result(unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 0) }) {
                Err(nix::Error::EBADF) => continue,
                // SAFETY: the copy was just made, and has no other owner.
                copy => unsafe { UnixStream::from_raw_fd(copy.map_err(io::Error::from)?) },
            };
        // The number may have passed to another file meanwhile.
        if has_address(&copy.as_raw_fd()) && getsockopt(&copy, sockopt::AcceptConn) == Ok(false) {
            return Ok(copy);
        }
    }
    anyhow::bail!("its connection is gone")
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    #[test]
    fn a_connection_is_found_among_others_even_after_a_wrong_guess() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let mut ends = Vec::new();
        for name in ["a", "b", "c"] {
            let listener = UnixListener::bind(folder.path().join(name))?;
            let mut client = UnixStream::connect(folder.path().join(name))?;
            client.write_all(name.as_bytes())?;
            ends.push((listener.accept()?.0, listener, name));
        }
        for (_, listener, name) in &ends {
            let mut text = String::new();
            find_connection(listener, ends[0].0.as_raw_fd())?.read_to_string(&mut text)?;
            assert_eq!(text, *name);
        }
        Ok(())
    }
}
