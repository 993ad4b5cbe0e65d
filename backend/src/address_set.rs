//! The addresses that an operator lets a guest use.

use std::sync::Arc;

use ipnet::IpNet;
use pvrdma_ring::abi::Gid;

/// Some subnets, or by default every address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AddressSet(Option<Arc<[IpNet]>>);

impl AddressSet {
    #[inline]
    pub fn contains(&self, gid: Gid) -> bool {
        let has_it = |subnet: &IpNet| subnet.contains(&gid.ip());
        (self.0.as_deref()).is_none_or(|subnets| subnets.iter().any(has_it))
    }

    /// Whether the operator has named `gid`, and not merely left every address open.
    pub fn names(&self, gid: Gid) -> bool {
        self.0.is_some() && self.contains(gid)
    }
}

impl FromIterator<IpNet> for AddressSet {
    fn from_iter<I: IntoIterator<Item = IpNet>>(subnets: I) -> Self {
        Self(Some(subnets.into_iter().collect()))
    }
}
