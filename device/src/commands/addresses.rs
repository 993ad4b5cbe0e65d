//! The GID table and the link's state, and the addresses that follow from them for the backend.

use pvrdma_ring::abi::command::{CreateBind, DestroyBind, NO_VLAN};
use pvrdma_ring::abi::{Gid, Mac};

use crate::address::{Address, AddressChange};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::objects::GidEntry;

/// Why a GID has gone out of use.
#[derive(Clone, Copy)]
enum Absence {
    /// The guest has removed it.
    Removed,
    /// The guest was reset, or its NIC is down.
    Temporary,
}

fn gid_index(index: u32) -> Result<usize> {
    u8::try_from(index)
        .map(usize::from)
        .map_err(|_| Error::NoSuch("GID index", index))
}

fn is_unicast(mac: &Mac) -> bool {
    *mac != Mac::default() && mac[0] & 1 == 0
}

impl Device {
    /// `mac` is that of the interface which has the address, if the driver says.
    pub(super) fn bind(&mut self, request: CreateBind, mac: Option<Mac>) -> Result<()> {
        let (index, gid) = (gid_index(request.index)?, request.gid);
        if request.gid_type != self.objects.gid_type {
            return Err(Error::Unsupported("this type of GID"));
        }
        if gid == Gid::default() {
            return Err(Error::Invalid("the GID is zero"));
        }
        // One that was forbidden after its binding must work again if it is allowed again.
        if !self.policy.addresses.contains(gid) && !self.objects.is_restoring {
            return Err(Error::Forbidden(gid, "addresses"));
        }
        self.objects.gids[index] = Some(GidEntry {
            gid,
            mac: mac.or(gid.mac()).filter(is_unicast),
            vlan: (request.vlan < NO_VLAN).then_some(request.vlan as u16),
        });
        self.update_claims(Absence::Removed);
        Ok(())
    }

    pub(super) fn unbind(&mut self, request: DestroyBind) -> Result<()> {
        let bound = self.objects.gids[gid_index(request.index)?].take();
        bound.ok_or(Error::NoSuch("GID at index", request.index))?;
        self.update_claims(Absence::Removed);
        Ok(())
    }

    /// A driver that says nothing of its link has one that is up.
    pub(crate) fn reset_addresses(&mut self) {
        self.objects.gids.fill(None);
        self.objects.is_link_up = true;
        self.update_claims(Absence::Temporary);
    }

    pub(crate) fn set_link(&mut self, is_up: bool) {
        let was_up = std::mem::replace(&mut self.objects.is_link_up, is_up);
        self.update_claims(Absence::Temporary);
        if was_up && !is_up {
            self.backend.link_went_down(&mut self.objects);
        }
    }

    /// The policy has other addresses or another MAC now.
    pub(crate) fn follow_address_policy(&mut self) {
        self.update_claims(Absence::Removed);
        self.backend.change_address(AddressChange::ForgetUnused);
    }

    /// A GID that the operator has forbidden since stays in the guest's table, and does nothing.
    pub(crate) fn permitted_gids(&self) -> impl Iterator<Item = &GidEntry> {
        let entries = self.objects.gids.iter().flatten();
        entries.filter(|entry| self.policy.addresses.contains(entry.gid))
    }

    /// In the order of the table.
    fn addresses_in_use(&self) -> Vec<(Address, bool)> {
        let named_mac = self.policy.mac.filter(is_unicast);
        let mut addresses = Vec::from_iter(named_mac.map(|mac| (Address::Mac(mac), true)));
        for entry in self.permitted_gids().filter(|_| self.objects.is_link_up) {
            // The operator's word leaves the guest no say, so it cannot pose as a router either.
            let reported = entry.mac.filter(|_| named_mac.is_none());
            addresses.extend(reported.map(|mac| (Address::Mac(mac), false)));
            addresses.push((
                Address::Gid(entry.gid),
                self.policy.addresses.names(entry.gid),
            ));
        }
        addresses
    }

    fn update_claims(&mut self, absence: Absence) {
        let in_use = self.addresses_in_use();
        let mut claims = std::mem::replace(&mut self.claims, in_use.iter().copied().collect());
        for &address in claims.keys().filter(|old| !self.claims.contains_key(old)) {
            self.backend.change_address(match (address, absence) {
                (Address::Gid(_), Absence::Removed) => AddressChange::Release(address),
                // A guest that shuts down removes its GIDs, and must find its MAC when it is back.
                _ => AddressChange::Suspend(address),
            });
        }
        for (address, is_granted) in in_use {
            if claims.insert(address, is_granted) != Some(is_granted) {
                (self.backend).change_address(AddressChange::Claim {
                    address,
                    is_granted,
                });
            }
        }
    }
}
