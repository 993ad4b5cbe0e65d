//! Finding other daemons, and who holds which address, in etcd. `docs/fleets.md` is the manual.
//!
//! Each daemon writes only keys that start with its own address, all under one lease, and follows
//! everyone's. What it reads stands in for a peer's table until a [link](crate::link) to that peer
//! is needed. The client of etcd is a process apart, which [`wire`] speaks to.

mod mirror;
mod publisher;
mod record;
mod service;
pub mod wire;

pub use service::{Fleet, FleetState, Incoming};
