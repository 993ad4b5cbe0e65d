//! How other threads ask for one of a device's QPs to get a turn, without taking the device's lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

/// Something that knows QPs by a number. It is called with a device locked.
pub trait Wake: Send + Sync {
    fn wake(&self, qp: u64);
}

/// Gives a turn to a QP, which may be another device's, or another host's.
pub struct Waker(Arc<dyn Wake>, u64);

impl Waker {
    pub fn new(owner: Arc<dyn Wake>, qp: u64) -> Self {
        Self(owner, qp)
    }

    pub fn wake(&self) {
        self.0.wake(self.1);
    }
}

pub struct WakeList {
    /// QP handles, which may be stale by the time that they are read. `None` stands for QP1.
    qps: Mutex<Vec<Option<u32>>>,
    has_entries: AtomicBool,
    wake_worker: Box<dyn Fn() + Send + Sync>,
}

impl Wake for WakeList {
    fn wake(&self, handle: u64) {
        self.wake_qp(handle as u32);
    }
}

impl WakeList {
    pub fn new(wake_worker: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            qps: Mutex::default(),
            has_entries: AtomicBool::new(false),
            wake_worker: Box::new(wake_worker),
        }
    }

    pub(crate) fn wake_qp(&self, handle: u32) {
        self.push(Some(handle));
    }

    pub fn wake_gsi(&self) {
        self.push(None);
    }

    fn push(&self, entry: Option<u32>) {
        self.qps.lock().push(entry);
        self.has_entries.store(true, Ordering::Release);
        self.wake_worker();
    }

    /// Has the device's worker give the device a turn.
    pub fn wake_worker(&self) {
        (self.wake_worker)();
    }

    #[inline]
    pub(crate) fn drain(&self, visit: impl FnMut(Option<u32>)) {
        if self.has_entries.load(Ordering::Acquire) {
            let mut qps = self.qps.lock();
            self.has_entries.store(false, Ordering::Relaxed);
            qps.drain(..).for_each(visit);
        }
    }
}
