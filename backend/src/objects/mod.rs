//! Everything that one guest has created, as plain data: guest addresses, never host pointers.
//!
//! An object outlives whatever refers to it, since the device destroys dependents first.

mod complete;
mod cq;
mod flush;
mod mr;
mod qp;
mod receive;

use std::sync::Arc;

use pvrdma_ring::GuestRam;
use pvrdma_ring::abi::{Event, EventType, GSI_QPN, Gid, GidType};
use serde::{Deserialize, Serialize};

pub use cq::Cq;
pub use mr::{Mr, Region};
pub use qp::{HeldReceive, Qp, Receives, Stall};
pub use receive::{RecvQueue, Srq};

use crate::{Limits, Mailbox, Table};

pub const GID_TABLE_SIZE: usize = 256;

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
    pub gids: Box<[Option<Gid>; GID_TABLE_SIZE]>,
    /// The one type that all of them have.
    pub gid_type: GidType,
    pub counters: Counters,
    pub interrupts: Option<Arc<dyn Interrupts>>,
    pub mailbox: Arc<Mailbox>,
    /// CQs with entries for which [`Self::notify`] has yet to run.
    fresh_cqs: Vec<u32>,
    waiters_since_sweep: u32,
    batch: complete::Batch,
}

impl Objects {
    pub fn new(name: Arc<str>, limits: &Limits, mailbox: Arc<Mailbox>) -> Self {
        // Handle 0 means "none" or "the kernel" to guests, and QP 1 is the connection manager's.
        Self {
            name,
            ram: GuestRam::default(),
            frozen: false,
            contexts: Table::new("context", 1..limits.contexts),
            pds: Table::new("PD", 1..limits.pds),
            mrs: Table::new("MR", 1..limits.mrs),
            cqs: Table::new("CQ", 1..limits.cqs),
            srqs: Table::new("SRQ", 1..limits.srqs),
            qps: Table::new("QP", GSI_QPN + 1..limits.qps),
            gids: Box::new([None; GID_TABLE_SIZE]),
            gid_type: GidType::ROCE_V2,
            counters: Counters::default(),
            interrupts: None,
            mailbox,
            fresh_cqs: Vec::new(),
            waiters_since_sweep: 0,
            batch: complete::Batch::default(),
        }
    }

    pub fn raise(&self, kind: EventType, info: u32) {
        if let Some(interrupts) = &self.interrupts {
            interrupts.raise(&self.ram, Event { kind, info });
        }
    }

    #[inline]
    pub fn gid(&self, index: u8) -> Option<Gid> {
        self.gids[usize::from(index)]
    }
}
