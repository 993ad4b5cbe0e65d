//! Makes other threads take turns with a worker whose core they are on.
//!
//! The scheduler would let a flood of commands keep that core for milliseconds, and every guest of
//! the worker would wait. A thread on another core, or beside a sleeping worker, is never held up.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use pvrdma_backend::NotedCore;

/// A worker that is itself kept from running is not awaited for longer.
const PATIENCE: Duration = Duration::from_millis(1);

pub(super) struct CommandThrottle {
    worker_core: NotedCore,
    /// A thread has done a step on the worker's core since the worker's last round.
    taken: AtomicBool,
    lock: Mutex<()>,
    opened: Condvar,
}

impl CommandThrottle {
    pub fn new() -> Self {
        Self {
            worker_core: NotedCore::default(),
            taken: AtomicBool::new(false),
            lock: Mutex::new(()),
            opened: Condvar::new(),
        }
    }

    /// For other threads, before each step of a few microseconds.
    pub fn pass(&self) {
        if self.worker_core.is_this() {
            let mut guard = self.lock.lock();
            if self.taken.swap(true, SeqCst) {
                self.opened.wait_for(&mut guard, PATIENCE);
                self.taken.store(true, SeqCst);
            }
        }
    }

    /// For the worker, after each round.
    #[inline]
    pub fn open(&self) {
        if self.taken.load(Relaxed) {
            let _guard = self.lock.lock();
            self.taken.store(false, SeqCst);
            self.opened.notify_all();
        }
    }

    pub fn note_worker_awake(&self) {
        self.worker_core.note_this();
    }

    pub fn note_worker_asleep(&self) {
        self.worker_core.forget();
        self.open();
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
    use nix::unistd::Pid;

    use super::*;

    #[test]
    fn a_thread_on_the_core_of_a_busy_worker_gets_one_step_a_round() {
        let mut core = CpuSet::new();
        core.set(sched_getcpu().unwrap()).unwrap();
        sched_setaffinity(Pid::from_raw(0), &core).unwrap();
        let throttle = CommandThrottle::new();
        let is_closed = || throttle.taken.load(SeqCst);

        throttle.note_worker_awake();
        throttle.pass();
        assert!(is_closed());
        let start = Instant::now();
        throttle.pass();
        assert!(start.elapsed() >= PATIENCE && is_closed());
        throttle.open();
        assert!(!is_closed());

        throttle.pass();
        throttle.note_worker_asleep();
        throttle.pass();
        assert!(!is_closed());
    }
}
