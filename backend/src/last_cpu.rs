//! Lets a thread find out whether it shares its CPU with another.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nix::sched::sched_getcpu;

const NO_CPU: usize = usize::MAX;

/// The CPU that a thread last said it was on. Only a hint, since threads move.
pub struct LastCpu(AtomicUsize);

impl Default for LastCpu {
    fn default() -> Self {
        Self(AtomicUsize::new(NO_CPU))
    }
}

impl LastCpu {
    #[inline]
    pub fn note_current(&self) {
        self.note(sched_getcpu().unwrap_or(NO_CPU));
    }

    #[inline]
    pub fn forget(&self) {
        self.note(NO_CPU);
    }

    #[inline]
    pub fn is_current(&self) -> bool {
        sched_getcpu().is_ok_and(|core| self.get() == Some(core))
    }

    #[inline]
    pub(crate) fn note(&self, core: usize) {
        self.0.store(core, Relaxed);
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<usize> {
        Some(self.0.load(Relaxed)).filter(|&core| core != NO_CPU)
    }
}
