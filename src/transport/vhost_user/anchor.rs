//! How a daemon that meets running virtqueues finds the guest's saved state.
//!
//! Each used ring ends in 16 bits that only the device writes, and that mean nothing without
//! `VIRTIO_F_EVENT_IDX`. The three of them hold the page frame of the state's root. A driver that
//! sets its queues up anew zeroes them, so a reset cannot be mistaken for a pause.

use std::ops::Range;

use pvrdma_ring::GuestRam;
use pvrdma_ring::abi::PAGE_SIZE;
use vhost_user_backend::VringT;
use virtio_queue::QueueT;

use super::vring::Vring;

/// Its flags, its index, its entries and that last field.
pub(super) fn used_ring(vring: &Vring) -> Range<u64> {
    let state = vring.get_ref();
    let (start, size) = (state.get_queue().used_ring(), state.get_queue().size());
    start..start.saturating_add(4 + 8 * u64::from(size) + 2)
}

/// The address of the root, if there is one.
pub(super) fn read(vrings: &[Vring], ram: &GuestRam) -> Option<u64> {
    let mut frame = [0; 8];
    for (part, vring) in frame.chunks_mut(2).zip(vrings) {
        ram.span(used_ring(vring).end - 2, 2).ok()?.read_bytes(part);
    }
    Some(u64::from_le_bytes(frame) * PAGE_SIZE).filter(|&root| root != 0)
}

pub(super) fn write(vrings: &[Vring], ram: &GuestRam, root: Option<u64>) {
    let frame = (root.unwrap_or(0) / PAGE_SIZE).to_le_bytes();
    for (part, vring) in frame.chunks(2).zip(vrings) {
        // A guest that has broken its own used ring is not restored.
        let _ = ram.write(used_ring(vring).end - 2, part);
    }
}
