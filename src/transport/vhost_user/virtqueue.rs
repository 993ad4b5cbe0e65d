//! Taking buffers from a virtqueue, and giving them back.

use std::sync::atomic::{Ordering, fence};

use pvrdma_ring::GuestRam;
use vhost_user_backend::VringState;
use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;
use virtio_queue::QueueT;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::vring::Memory;

/// No buffer of ours needs more pieces than this, even across page boundaries.
const MAX_DESCRIPTORS: usize = 8;

#[derive(Clone, Copy, Default)]
struct Piece {
    address: u64,
    len: u32,
    writable: bool,
}

/// A private copy of a descriptor chain. A broken chain has no pieces, and is only given back.
pub(super) struct Buffer {
    head: u16,
    pieces: [Piece; MAX_DESCRIPTORS],
}

impl Buffer {
    pub fn pop(vring: &mut VringState<Memory>, ram: &GuestRam) -> Option<Self> {
        let chain = vring.get_queue_mut().pop_descriptor_chain(ram.memory())?;
        let mut buffer = Self {
            head: chain.head_index(),
            pieces: Default::default(),
        };
        // The iterator just stops at a bad link, so only a chain that says it ends is whole.
        let mut is_whole = false;
        for (piece, descriptor) in buffer.pieces.iter_mut().zip(chain) {
            *piece = Piece {
                address: descriptor.addr().0,
                len: descriptor.len(),
                writable: descriptor.is_write_only(),
            };
            if ram.span(piece.address, piece.len.into()).is_err() {
                break;
            }
            is_whole = !descriptor.has_next();
        }
        if !is_whole {
            buffer.pieces = Default::default();
        }
        Some(buffer)
    }

    fn pieces(&self, writable: bool) -> impl Iterator<Item = (u64, u64)> {
        let pieces = self
            .pieces
            .iter()
            .filter(move |piece| piece.len > 0 && piece.writable == writable);
        pieces.map(|piece| (piece.address, piece.len.into()))
    }

    /// How many bytes the device may write.
    pub fn room(&self) -> usize {
        self.pieces(true).map(|(_, len)| len as usize).sum()
    }

    /// Copies the readable part into `bytes`, as far as both go, and returns how far that is.
    pub fn read(&self, ram: &GuestRam, bytes: &mut [u8]) -> usize {
        let spans = (self.pieces(false)).map_while(|(address, len)| ram.span(address, len).ok());
        spans.fold(0, |filled, span| {
            filled + span.read_bytes(&mut bytes[filled..])
        })
    }

    /// Writes as much of `bytes` as fits, and returns the buffer to the guest.
    pub fn give_back(self, vring: &mut VringState<Memory>, ram: &GuestRam, bytes: &[u8]) {
        let mut rest = bytes;
        for (address, len) in self.pieces(true) {
            let (part, later) = rest.split_at(rest.len().min(len as usize));
            if ram.write(address, part).is_ok() {
                rest = later;
            }
        }
        let written = (bytes.len() - rest.len()) as u32;
        // A guest that broke its own used ring just gets no answer.
        let _ = vring
            .get_queue_mut()
            .add_used(ram.memory(), self.head, written);
    }
}

/// Tells the guest of used buffers, unless it asked for no interrupt.
pub(super) fn interrupt(vring: &VringState<Memory>, memory: &GuestMemoryMmap) {
    fence(Ordering::SeqCst);
    let flags_address = GuestAddress(vring.get_queue().avail_ring());
    let flags = memory.load::<u16>(flags_address, Ordering::Relaxed);
    if flags.is_ok_and(|flags| u32::from(flags) & VRING_AVAIL_F_NO_INTERRUPT == 0) {
        // This fails only if the VMM gave a descriptor that takes no interrupt.
        let _ = vring.signal_used_queue();
    }
}
