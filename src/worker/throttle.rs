//! Makes other threads take turns with a worker whose core they are on.
//!
//! The scheduler would let a flood of commands keep that core for milliseconds, and every guest of
//! the worker would wait. A thread on another core, or beside a sleeping worker, is never held up.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use pvrdma_backend::LastCpu;

/// The longest wait for the worker's round, since the worker may itself be kept from running.
const ROUND_TIMEOUT: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct CommandThrottle {
    worker_core: LastCpu,
    /// A thread has done a step on the worker's core since the worker's last round.
    taken: AtomicBool,
    lock: Mutex<()>,
    round_ended: Condvar,
}

impl CommandThrottle {
    /// Other threads call this before each step of a few microseconds.
    pub fn wait_for_turn(&self) {
        if self.worker_core.is_current() {
            let mut guard = self.lock.lock();
            if self.taken.swap(true, SeqCst) {
                self.round_ended.wait_for(&mut guard, ROUND_TIMEOUT);
                self.taken.store(true, SeqCst);
            }
        }
    }

    /// The worker calls this after each round, to let one more step through.
    #[inline]
    pub fn end_round(&self) {
        if self.taken.load(Relaxed) {
            let _guard = self.lock.lock();
            self.taken.store(false, SeqCst);
            self.round_ended.notify_all();
        }
    }

    pub fn note_worker_awake(&self) {
        self.worker_core.note_current();
    }

    pub fn note_worker_asleep(&self) {
        self.worker_core.forget();
        self.end_round();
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
        let throttle = CommandThrottle::default();
        let is_closed = || throttle.taken.load(SeqCst);

        throttle.note_worker_awake();
        throttle.wait_for_turn();
        assert!(is_closed());
        let start = Instant::now();
        throttle.wait_for_turn();
        assert!(start.elapsed() >= ROUND_TIMEOUT && is_closed());
        throttle.end_round();
        assert!(!is_closed());

        throttle.wait_for_turn();
        throttle.note_worker_asleep();
        throttle.wait_for_turn();
        assert!(!is_closed());
    }
}
