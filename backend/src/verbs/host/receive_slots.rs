//! Registered memory of the daemon's own, into which the adapter receives.

use std::io;
use std::sync::Arc;

use pvrdma_ring::abi::{Access, Sge};
use vm_memory::{MmapRegion, VolatileMemory};

use super::{Mr, Pd};

pub struct ReceiveSlots {
    mr: Mr,
    /// Only ever copied from, since the adapter writes to it.
    bytes: MmapRegion,
    slot_bytes: u32,
}

impl ReceiveSlots {
    pub fn new(pd: &Arc<Pd>, slots: u32, slot_bytes: u32) -> io::Result<Self> {
        let bytes =
            MmapRegion::new(slots as usize * slot_bytes as usize).map_err(io::Error::other)?;
        Ok(Self {
            // SAFETY: the bytes outlive the MR, and no reference ever points into them.
            mr: unsafe { Mr::over(pd, (bytes.as_ptr(), bytes.size()), 0, Access::LOCAL_WRITE) }?,
            bytes,
            slot_bytes,
        })
    }

    pub fn sge(&self, slot: u32) -> Sge {
        Sge {
            addr: u64::from(slot) * u64::from(self.slot_bytes),
            length: self.slot_bytes,
            lkey: self.mr.lkey,
        }
    }

    /// Fills `into` from the start of a slot. False if there is no such slot.
    pub fn read(&self, slot: u32, into: &mut [u8]) -> bool {
        let Sge { addr, length, .. } = self.sge(slot);
        let found = self.bytes.get_slice(addr as usize, length as usize);
        found.is_ok_and(|bytes| bytes.copy_to(into) == into.len())
    }
}
