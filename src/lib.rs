//! The pvrdmad daemon. This library exists for its binary, tests and fuzzers, and makes no
//! promise of a stable API.
#![doc(hidden)]

mod broker;
pub mod config;
pub mod control;
pub mod daemon;
pub mod device;
pub mod inspection;
mod limits;
pub mod logging;
pub mod peers;
mod readiness;
pub mod sandbox;
pub mod socket;
pub mod transport;
pub mod worker;
