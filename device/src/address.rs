//! GIDs and MACs: those that an operator allows, those that a device uses, and a sender's aim.

use std::fmt;
use std::sync::Arc;

use ipnet::IpNet;
use pvrdma_ring::abi::{Gid, Mac};
use serde::{Deserialize, Serialize};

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, derive_more::Display)]
pub enum Address {
    Gid(Gid),
    #[display("{}", _0.map(|byte| format!("{byte:02x}")).join(":"))]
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

/// Where a sender aims: a GID, and the MAC that the sender's kernel resolved it to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Destination {
    pub gid: Gid,
    pub mac: Mac,
}

/// How a guest shows that it is the one that has left another device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    /// Only the guest and its devices know it.
    pub secret: [u8; 16],
    /// How often it has been restored.
    pub epoch: u64,
}

/// What a device says of its addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressChange {
    /// The addresses that it uses, now and later, are for the guest with this token.
    Identify(Option<Token>),
    /// It uses the address. `is_granted` if the operator's `mac=` or `addresses=` names it.
    Claim { address: Address, is_granted: bool },
    /// It has stopped using the address for now, as in a reboot, and nobody else is to get it.
    Suspend(Address),
    /// The guest has given the address up. Others may have it until this device claims it again.
    Release(Address),
    /// The guest is on its way to another device, and its peers are to wait for it.
    Departing,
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
