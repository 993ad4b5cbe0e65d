//! What moves a device's requests and bytes, and the lock under which threads share a device.
//!
//! A [`SharedDevice`] is a [`Device`](pvrdma_device::Device) behind its lock, as transports and
//! workers use it. It gets its backend from the daemon's [`Fabric`]: [`local`] copies between two
//! guests of this daemon, and reaches those of others over [`tcp`]. [`verbs`] hands their work to an
//! RDMA device of the host. Both ask a [`Directory`](directory::Directory) where an address leads,
//! and [`link`] keeps those of several daemons in step.

pub mod directory;
pub mod fleet;
mod gsi;
mod last_cpu;
pub mod link;
pub mod local;
mod lock;
pub mod mappings;
mod multicast;
mod shared_device;
pub mod tcp;
pub mod verbs;

pub use last_cpu::LastCpu;
pub use shared_device::{Attachment, Fabric, Pace, SharedDevice};
