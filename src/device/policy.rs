//! What the operator allows one guest.

use pvrdma_backend::{AddressSet, Error, Limits, Object, Result};
use pvrdma_ring::abi::{EventType, PAGE_SIZE, QpType};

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

impl Quotas {
    /// What the guest can count on.
    pub(super) fn lower(&self, limits: Limits) -> Limits {
        let lower = |limit: u32, quota: Option<usize>| {
            quota.map_or(limit, |quota| quota.min(limit as usize) as u32)
        };
        Limits {
            pds: lower(limits.pds, self.pds),
            mrs: lower(limits.mrs, self.mrs),
            cqs: lower(limits.cqs, self.cqs),
            srqs: lower(limits.srqs, self.srqs),
            qps: lower(limits.qps, self.qps),
            ..limits
        }
    }
}

impl State {
    pub(super) fn set_policy(&mut self, policy: Policy) {
        let old = std::mem::replace(&mut self.policy, policy);
        if (old.mac, &old.addresses) != (self.policy.mac, &self.policy.addresses) {
            self.follow_address_policy();
        }
        if old.reach != self.policy.reach {
            self.follow_reach();
        }
    }

    fn follow_reach(&mut self) {
        let handles = Vec::from_iter(self.objects.qps.iter().map(|(handle, _)| handle));
        for handle in handles {
            let qp = &mut self.objects.qps[handle];
            qp.reach = self.policy.reach.clone();
            let is_connected = qp.kind == QpType::RC && qp.can_receive();
            if is_connected && !qp.reach.contains(qp.attributes.path.dgid) {
                // Events go to the guest's memory, which must be left alone during a pause.
                let event = (!self.objects.frozen).then_some(EventType::QP_FATAL);
                self.objects.fail_qp(handle, event);
            }
        }
    }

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
