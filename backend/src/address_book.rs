//! Which device holds a MAC or a GID, where several of one network claim it.
//!
//! A message goes to the device that holds the MAC which its sender resolved. Only where no device
//! holds that MAC, as behind a router, does it go to the holder of its GID. Either way the device
//! must have the GID bound. `docs/security.md` has the reasons.

use std::collections::{HashMap, VecDeque};
use std::fmt;

use pvrdma_ring::abi::{Gid, Mac};
use serde::{Deserialize, Serialize};

/// Twice what a device can have in use: a MAC with each of its GIDs.
pub(crate) const MAX_CLAIMS_PER_DEVICE: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    Gid(Gid),
    Mac(Mac),
}

impl Address {
    pub fn gid(self) -> Option<Gid> {
        match self {
            Self::Gid(gid) => Some(gid),
            Self::Mac(_) => None,
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gid(gid) => gid.fmt(f),
            Self::Mac(mac) => f.write_str(&mac.map(|byte| format!("{byte:02x}")).join(":")),
        }
    }
}

/// Where a sender aims: a GID, and the MAC that the sender's kernel resolved it to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Destination {
    pub gid: Gid,
    pub mac: Mac,
}

impl From<&pvrdma_ring::abi::Path> for Destination {
    #[inline]
    fn from(path: &pvrdma_ring::abi::Path) -> Self {
        let (gid, mac) = (path.dgid, path.dmac);
        Self { gid, mac }
    }
}

impl From<&pvrdma_ring::abi::AddressVector> for Destination {
    #[inline]
    fn from(address: &pvrdma_ring::abi::AddressVector) -> Self {
        let (gid, mac) = (address.dgid, address.dmac);
        Self { gid, mac }
    }
}

/// What a device says of its addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressChange {
    /// It uses the address. `is_granted` if the operator's `mac=` or `addresses=` names it.
    Claim { address: Address, is_granted: bool },
    /// It has stopped using the address for now, as in a reboot, and nobody else is to get it.
    Suspend(Address),
    /// The guest has given the address up. Others may have it until this device claims it again.
    Release(Address),
    /// The VM is off, and may start again on another device. Its MACs may follow it there.
    VmmLeft,
    /// The operator has changed its addresses or removed it, so those that are not in use are no longer its own.
    ForgetUnused,
}

/// An address that a device uses, and that another device uses or holds too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Clash {
    pub address: String,
    /// The other devices, by name.
    pub others: Vec<String>,
    /// The device that gets a MAC's traffic, or a GID's from behind a router.
    pub holder: Option<String>,
}

impl fmt::Display for Clash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} is also claimed by {}",
            self.address,
            self.others.join(", ")
        )?;
        match &self.holder {
            Some(holder) => write!(f, "; {holder} holds it"),
            None => Ok(()),
        }
    }
}

/// Names a device within its daemon.
pub(crate) type DeviceId = u32;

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
pub(crate) struct AddressBook {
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

    /// The GIDs that `device` may send from.
    pub fn sources(&self, device: DeviceId) -> Vec<Gid> {
        let gids = self.used_by(device).filter_map(Address::gid);
        gids.filter(|&gid| self.may_send_as(device, gid)).collect()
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

/// The rules of delivery, over any record of who holds and uses which address of a network.
pub(crate) trait Holdings {
    type Device: Copy + PartialEq;

    fn holder(&self, address: Address) -> Option<Self::Device>;

    fn has_bound(&self, device: Self::Device, gid: Gid) -> bool;

    fn holds_a_mac(&self, device: Self::Device) -> bool;

    fn recipient(&self, Destination { gid, mac }: Destination) -> Option<Self::Device> {
        let holder = (self.holder(Address::Mac(mac))).or_else(|| self.holder(Address::Gid(gid)));
        holder.filter(|&device| self.has_bound(device, gid))
    }

    /// A device may send from a GID at which some answer could reach it.
    fn may_send_as(&self, device: Self::Device, gid: Gid) -> bool {
        self.has_bound(device, gid)
            && (self.holder(Address::Gid(gid)) == Some(device) || self.holds_a_mac(device))
    }
}

impl Holdings for AddressBook {
    type Device = DeviceId;

    fn holder(&self, address: Address) -> Option<DeviceId> {
        self.holder(address)
    }

    fn has_bound(&self, device: DeviceId, gid: Gid) -> bool {
        self.is_used_by(device, Address::Gid(gid))
    }

    fn holds_a_mac(&self, device: DeviceId) -> bool {
        let mut macs = self
            .claimed_by(device)
            .filter(|own| matches!(own, Address::Mac(_)));
        macs.any(|mac| self.holder(mac) == Some(device))
    }
}

impl Clash {
    pub(crate) fn log(&self, device: &str) {
        log::warn!(target: device, "address clash: {self}");
    }

    /// The clash of `device` over an address that it uses, if there is one.
    pub(crate) fn find<D: Copy + PartialEq>(
        (device, address): (D, Address),
        users: impl Iterator<Item = D>,
        holder: Option<D>,
        name_of: impl Fn(D) -> String,
    ) -> Option<Self> {
        let mut others = Vec::from_iter(users);
        others.extend(holder.filter(|holder| !others.contains(holder)));
        others.retain(|&other| other != device);
        (!others.is_empty()).then(|| Self {
            address: address.to_string(),
            others: others.into_iter().map(&name_of).collect(),
            holder: holder.map(name_of),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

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
