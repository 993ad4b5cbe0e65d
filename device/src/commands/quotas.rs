//! The checks of a new object against the operator's quotas.

use pvrdma_ring::abi::PAGE_SIZE;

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

    pub(super) fn check_room_for(&self, more_pages: u64) -> Result<()> {
        let most_pages = match self.policy.quotas.registered_bytes {
            Some(bytes) => bytes / PAGE_SIZE,
            None => self.objects.limits.listed_pages,
        };
        if self.listed_pages + more_pages > most_pages {
            return Err(Error::OverQuota("max-registered"));
        }
        Ok(())
    }
}
