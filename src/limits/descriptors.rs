//! Keeping within the limit on open files.

use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::resource::{Resource, getrlimit};
use parking_lot::Mutex;

/// So many descriptors stay free, for control clients and for a VMM's new memory table beside its old one.
const SPARE: u64 = 16;
/// What the daemon has open with no device and no worker, at most.
const AT_REST: u64 = 18;
/// The pause of a thread that cannot even accept a connection in order to close it.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

static CLAIMED: AtomicU64 = AtomicU64::new(AT_REST);
/// A descriptor that is closed to make room for a connection that is to be refused.
static KEPT_BACK: Mutex<Option<EventFd>> = Mutex::new(None);

/// Descriptors that are set aside until this is dropped. Counting the open ones would not do: many
/// VMMs can arrive at once, and each sends most of its descriptors only when its guest has booted.
pub struct Claim(u64);

impl Claim {
    pub fn new(count: u64) -> Result<Self> {
        let claimed = CLAIMED.fetch_add(count, Relaxed) + count;
        let claim = Self(count);
        ensure!(claimed + SPARE <= limit(), limit_reached());
        check_spare(count).map(|()| claim)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        CLAIMED.fetch_sub(self.0, Relaxed);
    }
}

/// Reads the limit afresh, since `prlimit` can change it.
fn limit() -> u64 {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft)
}

pub(super) fn limit_reached() -> String {
    format!(
        "the limit of {} open files leaves no room; raise LimitNOFILE= or `ulimit -Hn`",
        limit()
    )
}

/// Whether `wanted` more could be opened, with the usual number to spare.
pub fn has_spare_descriptors(wanted: u64) -> bool {
    #[allow(unsafe_code)]
    // SAFETY: asking for a descriptor's flags is harmless, whatever the number.
    let is_free = |&number: &i32| unsafe { libc::fcntl(number, libc::F_GETFD) } < 0;
    // The lowest numbers are used first, so the search is short from above.
    let numbers = (0..limit().try_into().unwrap_or(i32::MAX)).rev();
    let needed = (wanted + SPARE) as usize;
    numbers.filter(is_free).nth(needed - 1).is_some()
}

pub(super) fn check_spare(wanted: u64) -> Result<()> {
    ensure!(has_spare_descriptors(wanted), limit_reached());
    Ok(())
}

pub(super) fn keep_one_back() -> io::Result<()> {
    *KEPT_BACK.lock() = Some(EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?);
    Ok(())
}

/// Shows the connection that waits at `listener` to `refuse` and closes it, even if no descriptor is
/// free. Left in the queue, it would hang its client and keep waking the caller.
pub fn refuse_next(listener: &UnixListener, refuse: impl FnOnce(&UnixStream)) {
    if let Ok((connection, _)) = listener.accept() {
        return refuse(&connection);
    }
    let accepted = {
        let mut kept_back = KEPT_BACK.lock();
        *kept_back = None;
        let accepted = listener.accept().map(|(connection, _)| refuse(&connection));
        *kept_back = EventFd::from_flags(EfdFlags::EFD_CLOEXEC).ok();
        accepted
    };
    if accepted.is_err() {
        std::thread::sleep(RETRY_INTERVAL);
    }
}
