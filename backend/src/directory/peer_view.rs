//! The directory as it bears on what one peer's guests send.

use std::sync::{Arc, Weak};

use pvrdma_device::Destination;
use pvrdma_ring::abi::Gid;

use super::answer_cache::AnswerCache;
use super::lookup::{Directory, Network, Owner, State};
use super::message::GuestId;
use super::peers::PeerId;
use crate::lock::DeviceLock;

/// While the directory does not change, a repeated question takes no lock. A guest that the peer
/// has not announced reaches nobody.
pub(crate) struct PeerView {
    directory: Arc<Directory>,
    peer: PeerId,
    answers: Answers,
}

#[derive(Default)]
struct Answers {
    /// That of the directory.
    version: u64,
    recipients: AnswerCache<(GuestId, Destination), Option<Weak<DeviceLock>>>,
    neighbours: AnswerCache<(GuestId, GuestId), Option<Weak<DeviceLock>>>,
    own_devices: AnswerCache<GuestId, Option<Weak<DeviceLock>>>,
    leads_to: AnswerCache<(GuestId, Destination), bool>,
    may_send_as: AnswerCache<(GuestId, Gid), bool>,
}

/// Asks about the network of a peer's guest, if there is such a guest.
fn in_network<T>(
    directory: &Directory,
    guest: Owner,
    ask: impl FnOnce(&State, Network<'_>) -> Option<T>,
) -> Option<T> {
    let state = directory.read();
    ask(&state, state.network(&state.guest(guest)?.network))
}

impl PeerView {
    pub fn new(directory: Arc<Directory>, peer: PeerId) -> Self {
        let answers = Answers::default();
        Self {
            directory,
            peer,
            answers,
        }
    }

    /// The device of this daemon that `destination` leads to, in the network of the peer's `sender`.
    #[inline]
    pub fn recipient(
        &mut self,
        sender: GuestId,
        destination: Destination,
    ) -> Option<Arc<DeviceLock>> {
        let guest = self.keep_up(sender);
        let find =
            |state: &State, network: Network<'_>| state.device_of(network.recipient(destination)?);
        let ask = || in_network(&self.directory, guest, find);
        (self
            .answers
            .recipients
            .get((sender, destination), ask)
            .as_ref())?
        .upgrade()
    }

    /// This daemon's device `id`, if it is in the network of the peer's `sender`.
    pub fn neighbour(&mut self, sender: GuestId, id: GuestId) -> Option<Arc<DeviceLock>> {
        let (guest, own) = (self.keep_up(sender), Owner { peer: None, id });
        let find =
            |state: &State, network: Network<'_>| network.guest(own).and(state.device_of(own));
        let ask = || in_network(&self.directory, guest, find);
        (self.answers.neighbours.get((sender, id), ask).as_ref())?.upgrade()
    }

    #[inline]
    pub fn own_device(&mut self, id: GuestId) -> Option<Arc<DeviceLock>> {
        self.keep_up(id);
        let ask = || self.directory.read().device_of(Owner { peer: None, id });
        self.answers.own_devices.get(id, ask).as_ref()?.upgrade()
    }

    /// Whether what a guest of its network sends to `destination` reaches the peer's `sender`.
    #[inline]
    pub fn leads_to(&mut self, sender: GuestId, destination: Destination) -> bool {
        let guest = self.keep_up(sender);
        let ask = || {
            in_network(&self.directory, guest, |_, network| {
                network.recipient(destination)
            }) == Some(guest)
        };
        *self.answers.leads_to.get((sender, destination), ask)
    }

    #[inline]
    pub fn may_send_as(&mut self, sender: GuestId, source: Gid) -> bool {
        let guest = self.keep_up(sender);
        let ask = || {
            in_network(&self.directory, guest, |_, network| {
                Some(network.may_send_as(guest, source))
            }) == Some(true)
        };
        *self.answers.may_send_as.get((sender, source), ask)
    }

    /// Forgets outdated answers, and names the peer's guest `id`.
    #[inline]
    fn keep_up(&mut self, id: GuestId) -> Owner {
        let version = self.directory.version();
        if self.answers.version != version {
            self.answers = Answers {
                version,
                ..Answers::default()
            };
        }
        let peer = Some(self.peer);
        Owner { peer, id }
    }
}
