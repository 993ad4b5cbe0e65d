//! Everything that one guest has created, as plain data: guest addresses, never host pointers.
//!
//! An object outlives whatever refers to it, since the device destroys dependents first.

mod cq;
mod groups;
mod mr;
mod names;
mod pace;
mod qp;
mod receive;
mod retry;
mod srq_line;
mod table;
mod window;

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use getset::{CopyGetters, Getters, MutGetters};
use pvrdma_ring::GuestRam;
use pvrdma_ring::abi::extension::{Doorbell, Features};
use pvrdma_ring::abi::{Event, EventType, GSI_QPN, Gid, GidType, Mac, Status};
use serde::{Deserialize, Serialize};

pub(crate) use self::cq::Cq;
use self::groups::Groups;
pub use self::mr::Mr;
pub(crate) use self::mr::{Pages, Region};
use self::names::Names;
pub(crate) use self::pace::Pace;
pub use self::qp::{Qp, Stall};
pub(crate) use self::qp::{REMEMBERED_ATOMICS, Receives, RequesterState, ResponderState};
pub use self::receive::RecvWork;
pub(crate) use self::receive::{RecvQueue, SgeList, Srq};
pub(crate) use self::retry::patience;
pub use self::table::{ById, CqId, MrId, PdId, QpId, SrqId};
pub(crate) use self::table::{ContextId, Table};
pub(crate) use self::window::Binding;
use crate::address::AddressSet;
use crate::limits::Limits;
use crate::queue_pair::LargeCopies;
use crate::saved::{Saved, SendCompletion};
use crate::send_bitmaps::ContextBitmap;
use crate::wake_list::WakeList;
pub(crate) use crate::wake_list::Waker;

pub(crate) const GID_TABLE_SIZE: usize = 256;

/// What became of a request that cannot be carried out.
pub(crate) type Checked<T> = Result<T, Status>;

/// One of a guest's objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Object {
    Context(ContextId),
    Pd(PdId),
    Mr(MrId),
    Cq(CqId),
    Srq(SrqId),
    Qp(QpId),
}

/// An entry of the GID table, with what the driver has said of the interface that has the address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GidEntry {
    pub gid: Gid,
    pub mac: Option<Mac>,
    pub vlan: Option<u16>,
}

/// A transport's connection to the guest. It is called from any thread, with the device locked, and
/// must not block.
pub trait GuestChannel: Send + Sync {
    /// Sends an async event or a CQ notification.
    fn raise(&self, ram: &GuestRam, event: Event);

    /// Forgets events that have not reached the guest.
    fn discard_events(&self);

    /// Whether there are such events.
    fn has_events(&self) -> bool {
        false
    }

    /// Moves queued doorbells into `room`. Returns how many, and whether more are left.
    fn take_doorbells(&self, _ram: &GuestRam, _room: &mut [Doorbell]) -> (usize, bool) {
        (0, false)
    }
}

/// A process of the guest. Objects of its kernel have none.
pub(crate) struct Context {
    /// The doorbell page that it may ring from, on a transport that has such pages.
    pub doorbell_page: Option<u32>,
    pub send_bitmap: Option<ContextBitmap>,
    pub dependents: u32,
}

pub(crate) struct Pd {
    pub context: Option<ContextId>,
    pub dependents: u32,
}

/// Totals since the daemon started. A message is one request, counted at both of its ends.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    /// Doorbells that the guest rang.
    pub wakeups: u64,
    pub commands: u64,
    pub failed_commands: u64,
    pub messages_sent: u64,
    pub bytes_sent: u64,
    pub messages_received: u64,
    pub bytes_received: u64,
    pub dropped_datagrams: u64,
    pub error_completions: u64,
    /// Completions from a host device that matched no request, and were dropped.
    pub stale_completions: u64,
    pub watchdog_warnings: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectCounts {
    pub contexts: usize,
    pub pds: usize,
    pub mrs: usize,
    pub cqs: usize,
    pub srqs: usize,
    pub qps: usize,
}

/// The sends that the QP being served has finished, and that its guest has yet to see.
#[derive(Default)]
pub(crate) struct SendBatch {
    pub sends: u32,
    /// Those that get a CQE.
    pub cqes: Vec<SendCompletion>,
}

