//! The claims of this daemon's devices on MACs and GIDs, as their guests make and give them up.

use std::collections::{HashMap, VecDeque};

use pvrdma_device::{Address, AddressChange};

use super::claim::{Claim, Stamp, Use};
use super::moves::Tenant;

/// Twice what a device can have in use: a MAC with each of its GIDs.
pub(super) const MAX_CLAIMS_PER_DEVICE: usize = 1024;

/// Names a device within its daemon.
pub(super) type DeviceId = u32;

/// The claims of one network.
#[derive(Default)]
pub(super) struct AddressBook {
    claims: HashMap<(DeviceId, Address), Claim>,
    /// Each list has the address of the oldest claim first.
    by_device: HashMap<DeviceId, VecDeque<Address>>,
    tenants: HashMap<DeviceId, Tenant>,
}

impl AddressBook {
    /// Returns the addresses on which the device's claim may have changed.
    pub fn apply(&mut self, device: DeviceId, change: AddressChange, now: Stamp) -> Vec<Address> {
        match change {
            AddressChange::Claim {
                address,
                is_granted,
            } => Vec::from_iter(
                self.claim(device, address, is_granted, now)
                    .into_iter()
                    .chain([address]),
            ),
            AddressChange::Identify(token) => {
                let tenant = token.map(Tenant::from);
                self.tenants.remove(&device);
                self.tenants.extend(tenant.map(|tenant| (device, tenant)));
                let used = Vec::from_iter(self.used_by(device));
                for &address in &used {
                    (self.claims.entry((device, address)))
                        .and_modify(|claim| claim.tenant = tenant);
                }
                used
            }
            AddressChange::Suspend(address) => self.stop_using(device, address, Use::Suspended),
            AddressChange::Release(address) => self.stop_using(device, address, Use::Yielded(0)),
            AddressChange::Departing => Vec::new(),
            AddressChange::VmmLeft => {
                let mut macs = self.unused(device);
                macs.retain(|address| matches!(address, Address::Mac(_)));
                for &mac in &macs {
                    self.stop_using(device, mac, Use::Yielded(now));
                }
                macs
            }
            AddressChange::ForgetUnused => {
                let unused = self.unused(device);
                unused
                    .iter()
                    .for_each(|&address| self.forget(device, address));
                unused
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.claims.is_empty() && self.tenants.is_empty()
    }

    /// The device has been removed.
    pub fn remove(&mut self, device: DeviceId) {
        self.tenants.remove(&device);
        for address in self.by_device.remove(&device).unwrap_or_default() {
            self.forget(device, address);
        }
    }

    /// Returns the address that the device's claims no longer have room for.
    fn claim(
        &mut self,
        device: DeviceId,
        address: Address,
        is_granted: bool,
        now: Stamp,
    ) -> Option<Address> {
        let earlier = self.claim_of(device, address);
        let claim = Claim {
            first: earlier.map_or(now, |earlier| earlier.first),
            last: now,
            is_granted,
            usage: Use::Active,
            tenant: self.tenants.get(&device).copied(),
        };
        self.claims.insert((device, address), claim);
        if earlier.is_some() {
            return None;
        }
        let own = self.by_device.entry(device).or_default();
        own.push_back(address);
        if own.len() <= MAX_CLAIMS_PER_DEVICE {
            return None;
        }
        let oldest = self
            .claimed_by(device)
            .find(|&old| !self.is_used_by(device, old))?;
        self.forget(device, oldest);
        Some(oldest)
    }

    fn stop_using(&mut self, device: DeviceId, address: Address, usage: Use) -> Vec<Address> {
        if let Some(claim) = self.claims.get_mut(&(device, address)) {
            claim.usage = usage;
        }
        vec![address]
    }

    fn forget(&mut self, device: DeviceId, address: Address) {
        if let Some(own) = self.by_device.get_mut(&device) {
            own.retain(|&other| other != address);
        }
        self.claims.remove(&(device, address));
    }

    /// Its guest has held the address since `first`, on another device.
    pub fn backdate(&mut self, device: DeviceId, address: Address, first: Stamp) {
        if let Some(claim) = self.claims.get_mut(&(device, address)) {
            claim.first = claim.first.min(first);
        }
    }

    pub fn claim_of(&self, device: DeviceId, address: Address) -> Option<Claim> {
        self.claims.get(&(device, address)).copied()
    }

    fn claimed_by(&self, device: DeviceId) -> impl Iterator<Item = Address> {
        self.by_device.get(&device).into_iter().flatten().copied()
    }

    pub fn used_by(&self, device: DeviceId) -> impl Iterator<Item = Address> {
        (self.claimed_by(device)).filter(move |&address| self.is_used_by(device, address))
    }

    fn unused(&self, device: DeviceId) -> Vec<Address> {
        let claimed = self.claimed_by(device);
        Vec::from_iter(claimed.filter(|&address| !self.is_used_by(device, address)))
    }

    pub fn is_used_by(&self, device: DeviceId, address: Address) -> bool {
        self.claim_of(device, address)
            .is_some_and(|claim| claim.usage == Use::Active)
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use pvrdma_ring::abi::Gid;

    use super::AddressChange::{ForgetUnused, Release, Suspend, VmmLeft};
    use super::*;

    const GID: Address = Address::Gid(Gid([1; 16]));
    const MAC: Address = Address::Mac([2; 6]);

    fn claim(address: Address) -> AddressChange {
        let is_granted = false;
        AddressChange::Claim {
            address,
            is_granted,
        }
    }

    fn granted(address: Address) -> AddressChange {
        let is_granted = true;
        AddressChange::Claim {
            address,
            is_granted,
        }
    }

    fn holder_in(book: &AddressBook, address: Address) -> Option<DeviceId> {
        let claim_of = |device| Some((device, book.claim_of(device, address)?));
        let mut claims = Vec::from_iter((1..=3).filter_map(claim_of));
        claims.sort_by_key(|(_, claim)| claim.first);
        crate::directory::claim::holder(&claims)
    }

    /// Each step is a device, its change, and who holds `address` afterwards.
    #[track_caller]
    fn expect(address: Address, steps: &[(DeviceId, AddressChange, Option<DeviceId>)]) {
        let mut book = AddressBook::default();
        for (index, &(device, change, holder)) in steps.iter().enumerate() {
            book.apply(device, change, index as Stamp + 1);
            assert_eq!(holder_in(&book, address), holder, "after step {index}");
        }
    }

    #[test]
    fn a_gid_stays_with_its_first_holder_and_is_only_lent_when_released() {
        let steps = [
            (1, claim(GID), Some(1)),
            (2, claim(GID), Some(1)),
            (1, Suspend(GID), Some(1)),
            (1, VmmLeft, Some(1)),
            (2, claim(GID), Some(1)),
            (1, claim(GID), Some(1)),
            (1, Release(GID), Some(2)),
            (1, claim(GID), Some(1)),
            (1, Suspend(GID), Some(1)),
            (1, ForgetUnused, Some(2)),
            (1, claim(GID), Some(2)),
        ];
        expect(GID, &steps);
    }

    #[test]
    fn the_latest_granted_claim_wins() {
        let steps = [
            (1, claim(GID), Some(1)),
            (2, granted(GID), Some(2)),
            (3, granted(GID), Some(3)),
            (1, claim(GID), Some(3)),
            (3, Suspend(GID), Some(2)),
            (2, Suspend(GID), Some(3)),
            (2, granted(GID), Some(2)),
        ];
        expect(GID, &steps);
    }

    #[test]
    fn a_mac_follows_a_vm_to_another_device_but_not_to_one_that_lay_in_wait() {
        let steps = [
            (1, claim(MAC), Some(1)),
            (2, claim(MAC), Some(1)),
            (1, Suspend(MAC), Some(1)),
            (1, VmmLeft, None),
            (3, claim(MAC), Some(3)),
            (1, claim(MAC), Some(1)),
            (2, granted(MAC), Some(2)),
        ];
        expect(MAC, &steps);
    }

    #[test]
    fn a_guest_that_runs_through_addresses_costs_only_its_own_old_claims() {
        let mut book = AddressBook::default();
        book.apply(1, claim(GID), 1);
        book.apply(2, claim(MAC), 1);
        book.apply(2, Suspend(MAC), 1);
        for number in 0..5000_u32 {
            let address = Address::Gid(IpAddr::from(number.to_be_bytes()).into());
            book.apply(1, claim(address), 1);
            book.apply(1, Suspend(address), 1);
        }
        assert_eq!(book.claims.len(), MAX_CLAIMS_PER_DEVICE + 1);
        assert_eq!(
            [GID, MAC].map(|own| holder_in(&book, own)),
            [Some(1), Some(2)]
        );
        book.remove(1);
        book.remove(2);
        assert!(book.claims.is_empty() && book.by_device.is_empty());
    }
}
