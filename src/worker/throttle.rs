//! Makes other threads take turns with a worker whose core they are on.
//!
//! The scheduler would let a flood of commands keep that core for milliseconds, and every guest of
//! the worker would wait. A thread on another core, or beside a sleeping worker, is never held up.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use pvrdma_backend::LastCpu;

/// The longest wait for the worker's turn, since the worker may itself be kept from running. One
/// that ended before the scheduler's next tick would set the core's timer, and double a step's cost.
const TURN_TIMEOUT: Duration = Duration::from_millis(11);
/// What others may have of the core for each turn of a worker whose devices all only stream.
const SHARE_BESIDE_STREAMS: Duration = Duration::from_micros(100);

#[derive(Default)]
pub(super) struct CommandThrottle {
    worker_core: LastCpu,
    /// A thread has done a step on the worker's core since the worker's last turn.
    taken: AtomicBool,
    share: Mutex<Share>,
    turn_ended: Condvar,
}

#[derive(Default)]
struct Share {
    is_beside_streams: bool,
    /// Of the steps that may follow the first.
    ends: Option<Instant>,
}

impl CommandThrottle {
    pub fn is_beside_worker(&self) -> bool {
        self.worker_core.is_current()
    }

    /// Other threads call this before each step of a few microseconds.
    pub fn wait_for_turn(&self) {
        if self.is_beside_worker() {
            let mut share = self.share.lock();
            if share.ends.is_some_and(|end| Instant::now() < end) {
                return;
            }
            if self.taken.swap(true, SeqCst) {
                self.turn_ended.wait_for(&mut share, TURN_TIMEOUT);
                self.taken.store(true, SeqCst);
            }
            share.ends = (share.is_beside_streams).then(|| Instant::now() + SHARE_BESIDE_STREAMS);
        }
    }

    /// The worker calls this after each turn, to let more steps through.
    #[inline]
    pub fn end_turn(&self, only_streams: bool) {
        if self.taken.load(Relaxed) {
            let mut share = self.share.lock();
            share.is_beside_streams = only_streams;
            self.taken.store(false, SeqCst);
            self.turn_ended.notify_all();
        }
    }

    pub fn note_worker_awake(&self) {
        self.worker_core.note_current();
    }

    pub fn note_worker_asleep(&self) {
        self.worker_core.forget();
        self.end_turn(false);
    }
}

#[cfg(test)]
mod tests {
    use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
    use nix::unistd::Pid;

    use super::*;

    fn stay_on_this_core() {
        let mut core = CpuSet::new();
        core.set(sched_getcpu().unwrap()).unwrap();
        sched_setaffinity(Pid::from_raw(0), &core).unwrap();
    }

    #[test]
    fn a_thread_on_the_core_of_a_busy_worker_gets_one_step_a_turn() {
        stay_on_this_core();
        let throttle = CommandThrottle::default();
        let is_closed = || throttle.taken.load(SeqCst);

        throttle.note_worker_awake();
        throttle.wait_for_turn();
        assert!(is_closed());
        let start = Instant::now();
        throttle.wait_for_turn();
        assert!(start.elapsed() >= TURN_TIMEOUT && is_closed());
        throttle.end_turn(false);
        assert!(!is_closed());

        throttle.wait_for_turn();
        throttle.note_worker_asleep();
        throttle.wait_for_turn();
        assert!(!is_closed());
    }

    #[test]
    fn beside_streams_it_gets_a_share_of_time_instead() {
        stay_on_this_core();
        let throttle = CommandThrottle::default();
        throttle.note_worker_awake();
        throttle.wait_for_turn();
        for only_streams in [true, false] {
            throttle.share.lock().ends = None;
            throttle.end_turn(only_streams);
            throttle.wait_for_turn();
            assert_eq!(throttle.share.lock().ends.is_some(), only_streams);
        }
    }
}
