//! Which device holds a MAC or a GID, where several of one network claim it.

use std::collections::{HashMap, VecDeque};

use pvrdma_device::{Address, AddressChange};

/// Twice what a device can have in use: a MAC with each of its GIDs.
pub(super) const MAX_CLAIMS_PER_DEVICE: usize = 1024;

/// Names a device within its daemon.
pub(super) type DeviceId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Use {
    Active,
    Suspended,
    /// It stands back for claims with a higher serial number than this.
    Yielded(u64),
}

struct Claim {
    device: DeviceId,
    /// Rises with each claim, so the latest has the highest.
    serial: u64,
    is_granted: bool,
    usage: Use,
}

/// The claims of one network.
#[derive(Default)]
pub(super) struct AddressBook {
    /// Each list is in the order in which the devices first claimed the address.
    claims: HashMap<Address, Vec<Claim>>,
    /// Each list has the address of the oldest claim first.
    by_device: HashMap<DeviceId, VecDeque<Address>>,
    last_serial: u64,
}

impl AddressBook {
    /// Returns the addresses whose holder or users may have changed.
    pub fn apply(&mut self, device: DeviceId, change: AddressChange) -> Vec<Address> {
        match change {
            AddressChange::Claim {
                address,
                is_granted,
            } => Vec::from_iter(
                self.claim(device, address, is_granted)
                    .into_iter()
                    .chain([address]),
            ),
            AddressChange::Suspend(address) => self.stop_using(device, address, Use::Suspended),
            AddressChange::Release(address) => self.stop_using(device, address, Use::Yielded(0)),
            AddressChange::VmmLeft => {
                let mut macs = self.unused(device);
                macs.retain(|address| matches!(address, Address::Mac(_)));
                for &mac in &macs {
                    self.stop_using(device, mac, Use::Yielded(self.last_serial));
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
        self.claims.is_empty()
    }

    /// The device has been removed. Returns the addresses that it had claimed.
    pub fn remove(&mut self, device: DeviceId) -> Vec<Address> {
        let addresses = Vec::from(self.by_device.remove(&device).unwrap_or_default());
        addresses
            .iter()
            .for_each(|&address| self.forget(device, address));
        addresses
    }

    /// Returns the address that the device's claims no longer have room for.
    fn claim(&mut self, device: DeviceId, address: Address, is_granted: bool) -> Option<Address> {
        self.last_serial += 1;
        let claim = Claim {
            device,
            serial: self.last_serial,
            is_granted,
            usage: Use::Active,
        };
        if let Some(earlier) = self.claim_mut(device, address) {
            *earlier = claim;
            return None;
        }
        self.claims.entry(address).or_default().push(claim);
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
        if let Some(claim) = self.claim_mut(device, address) {
            claim.usage = usage;
        }
        vec![address]
    }

    fn forget(&mut self, device: DeviceId, address: Address) {
        if let Some(own) = self.by_device.get_mut(&device) {
            own.retain(|&other| other != address);
        }
        if let Some(claims) = self.claims.get_mut(&address) {
            claims.retain(|claim| claim.device != device);
            if claims.is_empty() {
                self.claims.remove(&address);
            }
        }
    }

    fn claim_mut(&mut self, device: DeviceId, address: Address) -> Option<&mut Claim> {
        let mut claims = self.claims.get_mut(&address)?.iter_mut();
        claims.find(|claim| claim.device == device)
    }

    fn claims_on(&self, address: Address) -> impl Iterator<Item = &Claim> {
        self.claims.get(&address).into_iter().flatten()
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

    pub fn users(&self, address: Address) -> impl Iterator<Item = DeviceId> {
        let active = self
            .claims_on(address)
            .filter(|claim| claim.usage == Use::Active);
        active.map(|claim| claim.device)
    }

    pub fn is_used_by(&self, device: DeviceId, address: Address) -> bool {
        self.users(address).any(|user| user == device)
    }

    /// The latest of the granted claims, or else the first of all. It may not be in use now.
    pub fn holder(&self, address: Address) -> Option<DeviceId> {
        let stands = |claim: &&Claim| !matches!(claim.usage, Use::Yielded(_));
        let granted = self
            .claims_on(address)
            .filter(stands)
            .filter(|claim| claim.is_granted);
        if let Some(latest) = granted.max_by_key(|claim| (claim.usage == Use::Active, claim.serial))
        {
            return Some(latest.device);
        }
        let mut least_serial = 0;
        for claim in self.claims_on(address) {
            match claim.usage {
                Use::Yielded(serial) => least_serial = least_serial.max(serial),
                _ if claim.serial > least_serial => return Some(claim.device),
                _ => {}
            }
        }
        None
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

    /// Each step is a device, its change, and who holds `address` afterwards.
    #[track_caller]
    fn expect(address: Address, steps: &[(DeviceId, AddressChange, Option<DeviceId>)]) {
        let mut book = AddressBook::default();
        for (index, &(device, change, holder)) in steps.iter().enumerate() {
            book.apply(device, change);
            assert_eq!(book.holder(address), holder, "after step {index}");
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
        book.apply(1, claim(GID));
        book.apply(2, claim(MAC));
        book.apply(2, Suspend(MAC));
        for number in 0..5000_u32 {
            let address = Address::Gid(IpAddr::from(number.to_be_bytes()).into());
            book.apply(1, claim(address));
            book.apply(1, Suspend(address));
        }
        assert_eq!(book.claims.len(), MAX_CLAIMS_PER_DEVICE + 1);
        assert_eq!([GID, MAC].map(|own| book.holder(own)), [Some(1), Some(2)]);
        book.remove(1);
        book.remove(2);
        assert!(book.claims.is_empty() && book.by_device.is_empty());
    }
}
