//! The host MR that a fast MR's window is bound to.
//!
//! A window has its MR's addresses. So physical memory serves only for pages that lie at the very
//! addresses at which the guest registers them. Others are registered anew for each use.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pvrdma_device::{Error, Result};
use pvrdma_ring::GuestRam;
use pvrdma_ring::abi::PAGE_SIZE;
use vm_memory::{GuestAddress, GuestMemoryMmap};

use super::host::Pd;
use super::memory::Region;
use super::physical::PinnedMr;

/// So many bytes of a total that bounds what the host keeps for one guest.
pub(super) struct Loan(Arc<AtomicU64>, u64);

impl Loan {
    /// None if the total would be above `most`.
    pub fn new(total: &Arc<AtomicU64>, bytes: u64, most: u64) -> Option<Self> {
        let loan = Self(total.clone(), bytes);
        (total.fetch_add(bytes, Relaxed) + bytes <= most).then_some(loan)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

pub(super) struct Backing {
    pub mr: PinnedMr,
    /// Stands in for pages that cannot be mapped side by side, as within a host's huge pages.
    bounce: Option<GuestRam>,
    loan: Option<Loan>,
}

impl Backing {
    pub fn physical(mr: &PinnedMr) -> Self {
        Self {
            mr: mr.clone(),
            bounce: None,
            loan: None,
        }
    }

    /// This takes the host's time.
    pub fn register(pd: &Arc<Pd>, mut region: Region, loan: Loan) -> Result<Self> {
        let (mr, bounce) = match region.pin(pd) {
            Err(Error::Invalid(_)) => {
                let len = region.pages.len() * PAGE_SIZE as usize;
                let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), len)]);
                let failed = |error| Error::host("make a bounce buffer", io::Error::other(error));
                region.ram = GuestRam::new(memory.map_err(failed)?);
                region.pages = (0..len as u64).step_by(PAGE_SIZE as usize).collect();
                (region.pin(pd)?, Some(region.ram))
            }
            pinned => (pinned?, None),
        };
        Ok(Self {
            mr: Arc::new(mr.into()),
            bounce,
            loan: Some(loan),
        })
    }

    /// Whether dropping it takes the host's time.
    pub fn is_for_one_use(&self) -> bool {
        self.loan.is_some()
    }

    /// Copies `len` bytes of `pages`, from byte `skip` of the first, to or from any bounce buffer.
    pub fn bounce(&self, ram: &GuestRam, pages: &[u64], (skip, len): (u64, u64), way: Way) {
        let Some(bounce) = &self.bounce else {
            return;
        };
        for (start, page) in (0..).step_by(PAGE_SIZE as usize).zip(pages) {
            let from = start.max(skip);
            let count = (start + PAGE_SIZE).min(skip + len).saturating_sub(from);
            let (guests, ours) = ((ram, page + from - start), (bounce, from));
            let (source, target) = match way {
                Way::FromGuest => (guests, ours),
                Way::ToGuest => (ours, guests),
            };
            if let (Ok(source), Ok(mut target)) = (
                source.0.span(source.1, count),
                target.0.span_mut(target.1, count),
            ) {
                target.copy_from(source);
            }
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Way {
    FromGuest,
    ToGuest,
}
