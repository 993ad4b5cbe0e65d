//! The guests of one daemon, with their GIDs and QP numbers.

use std::collections::HashMap;

use pvrdma_ring::abi::Gid;

use super::message::{Change, GuestId};

// What a peer may announce: more than a daemon serves, and some tens of megabytes at most.
const MAX_GUESTS: usize = 4096;
const MAX_GIDS_PER_GUEST: usize = 256;
const MAX_QPS: usize = 1 << 20;
const MAX_NETWORK_BYTES: usize = 64;

pub(super) struct Guest {
    pub network: String,
    /// The GID that its host QPs send from.
    pub host: Gid,
    gids: Vec<Gid>,
}

struct Qp {
    guest: GuestId,
    source: Option<Gid>,
}

struct Claim {
    guest: GuestId,
    serial: u64,
}

#[derive(Default)]
pub(super) struct Table {
    guests: HashMap<GuestId, Guest>,
    /// Within a network, the first claim on a GID owns it.
    claims: HashMap<Gid, Vec<Claim>>,
    claims_made: u64,
    qps: HashMap<u32, Qp>,
}

impl Table {
    /// A change to a guest that has not joined, or to another guest's QP, does nothing.
    pub fn apply(&mut self, id: GuestId, change: Change) {
        let Some(guest) = self.guests.get_mut(&id) else {
            if let Change::Join { network, host } = change {
                let gids = Vec::new();
                let guest = Guest {
                    network,
                    host,
                    gids,
                };
                self.guests.insert(id, guest);
            }
            return;
        };
        match change {
            Change::Leave => {
                for gid in std::mem::take(&mut guest.gids) {
                    self.withdraw_claim(id, gid);
                }
                self.qps.retain(|_, qp| qp.guest != id);
                self.guests.remove(&id);
            }
            Change::Claim(gid) if !guest.gids.contains(&gid) => {
                guest.gids.push(gid);
                self.claims_made += 1;
                let (guest, serial) = (id, self.claims_made);
                self.claims
                    .entry(gid)
                    .or_default()
                    .push(Claim { guest, serial });
            }
            Change::Release(gid) => {
                guest.gids.retain(|&own| own != gid);
                self.withdraw_claim(id, gid);
            }
            Change::AddQp(number) => {
                let (guest, source) = (id, None);
                self.qps.insert(number, Qp { guest, source });
            }
            Change::RemoveQp(number) if self.has_qp(id, number) => {
                self.qps.remove(&number);
            }
            Change::SetSource(number, gid) if self.has_qp(id, number) => {
                let (guest, source) = (id, Some(gid));
                self.qps.insert(number, Qp { guest, source });
            }
            _ => {}
        }
    }

    /// Like [`Self::apply`], unless the table would grow too large. The error names the excess.
    pub fn apply_bounded(&mut self, id: GuestId, change: Change) -> Result<(), &'static str> {
        let gids = self.guest(id).map_or(0, |guest| guest.gids.len());
        match &change {
            Change::Join { .. } if self.guests.len() >= MAX_GUESTS => Err("too many guests"),
            Change::Join { network, .. } if network.len() > MAX_NETWORK_BYTES => {
                Err("too long a network name")
            }
            Change::Claim(_) if gids >= MAX_GIDS_PER_GUEST => Err("too many GIDs"),
            Change::AddQp(_) if self.qps.len() >= MAX_QPS => Err("too many QPs"),
            _ => {
                self.apply(id, change);
                Ok(())
            }
        }
    }

    /// The changes that make a table with the same answers as this one.
    pub fn history(&self) -> impl Iterator<Item = (GuestId, Change)> {
        let joins = self.guests.iter().map(|(&id, guest)| {
            let (network, host) = (guest.network.clone(), guest.host);
            (id, Change::Join { network, host })
        });
        // The order of a guest's GIDs and that of a GID's claimants both count.
        let mut claims = Vec::new();
        for (&gid, claimants) in &self.claims {
            claims.extend(
                claimants
                    .iter()
                    .map(|claim| (claim.serial, claim.guest, gid)),
            );
        }
        claims.sort_unstable_by_key(|&(serial, ..)| serial);
        let claims = claims
            .into_iter()
            .map(|(_, id, gid)| (id, Change::Claim(gid)));
        let qps = self.qps.iter().flat_map(|(&number, qp)| {
            let source = qp.source.map(|gid| Change::SetSource(number, gid));
            let changes = [Change::AddQp(number)].into_iter().chain(source);
            changes.map(|change| (qp.guest, change))
        });
        joins.chain(claims).chain(qps)
    }

    fn withdraw_claim(&mut self, id: GuestId, gid: Gid) {
        if let Some(claimants) = self.claims.get_mut(&gid) {
            claimants.retain(|claim| claim.guest != id);
            if claimants.is_empty() {
                self.claims.remove(&gid);
            }
        }
    }

    pub fn guest(&self, id: GuestId) -> Option<&Guest> {
        self.guests.get(&id)
    }

    pub fn owner(&self, network: &str, gid: Gid) -> Option<GuestId> {
        let mut claimants = self.claims.get(&gid)?.iter().map(|claim| claim.guest);
        claimants.find(|id| self.guests[id].network == network)
    }

    pub fn has_qp(&self, id: GuestId, number: u32) -> bool {
        self.qps.get(&number).is_some_and(|qp| qp.guest == id)
    }

    pub fn has_host(&self, host: Gid) -> bool {
        self.guests.values().any(|guest| guest.host == host)
    }

    /// The guest that has this QP on `host`, and the GID that the QP sends as.
    pub fn sender(&self, host: Gid, number: u32) -> Option<(GuestId, Option<Gid>)> {
        let qp = self.qps.get(&number)?;
        let guest = &self.guests[&qp.guest];
        let usual = || {
            let ipv4 = guest.gids.iter().find(|gid| gid.ip().is_ipv4());
            ipv4.or(guest.gids.first()).copied()
        };
        (guest.host == host).then(|| (qp.guest, qp.source.or_else(usual)))
    }
}
