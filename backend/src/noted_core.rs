//! Lets a thread find out whether it shares its core with another.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nix::sched::sched_getcpu;

const NO_CORE: usize = usize::MAX;

/// The core that a thread last said it was on. Only a hint, since threads move.
pub struct NotedCore(AtomicUsize);

impl Default for NotedCore {
    fn default() -> Self {
        Self(AtomicUsize::new(NO_CORE))
    }
}

impl NotedCore {
    #[inline]
    pub fn note_this(&self) {
        self.note(sched_getcpu().unwrap_or(NO_CORE));
    }

    #[inline]
    pub fn forget(&self) {
        self.note(NO_CORE);
    }

    #[inline]
    pub fn is_this(&self) -> bool {
        sched_getcpu().is_ok_and(|core| self.get() == Some(core))
    }

    #[inline]
    pub(crate) fn note(&self, core: usize) {
        self.0.store(core, Relaxed);
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<usize> {
        Some(self.0.load(Relaxed)).filter(|&core| core != NO_CORE)
    }
}
