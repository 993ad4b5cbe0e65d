//! The checks of a new object against the operator's quotas.

use pvrdma_ring::MAX_CHUNKED_PAGES;
use pvrdma_ring::abi::{PAGE_SIZE, STOCK_MAX_PAGES};

use crate::device::Device;
use crate::error::{Error, Result};
use crate::objects::Object;

impl Device {
    /// `newest` is in its table already.
    pub(super) fn check_quotas(&self, newest: Object) -> Result<()> {
        let (quotas, objects) = (&self.policy.quotas, &self.objects);
        let (quota, count, key) = match newest {
            Object::Context(_) => (quotas.contexts, objects.contexts.len(), "max-contexts"),
            Object::Pd(_) => (quotas.pds, objects.pds.len(), "max-pds"),
            Object::Mr(_) => (quotas.mrs, objects.mrs.len(), "max-mrs"),
            Object::Cq(_) => (quotas.cqs, objects.cqs.len(), "max-cqs"),
            Object::Srq(_) => (quotas.srqs, objects.srqs.len(), "max-srqs"),
            Object::Qp(_) => (quotas.qps, objects.qps.len(), "max-qps"),
        };
        if quota.is_some_and(|quota| count > quota) {
            return Err(Error::OverQuota(key));
        }
        self.check_room_for(0)
    }

    fn most_pages(&self) -> u64 {
        match self.policy.quotas.registered_bytes {
            Some(bytes) => bytes / PAGE_SIZE,
            // Programs register some memory more than once, and a re-registration needs both lists.
            None => (self.objects.limits.listed_pages).max(2 * self.objects.ram.size() / PAGE_SIZE),
        }
    }

    /// The size of an MR that the guest can count on if it has no other. Larger ones may work too.
    pub(super) fn largest_mr(&self) -> u64 {
        let size = self.objects.ram.size().max(STOCK_MAX_PAGES * PAGE_SIZE);
        size.min((self.most_pages().min(MAX_CHUNKED_PAGES).saturating_sub(1)) * PAGE_SIZE)
    }

    pub(super) fn check_room_for(&self, more_pages: u64) -> Result<()> {
        if self.listed_pages + more_pages > self.most_pages() {
            return Err(Error::OverQuota("max-registered"));
        }
        Ok(())
    }
}
