//! How other threads ask for one of a device's QPs to be looked at, without taking its lock.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

pub struct Mailbox {
    qps: Mutex<Vec<u32>>,
    has_mail: AtomicBool,
    wake_worker: Box<dyn Fn() + Send + Sync>,
}

impl Mailbox {
    pub fn new(wake_worker: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            qps: Mutex::default(),
            has_mail: AtomicBool::new(false),
            wake_worker: Box::new(wake_worker),
        }
    }

    /// Has the device's worker give this QP a turn.
    pub fn post(&self, qp: u32) {
        self.qps.lock().push(qp);
        self.has_mail.store(true, Ordering::Release);
        self.wake_worker();
    }

    /// Has the device's worker give the device a turn.
    pub fn wake_worker(&self) {
        (self.wake_worker)();
    }

    #[inline]
    pub fn has_mail(&self) -> bool {
        self.has_mail.load(Ordering::Acquire)
    }

    pub fn drain(&self, visit: impl FnMut(u32)) {
        let mut qps = self.qps.lock();
        self.has_mail.store(false, Ordering::Relaxed);
        qps.drain(..).for_each(visit);
    }
}
