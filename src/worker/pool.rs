//! What the workers of a daemon do together: an idle one takes shares of another's long copy.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use pvrdma_ring::CopyPlan;

use super::slot::WorkerShared;

/// From this length, the locks' time that a copy saves other workers is worth its planning.
const UNLOCKED_BYTES: u32 = 32 << 10;
/// From this length, a copy lasts long enough for a helper to wake.
const SHARED_BYTES: u32 = 512 << 10;
const SHARES: usize = 16;
/// A few cores are enough to use all the bandwidth of memory.
const MAX_HELPERS: usize = 3;
/// A helper that keeps a copy waiting this long has lost its core, as it may again.
const SLOW_HELP: Duration = Duration::from_micros(500);
/// Copies then go unshared for so many times as long.
const PAUSE_FACTOR: u32 = 16;

#[derive(Default)]
pub struct WorkerPool {
    workers: RwLock<Vec<Weak<WorkerShared>>>,
    count: AtomicUsize,
    /// Those with an active device.
    busy: AtomicUsize,
    /// Held by the worker whose copy is on offer. It has the time before which none is to be.
    offering: Mutex<Option<Instant>>,
    is_offered: AtomicBool,
    offer: RwLock<Offer>,
}

/// Its owner takes shares from the front and helpers from the back, so that the bytes of a buffer
/// that is used again tend to be in the cache of the core that copies them.
#[derive(Default)]
struct Offer {
    plan: CopyPlan,
    taken: AtomicUsize,
    taken_by_helpers: AtomicUsize,
}

impl Offer {
    fn take_share(&self) -> bool {
        self.taken.fetch_add(1, Relaxed) < SHARES
    }
}

impl WorkerPool {
    pub(super) fn add(&self, worker: &Arc<WorkerShared>) {
        self.workers.write().push(Arc::downgrade(worker));
        self.count.fetch_add(1, Relaxed);
    }

    pub(super) fn note_busy(&self, is_busy: bool) {
        match is_busy {
            true => self.busy.fetch_add(1, Relaxed),
            false => self.busy.fetch_sub(1, Relaxed),
        };
    }

    /// Whether a worker besides `own` is awake, and was last seen on the calling thread's core.
    pub(super) fn has_other_on_this_core(&self, own: &Arc<WorkerShared>) -> bool {
        self.count.load(Relaxed) > 1
            && (self.workers.read().iter())
                .filter(|worker| worker.as_ptr() != Arc::as_ptr(own))
                .filter_map(Weak::upgrade)
                .any(|worker| worker.throttle.is_beside_worker())
    }

    /// The length from which a busy worker is to copy with no lock held.
    #[inline]
    pub(super) fn unlocked_from(&self) -> Option<u32> {
        match (self.count.load(Relaxed), self.busy.load(Relaxed)) {
            (1, _) => None,
            (_, 1) => Some(SHARED_BYTES),
            _ => Some(UNLOCKED_BYTES),
        }
    }

    /// Carries out `plan` and clears it.
    #[inline]
    pub(super) fn copy(&self, plan: &mut CopyPlan) {
        if plan.bytes() >= u64::from(SHARED_BYTES / 2)
            && self.busy.load(Relaxed) < self.count.load(Relaxed)
            && plan.is_divisible()
            && let Some(mut paused_until) = self.offering.try_lock()
            && paused_until.is_none_or(|until| until <= Instant::now())
        {
            let waited = self.share(plan);
            *paused_until = (waited > SLOW_HELP).then(|| Instant::now() + PAUSE_FACTOR * waited);
        } else {
            plan.run();
        }
    }

