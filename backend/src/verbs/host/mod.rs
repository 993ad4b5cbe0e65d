//! libibverbs and librdmacm, behind types that own what they create. Nothing else in the daemon calls them.
//!
//! Each object holds those that it depends on, so they end in an order that the library accepts.
//! The library is thread-safe, and its numbers for states, flags and statuses are the guest's.
#![allow(unsafe_code)]

mod bounce;
mod cm;
mod context;
mod contiguous;
mod lists;
mod queues;
mod receive_slots;

use std::io;
use std::ptr::NonNull;

use pvrdma_ring::abi::Access;

pub use bounce::BounceBuffer;
pub use cm::{CmChannel, CmEvent, CmId, Offer, Terms};
pub use context::{Context, DeviceLimits, Event, GidEntry, device_names, keep_payload_out_of_cqes};
pub use contiguous::ContiguousMapping;
pub use lists::{Completions, RecvList, SendList, Target};
pub use queues::{Ah, AhAttributes, Channel, Cq, Mr, Mw, Pd, Qp, QpRequest, Srq};
pub use receive_slots::ReceiveSlots;

/// What an MR or a QP can allow a peer.
pub const REMOTE_RIGHTS: Access = Access::REMOTE_READ
    .union(Access::REMOTE_WRITE)
    .union(Access::REMOTE_ATOMIC);

/// A pointer to one of the library's objects.
struct Raw<T>(NonNull<T>);

// SAFETY: libibverbs locks its objects itself, and we read only fields that never change.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Raw<T> {}

impl<T> Raw<T> {
    /// Takes the result of a call that returns null and sets `errno` on failure.
    fn new(pointer: *mut T) -> io::Result<Self> {
        NonNull::new(pointer)
            .map(Self)
            .ok_or_else(io::Error::last_os_error)
    }

    #[inline]
    fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// Takes the result of a call that returns 0, an errno, or -1 with `errno` set.
#[inline]
fn check(code: i32) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        errno => Err(io::Error::from_raw_os_error(errno.saturating_abs())),
    }
}

/// Nothing can be done about a failed destroy, and after a device's removal it is usual.
fn note_destroyed(noun: &str, code: i32) {
    if let Err(error) = check(code) {
        log::debug!("cannot destroy a host {noun}: {error}");
    }
}
