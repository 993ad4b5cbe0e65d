//! What the tests, benchmarks and fuzz targets share.
//!
//! There are two ways to get a device. A [`Daemon`] is the real program in a temporary folder, and
//! a [`world::World`] runs devices in this process, on a simulated clock. Both give guests of
//! `pvrdma_driver`. For two hosts, daemons are [`linked`], and [`two_hosts`]
//! joins two in one world.
//!
//! [`native`] makes a host's RDMA device an endpoint of conformance cases.
//! [`method`] is how benchmarks pin threads and take medians.

pub mod cable;
pub mod changes;
mod daemon;
pub mod dump;
pub mod holdings;
pub mod linked;
pub mod method;
pub mod native;
pub mod stand_in;
pub mod two_hosts;
pub mod world;

pub use daemon::*;
pub use pvrdma_conformance::witness::Objects;
pub use pvrdma_conformance::{expect_errno, expect_error};
