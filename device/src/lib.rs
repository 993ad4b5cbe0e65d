//! One guest's pvrdma device, as plain data: no socket, no thread, no clock and no libibverbs.
//!
//! A [`Device`] takes commands and doorbells from a transport, and turns from a worker. Both tell it
//! the time. It keeps the guest's PDs, MRs, CQs and QPs in [`Objects`], and reaches the guest
//! through a [`GuestChannel`].
//!
//! In a turn the device asks its [`Backend`] to serve each QP that has work. The backend only moves
//! things: it takes a [`Request`] from the QP's [`Requester`], has some device
//! [`respond`](Objects::respond) to it, and brings the [`Reply`] back. All checks, completions and
//! changes of state happen here.

mod address;
mod backend;
mod commands;
mod device;
mod error;
mod lifecycle;
mod limits;
mod objects;
mod pending;
mod policy;
mod prefault;
mod queue_pair;
mod saved;
mod schedule;
mod send_bitmaps;
mod status;
mod throttle;
mod turn;
mod wake_list;
mod watchdog;

pub use address::{Address, AddressChange, AddressSet, Clash, Destination, Token};
pub use backend::{Backend, HostWork, MAX_DESCRIPTORS};
pub use commands::{PendingCommand, Response, Teardown};
pub use device::{Device, Identity, NegotiatedAbi, Tuning};
pub use error::{Error, Result};
pub use limits::{Limits, MAX_GROUPS, MAX_SGES};
pub use objects::{
    ById, Counters, CqId, GuestChannel, Mr, MrId, Object, ObjectCounts, Objects, PdId, Qp, QpId,
    SrqId, Stall,
};
pub use policy::{Policy, Quotas};
pub use prefault::PrefaultBatch;
pub use queue_pair::{
    Answer, Attempt, Envelope, Halt, Lane, Op, Payload, Progress, RecvWork, Remote, Reply, Request,
    Requester, SendExtra, SendWork, SentRequest, Service, Ticket, Turn, network_header,
};
pub use saved::{Resumed, blame_saved_state};
pub use status::{
    Ages, CqStatus, DeviceState, DeviceStatus, Inspection, Path, PeerQp, QpStatus, Queues,
};
pub use throttle::Throttle;
pub use turn::{Activity, StockDoorbell};
pub use wake_list::{Wake, WakeList, Waker};
