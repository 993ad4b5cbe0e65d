//! Inspecting a device's queues. The JSON of the findings is a stable interface.

mod ages;
mod duty_cycle;

use std::net::IpAddr;
use std::time::Instant;

use serde::{Deserialize, Serialize};

pub use self::ages::Ages;
pub(crate) use self::duty_cycle::{DutyCycle, PacedWriter};

/// Times an inspection, and pauses it between slices so that the worker gets the lock.
pub trait Pace {
    fn now(&self) -> Instant;

    /// The lock is free again. Before another slice, this should let the worker have it a while.
    fn slice_ended(&mut self, began: Instant, is_last: bool);
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Queues {
    pub qps: Vec<QpStatus>,
    pub cqs: Vec<CqStatus>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerQp {
    pub gid: IpAddr,
    pub qp: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QpStatus {
    pub number: u32,
    #[serde(rename = "type")]
    pub kind: String,
    pub state: String,
    pub peer: Option<PeerQp>,
    pub send_cq: u32,
    pub recv_cq: u32,
    pub srq: Option<u32>,
    /// Posted, and not finished.
    pub sends: usize,
    pub receives: usize,
    pub oldest_send_seconds: Option<f64>,
    pub oldest_receive_seconds: Option<f64>,
    /// Set if the queue is stalled.
    pub likely_cause: Option<String>,
}

impl QpStatus {
    /// The age of the oldest send, or else of the oldest receive, which may wait long by design.
    pub fn oldest_seconds(&self) -> Option<f64> {
        self.oldest_send_seconds.or(self.oldest_receive_seconds)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CqStatus {
    pub handle: u32,
    pub missing_cqes: u64,
    pub missing_is_lower_bound: bool,
    pub srq_receives: u64,
    pub unpolled_cqes: u32,
    pub oldest_unpolled_seconds: Option<f64>,
    pub empty_polls: u64,
    pub warnings: u64,
    /// Set if the queue is stalled.
    pub likely_cause: Option<String>,
}
