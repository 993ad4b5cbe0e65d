//! The device as a whole.

use std::collections::{HashMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pvrdma_ring::Layout;
use pvrdma_ring::abi::extension::PortCounters;

use crate::address::Address;
use crate::backend::Backend;
use crate::objects::{ContextId, Objects};
use crate::policy::Policy;
use crate::prefault::Prefaults;
use crate::schedule::Schedule;
use crate::wake_list::WakeList;
use crate::watchdog::Watchdog;

/// Who a device is.
#[derive(Clone, Debug)]
pub struct Identity {
    pub name: Arc<str>,
    pub network: Arc<str>,
    pub guid: [u8; 8],
}

#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// Consecutive empty polls that earn a warning, or 0 for none.
    pub empty_poll_warn: u32,
    /// How long an empty send queue stays watched.
    pub linger: Duration,
    /// How long a QP waits for a peer that is paused, beyond its own timeouts.
    pub pause_limit: Duration,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            empty_poll_warn: 2048,
            linger: Duration::from_micros(200),
            pause_limit: Duration::from_secs(20),
        }
    }
}

/// What the driver and the transport settled on.
#[derive(Clone, Copy, Debug)]
pub struct NegotiatedAbi {
    pub layout: Layout,
    pub version: u32,
    /// The page frame of doorbell page 0, on a transport that has such pages.
    pub doorbell_frame: Option<u64>,
}

pub struct Device {
    pub(crate) identity: Identity,
    pub(crate) objects: Objects,
    pub(crate) backend: Box<dyn Backend>,
    pub(crate) policy: Policy,
    /// The addresses that the backend has been told are in use, and whether each is granted.
    pub(crate) claims: HashMap<Address, bool>,
    /// Set from the driver's start to the next reset.
    pub(crate) abi: Option<NegotiatedAbi>,
    /// The daemon's totals when the driver started, from which the guest's own count.
    pub(crate) counters_at_start: PortCounters,
    /// What counts against `Limits::listed_pages`.
    pub(crate) listed_pages: u64,
    pub(crate) schedule: Schedule,
    /// The contexts whose send bitmaps are read in each turn.
    pub(crate) watched_bitmaps: VecDeque<ContextId>,
    pub(crate) prefaults: Prefaults,
    pub(crate) watchdog: Watchdog,
    /// When the worker will come back by itself.
    pub(crate) worker_due: Option<Instant>,
}

impl Device {
    pub fn new(
        identity: Identity,
        tuning: Tuning,
        backend: Box<dyn Backend>,
        wake_list: Arc<WakeList>,
    ) -> Self {
        let mut objects = Objects::new(identity.name.clone(), backend.limits(), wake_list);
        objects.pause_limit = tuning.pause_limit;
        Self {
            objects,
            identity,
            backend,
            policy: Policy::default(),
            claims: HashMap::new(),
            abi: None,
            counters_at_start: PortCounters::default(),
            listed_pages: 0,
            schedule: Schedule::new(tuning.linger),
            watched_bitmaps: VecDeque::new(),
            prefaults: Prefaults::default(),
            watchdog: Watchdog::new(tuning.empty_poll_warn),
            worker_due: None,
        }
    }

    /// For a backend that brings a request from another device.
    #[inline]
    pub fn objects_mut(&mut self) -> &mut Objects {
        &mut self.objects
    }

    /// Notifies the guest of new completions in armed CQs. Its lock does this as it is released.
    #[inline]
    pub fn notify(&mut self) {
        self.objects.notify();
        if let Some(log) = self.objects.ram.store_log() {
            log.stores_have_ended();
        }
    }

    /// Follows every call in which the backend can learn that the host's device is gone.
    pub(crate) fn replace_lost_backend(&mut self) {
        if let Some(successor) = self.backend.successor(&mut self.objects) {
            self.backend = successor;
        }
    }

    /// How many contexts a guest may have, its kernel included.
    pub fn max_contexts(&self) -> u32 {
        self.objects.limits.contexts
    }

    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.backend.descriptors()
    }
}
