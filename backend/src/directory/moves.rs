//! Guests that move to another device, and those that come back after their daemon has ended.

use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use pvrdma_device::{Address, Destination, Token};
use serde::{Deserialize, Serialize};
use snow::params::HashChoice;
use snow::resolvers::{CryptoResolver, DefaultResolver};

use super::GuestTable;
use super::claim::{Claim, Use};
use super::guests::Guest;
use super::lookup::{Directory, Owner, State};
use super::peers::PeerId;

/// How long hang-ups are remembered, and how many.
const LONGEST_MEMORY: Duration = Duration::from_secs(3600);
const MOST_HANG_UPS: usize = 256;
/// More than the usual pause limit.
const RECENT: Duration = Duration::from_secs(60);

/// The guest that a claim is for, wherever that has been.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tenant {
    /// A hash of its token, since whoever knows that can take its addresses.
    id: [u8; 16],
    epoch: u64,
}

impl From<Token> for Tenant {
    fn from(token: Token) -> Self {
        let hash = DefaultResolver.resolve_hash(&HashChoice::Blake2s);
        let (mut hash, mut digest) = (hash.expect("the link's handshake has it too"), [0; 32]);
        hash.input(&token.secret);
        hash.result(&mut digest);
        Self {
            id: std::array::from_fn(|index| digest[index]),
            epoch: token.epoch,
        }
    }
}

impl Claim {
    pub(super) fn is_for_the_guest_of(&self, other: &Self) -> bool {
        self.tenant
            .zip(other.tenant)
            .is_some_and(|(a, b)| a.id == b.id)
    }
}

/// Leaves one claim of each guest: that of the device which has it now, in the place of its first.
/// So the device that it has left, or that runs an older snapshot of it, has none.
pub(super) fn follow_guests<T: Copy>(claims: &mut Vec<(T, Claim)>) {
    let rank = |claim: &Claim| {
        let epoch = claim.tenant.map(|tenant| tenant.epoch);
        (claim.usage == Use::Active, epoch, claim.last)
    };
    for (claimant, claim) in std::mem::take(claims) {
        match claims
            .iter_mut()
            .find(|(_, kept)| kept.is_for_the_guest_of(&claim))
        {
            Some(kept) => {
                let is_granted = kept.1.is_granted || claim.is_granted;
                if rank(&claim) > rank(&kept.1) {
                    *kept = (claimant, claim);
                }
                kept.1.is_granted = is_granted;
            }
            None => claims.push((claimant, claim)),
        }
    }
}

/// A daemon has closed its link, so its host is alive, and a new one may restore its guests. Or a
/// VMM has closed its socket in a migration, and another may restore its guest.
pub(super) struct HangUp {
    time: Instant,
    /// The GIDs of those guests that save their state, each with its network.
    addresses: HashSet<(String, Address)>,
}

fn restorable(guest: &Guest, address: Address) -> Option<(String, Address)> {
    let claim = &guest.claims[&address];
    (address.gid().is_some() && claim.usage == Use::Active && claim.tenant.is_some())
        .then(|| (guest.network.clone(), address))
}

fn all_restorable(table: &GuestTable) -> HashSet<(String, Address)> {
    let addresses = table.claimed().flat_map(|address| {
        (table.claims_on(address)).filter_map(move |(_, guest)| restorable(guest, address))
    });
    addresses.collect()
}

impl Directory {
    /// `listed` is about to replace what etcd has of a peer. Only a link tells a guest that migrates
    /// from one that is shut down, so without one, all that have gone are awaited.
    pub(crate) fn note_unlisted_guests(&self, id: PeerId, listed: &GuestTable, time: Instant) {
        let mut state = self.write();
        let Some(peer) = state.peers.get(&id).filter(|peer| peer.linked.is_none()) else {
            return;
        };
        let addresses = &all_restorable(&peer.listed) - &all_restorable(listed);
        // A fleet that shuts many guests down must not push out the hang-ups that were seen.
        let recent = (state.hang_ups.iter()).filter(|it| time < it.time + RECENT);
        if recent.count() < MOST_HANG_UPS / 2 {
            state.remember(HangUp { time, addresses });
        }
    }

    /// The peer's host is alive, and no daemon listens there. Where only etcd has told of its
    /// guests, no link has hung up, so this is how they come to be awaited.
    pub fn note_refusal(&self, id: PeerId, time: Instant) {
        let is_news = (self.read().peers.get(&id))
            .is_some_and(|peer| peer.linked.is_none() && !peer.has_refused.swap(true, Relaxed));
        if is_news {
            self.note_hang_up(id, time);
        }
    }

    pub(crate) fn note_hang_up(&self, id: PeerId, time: Instant) {
        let mut state = self.write();
        let Some(table) = state.peers.get(&id).map(|peer| peer.table()) else {
            return;
        };
        let addresses = all_restorable(table);
        state.remember(HangUp { time, addresses });
    }
}

impl State {
    pub(super) fn note_departure(&mut self, owner: Owner, time: Instant) {
        if let Some(guest) = self.guest(owner) {
            let claimed = guest.claims.keys();
            let addresses = claimed.filter_map(|&it| restorable(guest, it)).collect();
            self.remember(HangUp { time, addresses });
        }
    }

    fn remember(&mut self, new: HangUp) {
        // Those of earlier hang-ups stay, for guests that were not back yet.
        self.hang_ups.retain(|old| {
            new.time - old.time < LONGEST_MEMORY && !old.addresses.is_subset(&new.addresses)
        });
        if !new.addresses.is_empty() {
            let oldest = self.hang_ups.len().saturating_sub(MOST_HANG_UPS - 1);
            self.hang_ups.drain(..oldest);
            self.hang_ups.push(new);
        }
    }

    /// When a daemon or a VMM last hung up that had the guest at `destination`.
    pub fn hung_up(&self, network: &str, destination: Destination) -> Option<Instant> {
        self.hang_ups.first()?;
        let key = (network.to_owned(), Address::Gid(destination.gid));
        let latest = self.hang_ups.iter().rfind(|it| it.addresses.contains(&key));
        latest.map(|it| it.time)
    }
}
