//! All of a guest's RAM, registered at its physical addresses, which stands for a kernel's DMA MR.
//!
//! These host MRs have no remote rights. A peer reaches a part of one only through a window.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use pvrdma_device::{Objects, Result};
use pvrdma_ring::GuestRam;
use pvrdma_ring::abi::{Access, Sge};

use super::host::{self, ContiguousMapping, Pd};
use super::memory::register;

/// Filled in once its pages are pinned.
pub(super) type PinnedMr = Arc<OnceLock<host::Mr>>;

/// The rights of a host MR that windows are bound to.
pub(super) const BEHIND_WINDOWS: Access = Access::LOCAL_WRITE.union(Access::MW_BIND);

#[derive(Default)]
pub(super) struct PhysicalMemory(Vec<(Range<u64>, PinnedMr)>);

fn covers(outer: &Range<u64>, inner: &Range<u64>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

impl PhysicalMemory {
    /// Adds the regions of `ram` that it lacks. The result pins them, and needs no lock.
    pub fn extend(&mut self, pd: &Arc<Pd>, ram: &GuestRam) -> impl FnOnce() -> Result<()> + use<> {
        let is_new = |range: &_| !self.0.iter().any(|(known, _)| covers(known, range));
        let new = Vec::from_iter(
            ram.ranges()
                .filter(is_new)
                .map(|it| (it, PinnedMr::default())),
        );
        self.0.extend(new.iter().cloned());
        let (pd, ram) = (pd.clone(), ram.clone());
        move || {
            new.into_iter().try_for_each(|(range, place)| {
                let bytes = ContiguousMapping::of_range(&ram, range.clone())?;
                let mr = register(&pd, (&ram, &bytes), range.start, BEHIND_WINDOWS)?;
                place.get_or_init(|| mr);
                Ok(())
            })
        }
    }

    /// Takes out the regions that are no longer whole in `ram`.
    pub fn take_unplugged(&mut self, ram: &GuestRam) -> Vec<PinnedMr> {
        let is_gone = |range: &Range<u64>| !ram.ranges().any(|now| covers(&now, range));
        let gone = self.0.extract_if(.., |(range, _)| is_gone(range));
        gone.map(|(_, mr)| mr).collect()
    }

    pub fn find(&self, range: &Range<u64>) -> Option<&PinnedMr> {
        let is_fit = |(known, mr): &&(_, PinnedMr)| covers(known, range) && mr.get().is_some();
        self.0.iter().find(is_fit).map(|(_, mr)| mr)
    }
}

/// The adapter has filled `bytes` of a kernel's `sges`, past the VMM's dirty log. Their addresses are
/// physical if their key is the DMA MR's, and any other MR has its pages logged as a whole.
#[cold]
pub(super) fn log_filled(objects: &Objects, sges: &[Sge], mut bytes: u32) {
    for sge in sges {
        let len = sge.length.min(bytes);
        // Handing it out marks it.
        let _ = objects.ram().span_mut(sge.addr, len.into());
        bytes -= len;
    }
}
