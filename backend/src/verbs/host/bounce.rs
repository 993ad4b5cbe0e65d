//! Registered memory of the daemon's own, from which the adapter reads a QP's inline data.

use std::io;
use std::sync::Arc;

use pvrdma_ring::abi::{Access, Sge};

use super::{Mr, Pd};

/// A slot for each send that a queue can hold.
pub struct BounceBuffer {
    mr: Mr,
    bytes: Box<[u8]>,
    slots: u64,
    slot_bytes: usize,
}

impl BounceBuffer {
    pub fn new(pd: &Arc<Pd>, slots: u32, slot_bytes: u32) -> io::Result<Self> {
        let slot_bytes = slot_bytes as usize;
        // Not zeros, which could leave the pages unwritten, and so shared, when they are pinned.
        let mut bytes = vec![0xff; slots as usize * slot_bytes].into_boxed_slice();
        let (start, len) = (bytes.as_mut_ptr(), bytes.len());
        Ok(Self {
            // SAFETY: the adapter can only read the bytes, and they outlive the MR.
            mr: unsafe { Mr::over(pd, (start, len), start.addr() as u64, Access::empty()) }?,
            bytes,
            slots: slots.into(),
            slot_bytes,
        })
    }

    /// Copies the data of the queue's send number `send`. Empty data needs no SGE.
    pub fn store(&mut self, send: u64, data: &[u8]) -> Option<Sge> {
        let start = (send % self.slots) as usize * self.slot_bytes;
        let room = self.bytes[start..][..self.slot_bytes].get_mut(..data.len())?;
        room.copy_from_slice(data);
        (!data.is_empty()).then_some(Sge {
            addr: room.as_ptr().addr() as u64,
            length: data.len() as u32,
            lkey: self.mr.lkey,
        })
    }
}
