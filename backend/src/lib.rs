//! A guest's RDMA objects, and the backends that carry out the work posted to them.
//!
//! The device owns one [`Objects`] and one [`Backend`] per guest, under one [`Shared`] lock. It
//! checks commands and decides whose turn it is; the backend moves the data.

mod address_book;
mod address_set;
mod answer_cache;
mod gsi;
pub mod link;
pub mod local;
mod mailbox;
pub mod mappings;
mod names;
mod noted_core;
pub mod objects;
mod shared;
mod table;
pub mod verbs;
pub mod work;

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};
use std::time::Instant;

use pvrdma_ring::abi::{Gid, Mtu, PortState, QpAttrMask, QpAttributes, VERSION_MIN};

pub use address_book::{Address, AddressChange, Clash, Destination};
pub use address_set::AddressSet;
pub use mailbox::Mailbox;
pub use noted_core::NotedCore;
pub use objects::Objects;
pub use shared::{Claimed, Shared};
pub use table::Table;

/// Why a command was refused.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(&'static str),
    #[error("there is no {0} {1}")]
    NoSuch(&'static str, u32),
    #[error("the limit on {0} is reached")]
    Exhausted(&'static str),
    #[error("the device's {0}= is reached")]
    OverQuota(&'static str),
    #[error("{0} is outside the device's {1}=")]
    Forbidden(Gid, &'static str),
    #[error("{0} is not supported")]
    Unsupported(&'static str),
    #[error("the driver has not started the device")]
    NotStarted,
    #[error(transparent)]
    Memory(#[from] pvrdma_ring::Error),
    #[error("the host cannot {action}: {cause}")]
    Host {
        action: &'static str,
        cause: std::io::Error,
    },
}

impl Error {
    fn host(action: &'static str, cause: std::io::Error) -> Self {
        Self::Host { action, cause }
    }

    /// What the guest is told.
    pub fn errno(&self) -> u8 {
        (match self {
            Self::Invalid(_) | Self::NoSuch(..) => libc::EINVAL,
            Self::Exhausted(_) | Self::OverQuota(_) => libc::ENOMEM,
            Self::Forbidden(..) => libc::EACCES,
            Self::Unsupported(_) => libc::EOPNOTSUPP,
            Self::NotStarted => libc::ENODEV,
            Self::Memory(pvrdma_ring::Error::Unmapped(_)) => libc::EFAULT,
            Self::Memory(_) => libc::EINVAL,
            Self::Host { cause, .. } => {
                let errno = cause
                    .raw_os_error()
                    .filter(|errno| (1..256).contains(errno));
                errno.unwrap_or(libc::EIO)
            }
        }) as u8
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// What one guest may have. Its kernel counts as a context, and QP1 as a QP. Depths are powers of
/// two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub contexts: u32,
    pub pds: u32,
    pub mrs: u32,
    pub cqs: u32,
    pub srqs: u32,
    pub qps: u32,
    pub queue_depth: u32,
    pub srq_depth: u32,
    pub cq_depth: u32,
    pub sges: u32,
    pub inline_bytes: u32,
    pub outstanding_reads: u8,
    pub message_bytes: u32,
    /// Pages listed by all MRs and rings together, unless a quota says otherwise. Each costs the
    /// daemon 8 bytes.
    pub listed_pages: u64,
    pub atomics: bool,
    /// The most pages in one fast registration, or 0 without that feature.
    pub fast_pages: u32,
    /// The oldest ABI version that a driver may speak.
    pub oldest_abi: u32,
}

impl Limits {
    /// The device's own limits. A backend can only lower them.
    pub const DEVICE: Self = Self {
        contexts: 1024,
        pds: 32768,
        mrs: 65536,
        cqs: 65536,
        srqs: 8192,
        qps: 32768,
        queue_depth: 16384,
        srq_depth: 16384,
        cq_depth: 1 << 20,
        sges: work::MAX_SGES as u32,
        inline_bytes: 432,
        outstanding_reads: 128,
        message_bytes: 1 << 31,
        listed_pages: 1 << 24,
        atomics: true,
        fast_pages: 128,
        oldest_abi: VERSION_MIN,
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortStatus {
    pub state: PortState,
    pub mtu: Mtu,
}

/// One of a guest's objects, by handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Object {
    Context(u32),
    Pd(u32),
    Mr(u32),
    Cq(u32),
    Srq(u32),
    Qp(u32),
}

/// One queue's share of a worker.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    pub now: Instant,
    /// What is left to spend, in bytes copied.
    pub budget: u64,
    /// Unless this turn does work, the QP is let go: the backend must arrange its wake-ups now.
    pub last_look: bool,
}

impl Turn {
    /// What handling one WQE counts as, besides its payload.
    pub const WQE_COST: u64 = 1024;

    /// The most bytes of one message to copy now. It is rounded up, so that the end of a budget
    /// does not cut small messages in two.
    #[inline]
    pub fn slice(&self) -> u64 {
        self.budget.next_multiple_of(32 << 10)
    }

    #[inline]
    pub fn spend(&mut self, cost: u64) {
        self.budget = self.budget.saturating_sub(cost);
    }
}

/// Why a QP's turn ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// There is nothing to do until the guest posts or the mailbox names this QP.
    Idle,
    /// There is more to do right away.
    Busy,
    /// The oldest request is held up. Try again at this time, at the latest.
    Stalled(Instant),
}

pub const MAX_DESCRIPTORS: usize = 3;

/// Carries out one guest's work. The device has checked every argument.
pub trait Backend: Send {
    fn limits(&self) -> Limits;

    fn port(&self) -> PortStatus;

    fn change_address(&mut self, change: AddressChange);

    fn clashes(&self) -> Vec<Clash>;

    /// The guest's NIC has gone down, and its addresses are suspended. No more data may move.
    fn link_went_down(&mut self, _objects: &mut Objects) {}

    /// `object` has just been added to `objects`, and is taken out again if this fails. The
    /// backend may change what the guest will be told: an MR's keys, a QP's number.
    fn create(&mut self, objects: &mut Objects, object: Object) -> Result<()>;

    /// `object` is about to be removed, and nothing depends on it any more. After this the
    /// backend makes no completion for it and never touches its memory.
    fn destroy(&mut self, objects: &mut Objects, object: Object);

    /// The QP is about to get `attributes`, of which `mask` were set by the guest.
    fn modify_qp(
        &mut self,
        objects: &mut Objects,
        qp: u32,
        mask: QpAttrMask,
        attributes: &QpAttributes,
    ) -> Result<()>;

    /// Works on a QP's queues, and spends the turn's budget on whatever gets done.
    fn advance(&mut self, objects: &mut Objects, qp: u32, turn: &mut Turn) -> Progress;

    /// Up to [`MAX_DESCRIPTORS`] that the worker is to sleep on, the same for the backend's life.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    /// Reads descriptor number `index` until it is empty, and names the QPs that have work.
    fn take_events(&mut self, _objects: &mut Objects, _index: usize, _watch: &mut dyn FnMut(u32)) {}

    /// The device has just been frozen: nothing may touch the guest's memory once this returns.
    fn freeze(&mut self, _objects: &mut Objects) {}

    /// The guest's memory map has been replaced.
    fn memory_changed(&mut self, _objects: &Objects) {}
}

/// A device as other devices see it.
pub type Peer = Shared<dyn AsMut<Objects> + Send>;

/// What a backend is told of the device that it is made for.
pub struct Attachment {
    pub name: Arc<str>,
    /// Guests reach each other only within one network.
    pub network: Arc<str>,
    pub device: Weak<Peer>,
    pub mailbox: Arc<Mailbox>,
}

/// What all devices of a daemon are plugged into.
pub trait Fabric: Send + Sync {
    fn attach(&self, attachment: Attachment) -> Box<dyn Backend>;

    /// The process has new credentials, and no device is attached yet.
    fn reopen(&self) -> std::io::Result<()> {
        Ok(())
    }
}
