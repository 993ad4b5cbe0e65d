//! Everything that one guest has created, as plain data: guest addresses, never host pointers.
//!
//! An object outlives whatever refers to it, since the device destroys dependents first.

mod complete;
mod cq;
mod flush;
mod mr;
mod qp;
mod receive;
mod srq_line;

use std::sync::Arc;

use pvrdma_ring::GuestRam;
use pvrdma_ring::abi::{Event, EventType, GSI_QPN, Gid, GidType, Mac};
use serde::{Deserialize, Serialize};

pub use cq::Cq;
pub use mr::{Direction, Mr, Region};
pub use qp::{HeldReceive, Qp, Receives, Stall};
pub use receive::{RecvQueue, Srq};
pub use srq_line::SrqLine;

use crate::names::Names;
use crate::{Limits, Mailbox, Table, gsi};

pub const GID_TABLE_SIZE: usize = 256;
/// QP1's handle, unless handles are QP numbers. The stock provider takes 0 for "no handle", so no
/// other QP could have it.
pub(crate) const GSI_HANDLE: u32 = 0;

/// An entry of the GID table, with what the driver has said of the interface that has the address.
#[derive(Clone, Copy, Debug)]
pub struct GidEntry {
    pub gid: Gid,
    pub mac: Option<Mac>,
    pub vlan: Option<u16>,
}

/// Where a device's events and CQ notifications go. A transport provides it.
pub trait Interrupts: Send + Sync {
    /// Called from any thread, with the device locked. It must not block.
    fn raise(&self, ram: &GuestRam, event: Event);
}

#[derive(Debug, Default)]
pub struct Context {
    /// The doorbell page that it may ring from, on a transport that has such pages.
    pub doorbell_page: Option<u32>,
    pub dependents: u32,
}

#[derive(Debug)]
pub struct Pd {
    pub context: u32,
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

impl Counters {
    #[inline]
    pub(crate) fn count_received(&mut self, bytes: u64) {
        self.messages_received += 1;
        self.bytes_received += bytes;
    }
}

pub struct Objects {
    pub name: Arc<str>,
    pub ram: GuestRam,
    /// While set, nothing may touch `ram`.
    pub frozen: bool,
    pub contexts: Table<Context>,
    pub pds: Table<Pd>,
    pub mrs: Table<Mr>,
    pub cqs: Table<Cq>,
    pub srqs: Table<Srq>,
    pub qps: Table<Qp>,
    pub gids: Box<[Option<GidEntry>; GID_TABLE_SIZE]>,
    /// The one type that all of them have.
    pub gid_type: GidType,
    /// False while the guest says that its NIC is down.
    pub is_link_up: bool,
    pub counters: Counters,
    pub interrupts: Option<Arc<dyn Interrupts>>,
    pub mailbox: Arc<Mailbox>,
    keys: Names,
    qp_numbers: Names,
    /// So it is before version 20 of the ABI.
    qp_handles_are_numbers: bool,
    /// What waits for QP1 on the local backend.
    pub(crate) gsi_backlog: gsi::Backlog,
    /// CQs with entries for which [`Self::notify`] has yet to run.
    fresh_cqs: Vec<u32>,
    waiters_since_sweep: u32,
    batch: complete::Batch,
}

impl Objects {
    /// It can hold no object before [`Self::make_tables`].
    pub fn new(name: Arc<str>, mailbox: Arc<Mailbox>) -> Self {
        Self {
            name,
            ram: GuestRam::default(),
            frozen: false,
            contexts: Table::new("context", 0..0),
            pds: Table::new("PD", 0..0),
            mrs: Table::new("MR", 0..0),
            cqs: Table::new("CQ", 0..0),
            srqs: Table::new("SRQ", 0..0),
            qps: Table::new("QP", 0..0),
            gids: Box::new([None; GID_TABLE_SIZE]),
            gid_type: GidType::ROCE_V2,
            is_link_up: true,
            counters: Counters::default(),
            interrupts: None,
            mailbox,
            keys: Names::default(),
            qp_numbers: Names::default(),
            qp_handles_are_numbers: false,
            gsi_backlog: gsi::Backlog::default(),
            fresh_cqs: Vec::new(),
            waiters_since_sweep: 0,
            batch: complete::Batch::default(),
        }
    }

    /// Makes room for a new driver's objects. The last one's must be gone.
    pub fn make_tables(&mut self, limits: &Limits, qp_handles_are_numbers: bool) {
        // The kernel is context 0. The stock driver indexes arrays by CQ, SRQ and QP handles.
        self.contexts.renew(1..limits.contexts);
        self.pds.renew(1..limits.pds + 1);
        self.mrs.renew(1..limits.mrs + 1);
        self.cqs.renew(0..limits.cqs);
        self.srqs.renew(0..limits.srqs);
        self.qp_handles_are_numbers = qp_handles_are_numbers;
        self.qps.renew(self.gsi_handle() + 1..limits.qps);
        if qp_handles_are_numbers {
            self.qps.shuffle();
        }
    }

    #[inline]
    pub fn gsi_handle(&self) -> u32 {
        match self.qp_handles_are_numbers {
            true => GSI_QPN,
            false => GSI_HANDLE,
        }
    }

    pub fn raise(&self, kind: EventType, info: u32) {
        if let Some(interrupts) = &self.interrupts {
            interrupts.raise(&self.ram, Event { kind, info });
        }
    }

    #[inline]
    pub fn gid(&self, index: u8) -> Option<Gid> {
        self.gids[usize::from(index)].map(|entry| entry.gid)
    }
}
