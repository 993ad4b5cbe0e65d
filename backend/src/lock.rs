//! The lock around one device.
//!
//! # Lock order
//!
//! 1. A transport's own lock, held through a whole command.
//! 2. A device's lock. A second one is taken only by [`DeviceLock::try_lock_peer`], which gives up.
//! 3. Leaves, none of which is held while a device's lock is taken: a TCP stream's frames; the
//!    directory, then a QP1 backlog or a peer's outbox, then a wake list; a transport's event queue;
//!    the log's queue.
//!
//! # Fairness
//!
//! A spinning worker would win a plain mutex every time, so it stands back while anyone waits. If
//! that thread shares the worker's CPU, spinning would only keep it from finishing until the
//! scheduler's next tick, so the worker then sleeps for it, briefly and once. In turn, peers stand
//! back for a device's own worker once that has been kept out for a while.
//!
//! # Copies with no lock
//!
//! [`DeviceLock::lock`] also waits for those. So a command, a pause or a new memory map finds the
//! device as still as if they had held it.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use pvrdma_device::{Device, Objects, Turn};

use crate::last_cpu::LastCpu;

/// About as long as one turn can take.
const PEER_SPINS: u32 = 1000;
/// About how many bytes could have been copied during one spin.
const SPIN_COST: u64 = 512;
/// How long a device's own worker waits for a peer, which is enough unless that one streams.
const WORKER_SPINS: u32 = 48;
/// After so many tries in a row, the device's own worker goes first.
const WORKER_MISSES: u32 = 4;
/// Enough for a command or a slice of an inspection. A longer hold must not delay other devices.
const SAME_CPU_TIMEOUT: Duration = Duration::from_micros(100);

pub struct DeviceLock {
    waiters: AtomicU32,
    worker_misses: AtomicU32,
    /// Held by a caller of [`Self::lock`], from before it waits until it unlocks.
    blocking: Mutex<()>,
    /// Where the last such caller ran, until a worker has slept for it.
    blocking_cpu: LastCpu,
    device: Mutex<Apart>,
}

/// Keeps the device out of the cache lines that waiters spin on.
#[repr(align(128))]
struct Apart(Device);

/// Notifies the guest of new completions as it is dropped.
pub struct DeviceGuard<'a> {
    // Dropped first, so that whoever awaits the other finds this one free.
    device: MutexGuard<'a, Apart>,
    _blocking: Option<MutexGuard<'a, ()>>,
}

impl Deref for DeviceGuard<'_> {
    type Target = Device;

    #[inline]
    fn deref(&self) -> &Device {
        &self.device.0
    }
}

impl DerefMut for DeviceGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Device {
        &mut self.device.0
    }
}

impl Drop for DeviceGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.notify();
    }
}

impl DeviceLock {
    pub fn new(device: Device) -> Self {
        Self {
            waiters: AtomicU32::new(0),
            worker_misses: AtomicU32::new(0),
            blocking: Mutex::new(()),
            blocking_cpu: LastCpu::default(),
            device: Mutex::new(Apart(device)),
        }
    }