#[derive(Getters, CopyGetters, MutGetters)]
pub struct Objects {
    pub(crate) name: Arc<str>,
    pub(crate) limits: Limits,
    /// Those that the driver asked for, and got.
    #[getset(get_copy = "pub")]
    pub(crate) features: Features,
    #[getset(get = "pub")]
    pub(crate) ram: GuestRam,
    /// While set, nothing may touch `ram`.
    #[getset(get_copy = "pub")]
    pub(crate) is_frozen: bool,
    pub(crate) contexts: Table<ContextId, Context>,
    pub(crate) pds: Table<PdId, Pd>,
    pub(crate) mrs: Table<MrId, Mr>,
    /// How many of the MRs are windows.
    pub(crate) window_count: usize,
    pub(crate) cqs: Table<CqId, Cq>,
    pub(crate) srqs: Table<SrqId, Srq>,
    pub(crate) qps: Table<QpId, Qp>,
    pub(crate) groups: Groups,
    pub(crate) gids: Box<[Option<GidEntry>; GID_TABLE_SIZE]>,
    /// The one type that all GIDs have.
    #[getset(get_copy = "pub")]
    pub(crate) gid_type: GidType,
    /// False while the guest says that its NIC is down.
    pub(crate) is_link_up: bool,
    /// The GIDs that the guest may send to.
    pub(crate) reach: AddressSet,
    /// The operator's `max-registered`.
    #[getset(get_copy = "pub")]
    pub(crate) registered_quota: Option<u64>,
    #[getset(get_mut = "pub")]
    pub(crate) counters: Counters,
    /// Set while a VMM is connected.
    pub(crate) channel: Option<Arc<dyn GuestChannel>>,
    pub(crate) wake_list: Arc<WakeList>,
    pub(crate) batch: SendBatch,
    pub(crate) saved: Saved,
    /// The command under way is one of a restore. Its QP or MR is about to get its old name.
    pub(crate) is_restoring: bool,
    /// How long a QP waits for a peer that is paused, beyond its own timeouts.
    pub(crate) pause_limit: Duration,
    pub(crate) copies: LargeCopies,
    keys: Names<MrId>,
    /// Tried first, so that the processor can fetch an MR before it has the WQE's key.
    latest_mr: Cell<Option<MrId>>,
    qp_numbers: Names<QpId>,
    /// So it is before version 20 of the ABI.
    #[getset(get_copy = "pub")]
    qp_handles_are_numbers: bool,
    last_epoch: u32,
    /// CQs with entries for which [`Self::notify`] has yet to run.
    unnotified_cqs: Vec<CqId>,
}

impl Objects {
    /// It has no room for any object before [`Self::make_tables`].
    pub(crate) fn new(name: Arc<str>, limits: Limits, wake_list: Arc<WakeList>) -> Self {
        Self {
            name,
            limits,
            features: Features::empty(),
            ram: GuestRam::default(),
            is_frozen: false,
            contexts: Table::new(0..0),
            pds: Table::new(0..0),
            mrs: Table::new(0..0),
            window_count: 0,
            cqs: Table::new(0..0),
            srqs: Table::new(0..0),
            qps: Table::new(0..0),
            groups: Groups::default(),
            gids: Box::new([None; GID_TABLE_SIZE]),
            gid_type: GidType::ROCE_V2,
            is_link_up: true,
            reach: AddressSet::default(),
            registered_quota: None,
            counters: Counters::default(),
            channel: None,
            wake_list,
            batch: SendBatch::default(),
            saved: Saved::default(),
            is_restoring: false,
            pause_limit: Duration::ZERO,
            copies: LargeCopies::default(),
            keys: Names::default(),
            latest_mr: Cell::default(),
            qp_numbers: Names::default(),
            qp_handles_are_numbers: false,
            last_epoch: 0,
            unnotified_cqs: Vec::new(),
        }
    }

    /// Makes room for a new driver's objects. The last one's must be gone.
    pub(crate) fn make_tables(&mut self, limits: &Limits, qp_handles_are_numbers: bool) {
        // The kernel is context 0. The stock driver indexes arrays by CQ, SRQ and QP handles.
        self.contexts = Table::new(1..limits.contexts);
        self.pds = Table::new(1..limits.pds + 1);
        self.mrs = Table::new(1..limits.mrs + 1);
        self.cqs = Table::new(0..limits.cqs);
        self.srqs = Table::new(0..limits.srqs);
        self.qp_handles_are_numbers = qp_handles_are_numbers;
        self.qps = Table::new(self.gsi_handle() + 1..limits.qps);
        self.hide_qp_numbers();
    }

    /// Peers must not be able to guess a QP's number, even where that is its handle.
    pub(crate) fn hide_qp_numbers(&mut self) {
        if self.qp_handles_are_numbers {
            self.qps.shuffle();
        }
    }

    /// The stock provider takes a handle of 0 for none, so no other QP could have that one.
    #[inline]
    pub(crate) fn gsi_handle(&self) -> u32 {
        match self.qp_handles_are_numbers {
            true => GSI_QPN,
            false => 0,
        }
    }

    /// Tells one life of a ring from the next one under the same handle.
    pub(crate) fn next_epoch(&mut self) -> u32 {
        self.last_epoch = self.last_epoch.wrapping_add(1);
        self.last_epoch
    }

    pub(crate) fn counts(&self) -> ObjectCounts {
        ObjectCounts {
            contexts: self.contexts.len(),
            pds: self.pds.len(),
            mrs: self.mrs.len(),
            cqs: self.cqs.len(),
            srqs: self.srqs.len(),
            qps: self.qps.len(),
        }
    }

    /// Sends an async event. `info` is the handle of the object concerned, or the port's number.
    pub fn raise(&self, kind: EventType, info: u32) {
        if let Some(channel) = &self.channel {
            channel.raise(&self.ram, Event { kind, info });
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    #[inline]
    pub fn qps(&self) -> &ById<QpId, Qp> {
        &self.qps
    }

    pub fn mrs(&self) -> &ById<MrId, Mr> {
        &self.mrs
    }

    pub fn is_kernel_pd(&self, pd: PdId) -> bool {
        self.pds[pd].context.is_none()
    }

    /// The GIDs that the guest may send to.
    pub fn reach(&self) -> &AddressSet {
        &self.reach
    }

    #[inline]
    pub fn gid(&self, index: u8) -> Option<Gid> {
        self.gids[usize::from(index)].map(|entry| entry.gid)
    }
}
