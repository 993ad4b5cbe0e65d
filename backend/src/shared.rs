//! The lock around one device.
//!
//! A spinning worker would win a plain mutex every time, so it stands back while anyone waits.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};

/// About as long as one turn can take.
const PEER_SPINS: u32 = 1000;

pub struct Shared<T: ?Sized> {
    waiters: AtomicU32,
    state: Mutex<T>,
}

impl<T> Shared<T> {
    pub fn new(state: T) -> Self {
        Self {
            waiters: AtomicU32::new(0),
            state: Mutex::new(state),
        }
    }
}

impl<T: ?Sized> Shared<T> {
    /// Waits for the lock. The caller must hold no other device's.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.waiters.fetch_add(1, Relaxed);
        let guard = self.state.lock();
        self.waiters.fetch_sub(1, Relaxed);
        guard
    }

    /// Takes the lock only if nobody has it or wants it.
    #[inline]
    pub fn lock_if_free(&self) -> Option<MutexGuard<'_, T>> {
        if self.is_wanted() {
            return None;
        }
        self.state.try_lock()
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