    /// Waits for the lock. The caller must hold no other device's.
    pub fn lock(&self) -> DeviceGuard<'_> {
        let _blocking = Some(self.blocking.lock());
        self.blocking_cpu.note_current();
        self.waiters.fetch_add(1, Relaxed);
        let device = self.device.lock();
        self.waiters.fetch_sub(1, Relaxed);
        device.0.await_copies();
        DeviceGuard { device, _blocking }
    }

    /// For the device's own worker, which must keep trying after a failure.
    #[inline]
    pub fn try_lock_as_worker(&self) -> Option<DeviceGuard<'_>> {
        let misses = self.worker_misses.load(Relaxed);
        let guard = match misses < WORKER_MISSES {
            true => self.try_lock().or_else(|| self.spin_as_worker()),
            false => (self.lock_if_free()).or_else(|| self.lock_after_blocking_thread()),
        };
        let misses_now = guard.as_ref().map_or(WORKER_MISSES.min(misses + 1), |_| 0);
        if misses_now != misses {
            self.worker_misses.store(misses_now, Relaxed);
        }
        guard
    }

    /// Takes the lock only if nobody has it or wants it, or will soon be done once given this CPU.
    #[inline]
    pub fn try_lock(&self) -> Option<DeviceGuard<'_>> {
        self.try_lock_unless_wanted()
            .or_else(|| self.lock_after_blocking_thread())
    }

    #[inline]
    fn try_lock_unless_wanted(&self) -> Option<DeviceGuard<'_>> {
        if self.is_wanted() {
            return None;
        }
        self.lock_if_free()
    }

    #[inline]
    fn lock_if_free(&self) -> Option<DeviceGuard<'_>> {
        Some(DeviceGuard {
            device: self.device.try_lock()?,
            _blocking: None,
        })
    }

    /// Queues with the peers, ahead of them, and never for a thread that blocks.
    #[cold]
    fn spin_as_worker(&self) -> Option<DeviceGuard<'_>> {
        let misses = self.worker_misses.swap(WORKER_MISSES, Relaxed);
        let spins = (0..WORKER_SPINS).take_while(|_| !self.blocking.is_locked());
        let guard = (spins.inspect(|_| std::hint::spin_loop())).find_map(|_| self.lock_if_free());
        self.worker_misses.store(misses, Relaxed);
        guard
    }

    #[cold]
    fn lock_after_blocking_thread(&self) -> Option<DeviceGuard<'_>> {
        if !self.blocking_cpu.is_current() {
            return None;
        }
        self.blocking_cpu.forget();
        let _blocking = self.blocking.try_lock_for(SAME_CPU_TIMEOUT)?;
        self.try_lock_unless_wanted()
    }

    /// Runs `transfer` on this device while `own` is locked, or gives up soon, so it cannot deadlock.
    /// The wait is charged to the turn, but only afterwards, so that it was not in vain.
    #[inline]
    pub fn try_lock_peer<T>(
        &self,
        own: &Self,
        turn: &mut Turn,
        transfer: impl FnOnce(&mut Device, &mut Turn) -> T,
    ) -> Option<T> {
        let (guard, spins) = match self.try_lock() {
            None => self.spin_beside(own),
            guard => (guard, 0),
        };
        let result = guard.map(|mut device| transfer(&mut device, turn));
        turn.spend(u64::from(spins) * SPIN_COST);
        result
    }

    /// The same, for a worker that brings a request from another host, and holds no device's lock.
    #[inline]
    pub fn try_lock_for_host<T>(
        &self,
        turn: &mut Turn,
        transfer: impl FnOnce(&mut Objects, &mut Turn) -> T,
    ) -> Option<T> {
        self.try_lock_peer(self, turn, |device, turn| {
            transfer(device.objects_mut(), turn)
        })
    }

    #[cold]
    fn spin_beside(&self, own: &Self) -> (Option<DeviceGuard<'_>>, u32) {
        // Of two devices that want each other, always the same one gives way.
        let gives_way = std::ptr::from_ref(own).addr() > std::ptr::from_ref(self).addr();
        let (mut guard, mut spins) = (None, 0);
        self.waiters.fetch_add(1, Relaxed);
        while guard.is_none() && !(spins > 0 && gives_way && own.is_wanted()) {
            // The worker that it is kept for may be this one, or busy with other devices.
            let is_kept = self.is_kept_for_worker();
            if spins >= if is_kept { WORKER_SPINS } else { PEER_SPINS } {
                break;
            }
            std::hint::spin_loop();
            spins += 1;
            if !is_kept {
                guard = self.lock_if_free();
            }
        }
        self.waiters.fetch_sub(1, Relaxed);
        (guard, spins)
    }

    #[inline]
    fn is_kept_for_worker(&self) -> bool {
        self.worker_misses.load(Relaxed) == WORKER_MISSES
    }

    #[inline]
    fn is_wanted(&self) -> bool {
        self.waiters.load(Relaxed) != 0 || self.is_kept_for_worker()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Weak};
    use std::time::Instant;

    use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
    use nix::unistd::Pid;
    use pvrdma_device::{Identity, Tuning, WakeList};

    use super::*;
    use crate::local::LocalFabric;
    use crate::{Attachment, Fabric};

    fn new_lock() -> DeviceLock {
        let (name, wake_list) = (Arc::<str>::from("a"), Arc::new(WakeList::new(|| {})));
        let identity = Identity {
            name: name.clone(),
            network: name,
            guid: [1; 8],
        };
        let backend = LocalFabric::default().attach(Attachment {
            identity: identity.clone(),
            device: Weak::new(),
            wake_list: wake_list.clone(),
        });
        DeviceLock::new(Device::new(identity, Tuning::default(), backend, wake_list))
    }

    fn turn() -> Turn {
        Turn {
            now: Instant::now(),
            budget: 1 << 20,
            before_sleep: false,
        }
    }

    #[test]
    fn a_thread_that_blocks_on_this_cpu_is_awaited_once_and_others_never() {
        let (cpu, mut cpus) = (sched_getcpu().unwrap(), CpuSet::new());
        cpus.set(cpu).unwrap();
        sched_setaffinity(Pid::from_raw(0), &cpus).unwrap();
        let lock = new_lock();

        let (guard, start) = (lock.lock(), Instant::now());
        assert_eq!(lock.blocking_cpu.get(), Some(cpu));
        assert!(lock.try_lock().is_none());
        assert!(start.elapsed() >= SAME_CPU_TIMEOUT);
        assert_eq!(lock.blocking_cpu.get(), None);

        lock.blocking_cpu.note(cpu + 1);
        assert!(lock.try_lock().is_none());
        assert_eq!(lock.blocking_cpu.get(), Some(cpu + 1));
        drop(guard);
        assert!(lock.try_lock().is_some());
    }

    #[test]
    fn peers_that_always_wait_do_not_keep_the_worker_out() {
        let (lock, own) = (new_lock(), new_lock());
        // With two busy senders, one of them is waiting whenever the other lets go.
        lock.waiters.fetch_add(1, Relaxed);
        assert!(lock.try_lock_as_worker().is_some());
        for _ in 0..2 {
            for _ in 0..WORKER_MISSES {
                let miss = |_: &mut Device, _: &mut Turn| lock.try_lock_as_worker().is_none();
                assert_eq!(lock.try_lock_peer(&own, &mut turn(), miss), Some(true));
            }
            assert!(lock.try_lock_peer(&own, &mut turn(), |_, _| ()).is_none());
            assert!(lock.try_lock_as_worker().is_some());
        }
    }

    #[test]
    fn waiting_for_a_peer_spends_the_budget() {
        let (lock, own, mut turn) = (new_lock(), new_lock(), turn());
        assert!(lock.try_lock_peer(&own, &mut turn, |_, _| ()).is_some());
        assert_eq!(turn.budget, 1 << 20);
        let _held = lock.try_lock();
        assert!(lock.try_lock_peer(&own, &mut turn, |_, _| ()).is_none());
        assert_eq!(turn.budget, (1 << 20) - u64::from(PEER_SPINS) * SPIN_COST);
    }
}
