//! The lock around one device.
//!
//! A spinning worker would win a plain mutex every time, so it stands back while anyone waits.
//! If that thread shares the worker's core, spinning would only keep it from finishing until the
//! scheduler's next tick. The worker then sleeps, briefly and once for each claim.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use crate::NotedCore;

/// About as long as one turn can take.
const PEER_SPINS: u32 = 1000;
/// Enough for a command or a slice of an inspection. A longer claim must not hold up other devices.
const PATIENCE: Duration = Duration::from_micros(100);

pub struct Shared<T: ?Sized> {
    waiters: AtomicU32,
    /// Held by a caller of [`Self::lock`], from before it waits until it has let go.
    claim: Mutex<()>,
    /// Where the last claim was made, until a worker has slept for it.
    claimant_core: NotedCore,
    state: Mutex<T>,
}

pub struct Claimed<'a, T: ?Sized> {
    // Dropped first, so that whoever awaits the claim finds it free.
    state: MutexGuard<'a, T>,
    _claim: MutexGuard<'a, ()>,
}

impl<T: ?Sized> Deref for Claimed<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.state
    }
}

impl<T: ?Sized> DerefMut for Claimed<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.state
    }
}

impl<T> Shared<T> {
    pub fn new(state: T) -> Self {
        Self {
            waiters: AtomicU32::new(0),
            claim: Mutex::new(()),
            claimant_core: NotedCore::default(),
            state: Mutex::new(state),
        }
    }
}

impl<T: ?Sized> Shared<T> {
    /// Waits for the lock. The caller must hold no other device's.
    pub fn lock(&self) -> Claimed<'_, T> {
        let _claim = self.claim.lock();
        self.claimant_core.note_this();
        self.waiters.fetch_add(1, Relaxed);
        let state = self.state.lock();
        self.waiters.fetch_sub(1, Relaxed);
        Claimed { state, _claim }
    }

    /// Takes the lock only if nobody has it or wants it, or will soon be done once given this core.
    #[inline]
    pub fn lock_if_free(&self) -> Option<MutexGuard<'_, T>> {
        self.try_lock().or_else(|| self.lock_after_claimant())
    }

    #[inline]
    fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        if self.is_wanted() {
            return None;
        }
        self.state.try_lock()
    }

    #[cold]
    fn lock_after_claimant(&self) -> Option<MutexGuard<'_, T>> {
        if !self.claimant_core.is_this() {
            return None;
        }
        self.claimant_core.forget();
        let _claim = self.claim.try_lock_for(PATIENCE)?;
        self.try_lock()
    }

    /// Takes the lock while holding that of `own`, or gives up soon, so it cannot deadlock.
    #[inline]
    pub(crate) fn lock_beside(&self, own: &Self) -> Option<MutexGuard<'_, T>> {
        self.lock_if_free().or_else(|| self.spin_beside(own))
    }

    #[cold]
    fn spin_beside(&self, own: &Self) -> Option<MutexGuard<'_, T>> {
        // Of two devices that want each other, always the same one gives way.
        let gives_way = std::ptr::from_ref(own).addr() > std::ptr::from_ref(self).addr();
        self.waiters.fetch_add(1, Relaxed);
        let mut guard = None;
        for _ in 0..PEER_SPINS {
            std::hint::spin_loop();
            guard = self.state.try_lock();
            if guard.is_some() || (gives_way && own.is_wanted()) {
                break;
            }
        }
        self.waiters.fetch_sub(1, Relaxed);
        guard
    }

    #[inline]
    fn is_wanted(&self) -> bool {
        self.waiters.load(Relaxed) != 0
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
    use nix::unistd::Pid;

    use super::*;

    #[test]
    fn a_claim_made_on_this_core_is_awaited_once_and_others_never() {
        let (core, mut cores) = (sched_getcpu().unwrap(), CpuSet::new());
        cores.set(core).unwrap();
        sched_setaffinity(Pid::from_raw(0), &cores).unwrap();
        let shared = Shared::new(());
        let claimant_core = || shared.claimant_core.get();

        let (claimed, start) = (shared.lock(), Instant::now());
        assert_eq!(claimant_core(), Some(core));
        assert!(shared.lock_if_free().is_none());
        assert!(start.elapsed() >= PATIENCE);
        assert_eq!(claimant_core(), None);

        shared.claimant_core.note(core + 1);
        assert!(shared.lock_if_free().is_none());
        assert_eq!(claimant_core(), Some(core + 1));
        drop(claimed);
        assert!(shared.lock_if_free().is_some());
    }
}
