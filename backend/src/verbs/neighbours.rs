//! The host QPs of this daemon's guests, as those who send to them see them.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use pvrdma_device::{Objects, QpId};
use pvrdma_ring::abi::Gid;

use super::host;
use crate::lock::DeviceLock;

/// How long a send waits for its neighbour's worker.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(20);
/// The RNR timers up to 0.64 ms. A timer of 0, which `rdma_cm` sets, means 655 ms.
const SHORT_RNR_TIMERS: RangeInclusive<u8> = 1..=12;
/// The most senders whose choice of address a UD QP remembers.
const REMEMBERED_SENDERS: usize = 4096;

/// By QP number.
pub(super) type Neighbours = RwLock<HashMap<u32, Arc<Neighbour>>>;

/// Holding one keeps its host QP in being, so its number cannot pass to another network.
pub(super) struct Neighbour {
    pub qp: Arc<host::Qp>,
    pub host_gid: Gid,
    device: Weak<DeviceLock>,
    id: QpId,
    has_short_rnr_timer: AtomicBool,
    /// The GID at which each sender last addressed a UD QP.
    addressed: Mutex<HashMap<u32, Gid>>,
}

impl Neighbour {
    pub fn new(qp: Arc<host::Qp>, host_gid: Gid, device: Weak<DeviceLock>, id: QpId) -> Arc<Self> {
        Arc::new(Self {
            qp,
            host_gid,
            device,
            id,
            has_short_rnr_timer: AtomicBool::new(false),
            addressed: Mutex::default(),
        })
    }

    pub fn set_rnr_timer(&self, timer: u8) {
        let is_short = SHORT_RNR_TIMERS.contains(&timer);
        self.has_short_rnr_timer.store(is_short, Ordering::Relaxed);
    }

    #[inline]
    pub fn has_short_rnr_timer(&self) -> bool {
        self.has_short_rnr_timer.load(Ordering::Relaxed)
    }

    pub fn note_address(&self, sender: u32, gid: Gid) {
        let mut addressed = self.addressed.lock();
        if addressed.len() == REMEMBERED_SENDERS {
            addressed.clear();
        }
        addressed.insert(sender, gid);
    }

    pub fn address_used_by(&self, sender: u32) -> Option<Gid> {
        self.addressed.lock().get(&sender).copied()
    }

    /// Where its receive queue stands, if that has entries which the host has not been given.
    fn backlog(&self, objects: &mut Objects) -> Option<u32> {
        let qp = objects.qps().get(self.id)?;
        let is_live = !objects.is_frozen() && qp.number() == self.qp.number && qp.can_receive();
        is_live.then(|| objects.next_receive_number(self.id))?
    }
}

/// A guest's receive reaches the host a moment after its post returns. On one host a message can
/// be quicker than that, so a send that would not soon be repeated lets the receive go first.
#[derive(Default)]
pub(super) struct ReceiveFlushWait {
    until: Option<Instant>,
    position: Option<u32>,
}

impl ReceiveFlushWait {
    pub fn must_wait(
        &mut self,
        neighbour: &Neighbour,
        (own, objects): (&Weak<DeviceLock>, &mut Objects),
        now: Instant,
    ) -> bool {
        let backlog = if neighbour.device.ptr_eq(own) {
            Some(neighbour.backlog(objects))
        } else if let Some(device) = neighbour.device.upgrade() {
            let locked = device.try_lock();
            locked.map(|mut device| neighbour.backlog(device.objects_mut()))
        } else {
            Some(None)
        };
        let is_behind = backlog.is_none_or(|backlog| {
            backlog.is_some_and(|position| position == *self.position.get_or_insert(position))
        });
        let waits = is_behind && now < *self.until.get_or_insert(now + FLUSH_TIMEOUT);
        if !waits {
            *self = Self::default();
        }
        waits
    }
}
