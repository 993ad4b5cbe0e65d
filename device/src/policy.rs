//! What the operator allows one guest.

use crate::address::AddressSet;
use crate::limits::Limits;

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
    pub(crate) fn lower(&self, limits: Limits) -> Limits {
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