    /// Returns how long the helpers took after this worker was done.
    fn share(&self, plan: &mut CopyPlan) -> Duration {
        self.exchange_offer(plan);
        self.is_offered.store(true, Relaxed);
        let workers = self.workers.read();
        let idle =
            (workers.iter().filter_map(Weak::upgrade)).filter(|it| !it.is_busy.load(Relaxed));
        idle.take(MAX_HELPERS).for_each(|worker| worker.wake());

        let offer = self.offer.read();
        for index in (0..).take_while(|_| offer.take_share()) {
            offer.plan.run_share(index, SHARES);
        }
        drop(offer);
        self.is_offered.store(false, Relaxed);
        let done = Instant::now();
        self.exchange_offer(plan);
        plan.clear();
        done.elapsed()
    }

    /// Waits until no helper has a share. That is mostly too short a time to sleep for.
    fn exchange_offer(&self, plan: &mut CopyPlan) {
        let mut offer = loop {
            match self.offer.try_write() {
                Some(offer) => break offer,
                None => std::thread::yield_now(),
            }
        };
        std::mem::swap(&mut offer.plan, plan);
        (offer.taken, offer.taken_by_helpers) = Default::default();
    }

    /// Copies one share of what is on offer. False if nothing is.
    pub(super) fn help(&self) -> bool {
        if !self.is_offered.load(Relaxed) {
            return false;
        }
        if let Some(offer) = self.offer.try_read()
            && offer.take_share()
        {
            let from_the_back = offer.taken_by_helpers.fetch_add(1, Relaxed);
            offer.plan.run_share(SHARES - 1 - from_the_back, SHARES);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use pvrdma_ring::{GuestRam, PinnableRam, Stores};
    use vm_memory::{GuestAddress, GuestMemoryMmap};

    use super::*;

    #[test]
    fn helpers_copy_from_the_back_and_no_share_twice() -> anyhow::Result<()> {
        const SHARE: u64 = 64 << 10;
        const SIZE: u64 = SHARES as u64 * SHARE;
        let ranges = [(GuestAddress(0), 2 * SIZE as usize)];
        let ram = GuestRam::new(GuestMemoryMmap::from_ranges(&ranges)?);
        ram.write(0, &vec![1u8; SIZE as usize][..])?;
        let (pins, mut plan) = (PinnableRam::new(ram.clone()), CopyPlan::default());
        plan.begin(&pins, &pins);
        plan.push(
            ram.span(0, SIZE)?,
            &ram.span_mut(SIZE, SIZE)?,
            Stores::Cached,
        );

        let pool = WorkerPool::default();
        assert!(!pool.help());
        pool.exchange_offer(&mut plan);
        pool.is_offered.store(true, Relaxed);
        assert!((0..SHARES - 3).all(|_| pool.offer.read().take_share()));
        assert!((0..SHARES).all(|_| pool.help()));
        for share in 0..SHARES {
            let is_copied = ram.read::<u32>(SIZE + share as u64 * SHARE)? != 0;
            assert_eq!(is_copied, share >= SHARES - 3);
        }
        Ok(())
    }

    #[test]
    fn a_worker_notices_another_that_is_awake_on_its_core() -> anyhow::Result<()> {
        crate::worker::cpu::pin_this_thread(nix::sched::sched_getcpu()?)?;
        let (pool, mut events) = (WorkerPool::default(), event_manager::EventManager::new()?);
        let own = Arc::new(WorkerShared::new(&mut events)?);
        let other = Arc::new(WorkerShared::new(&mut events)?);
        [&own, &other].into_iter().for_each(|it| pool.add(it));
        own.throttle.note_worker_awake();
        assert!(!pool.has_other_on_this_core(&own));
        other.throttle.note_worker_awake();
        assert!(pool.has_other_on_this_core(&own));
        Ok(())
    }

    #[test]
    fn copies_leave_the_locks_only_where_another_worker_gains() {
        let pool = WorkerPool::default();
        pool.note_busy(true);
        pool.count.store(1, Relaxed);
        assert_eq!(pool.unlocked_from(), None);
        pool.count.store(2, Relaxed);
        assert_eq!(pool.unlocked_from(), Some(SHARED_BYTES));
        pool.note_busy(true);
        assert_eq!(pool.unlocked_from(), Some(UNLOCKED_BYTES));
    }
}
