//! What the operator allows one guest.

use pvrdma_backend::{AddressSet, Error, Object, Result};
use pvrdma_ring::abi::PAGE_SIZE;

use super::State;

/// The default allows all that the device can do.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// The guest's NIC, if the operator has named it.
    pub mac: Option<[u8; 6]>,
    /// The GIDs that it may bind.
    pub addresses: AddressSet,
    /// The GIDs that it may send to.
    pub reach: AddressSet,
    pub quotas: Quotas,
}

/// The most that it may have at once, where that is less than the device's limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quotas {
    pub contexts: Option<usize>,
    pub pds: Option<usize>,
    pub mrs: Option<usize>,
    pub cqs: Option<usize>,
    pub srqs: Option<usize>,
    pub qps: Option<usize>,
    /// Of all MRs and rings together. A page counts each time that it is listed.
    pub registered_bytes: Option<u64>,
}

impl State {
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
            None => self.limits.listed_pages,
        };
        if self.listed_pages + more_pages > most_pages {
            return Err(Error::OverQuota("max-registered"));
        }
        Ok(())
    }
}
