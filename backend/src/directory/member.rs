//! One device's view of the directory.

use std::cell::RefCell;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::Instant;

use pvrdma_device::{Address, AddressChange, AddressSet, Clash, Destination, Path};
use pvrdma_ring::abi::Gid;

use super::answer_cache::AnswerCache;
use super::groups::Audience;
use super::inbox::Inbox;
use super::lookup::{Directory, FarEnd, Owner, Route, Source};
use super::message::{Change, Datagram, GuestId, Partner};
use super::peers::PeerId;
use super::postbox::Postbox;
use crate::lock::DeviceLock;
use crate::shared_device::Attachment;

/// A guest in the directory, which it leaves when dropped.
///
/// While the directory does not change, a repeated question takes no lock.
pub struct Member {
    directory: Arc<Directory>,
    id: GuestId,
    network: String,
    inbox: Arc<Inbox>,
    answers: Answers,
    /// Takes what is for the QP1 of no guest, and says whether it did.
    outlet: Option<Box<dyn Fn(Datagram) -> bool + Send>>,
}

/// They hold devices alive, so they are dropped whenever this one's addresses change, as in a reset.
#[derive(Default)]
struct Answers {
    /// That of the directory.
    version: u64,
    own_sources: Vec<Gid>,
    /// None unless it has an address to send from.
    own_device: Option<Arc<DeviceLock>>,
    recipients: AnswerCache<Destination, Option<Arc<DeviceLock>>>,
    remote_recipients: AnswerCache<Destination, Option<PeerId>>,
    hang_ups: AnswerCache<Destination, Option<Instant>>,
    is_reached_at: RefCell<AnswerCache<Destination, bool>>,
    /// By address and QP number.
    routes: AnswerCache<(Destination, u32), Route>,
    /// By those, and the number of the QP that asks.
    partners: AnswerCache<(Destination, u32, u32), Option<bool>>,
    sources: AnswerCache<(Gid, u32), Source>,
    /// By group, for a sender with this reach.
    audiences: (AddressSet, AnswerCache<Gid, Arc<Audience>>),
}

/// The device of this daemon that a destination leads to.
pub(crate) enum Recipient<'a> {
    Own,
    Other {
        own: &'a DeviceLock,
        peer: &'a DeviceLock,
    },
}

impl Member {
    /// Adds a device whose host QPs, if it has any, send from `host`.
    pub(crate) fn attach(directory: &Arc<Directory>, attachment: Attachment, host: Gid) -> Self {
        let (identity, wake_list) = (attachment.identity, attachment.wake_list);
        let inbox = Inbox::new(identity.name, attachment.device, move || {
            wake_list.wake_gsi()
        });
        Self::new(directory, inbox, &identity.network, host)
    }

    /// Adds a guest that has no device, and only looks things up and exchanges datagrams.
    pub fn join(directory: &Arc<Directory>, name: Arc<str>, network: &str, host: Gid) -> Self {
        Self::new(
            directory,
            Inbox::new(name, Weak::new(), || {}),
            network,
            host,
        )
    }

    fn new(directory: &Arc<Directory>, inbox: Inbox, network: &str, host: Gid) -> Self {
        let inbox = Arc::new(inbox);
        Self {
            directory: directory.clone(),
            id: directory.add(inbox.clone(), network, host),
            network: network.into(),
            inbox,
            answers: Answers::default(),
            outlet: None,
        }
    }

    /// What peers know this guest by.
    pub fn id(&self) -> GuestId {
        self.id
    }

    pub fn change_address(&mut self, change: AddressChange) {
        self.answers = Answers::default();
        self.directory
            .change_address(self.id, &self.network, change);
        if let AddressChange::Claim { address, .. } = change
            && let Some(clash) = self
                .directory
                .read()
                .network(&self.network)
                .clash(self.id, address)
        {
            log::warn!(target: &self.inbox.name, "address clash: {clash}");
        }
    }

    pub fn clashes(&self) -> Vec<Clash> {
        let state = self.directory.read();
        let network = state.network(&self.network);
        let used = network.used_by(self.id);
        used.filter_map(|address| network.clash(self.id, address))
            .collect()
    }

    pub fn change_group(&mut self, group: Gid, is_member: bool) {
        let change = Change::InGroup(group, is_member);
        self.directory.change(self.id, change);
    }

    /// Who gets what this guest sends to a multicast group.
    pub fn audience(&mut self, group: Gid, reach: &AddressSet) -> Arc<Audience> {
        self.keep_up();
        if self.answers.audiences.0 != *reach {
            self.answers.audiences = (reach.clone(), AnswerCache::default());
        }
        let ask = || {
            let state = self.directory.read();
            Arc::new(state.network(&self.network).audience(group, reach))
        };
        self.answers.audiences.1.get(group, ask).clone()
    }

    /// None unless it has an address to send from, as of the last look-up.
    pub(crate) fn own_device(&self) -> Option<&DeviceLock> {
        self.answers.own_device.as_deref()
    }

    /// Announces a host QP that was just made.
    pub fn add_qp(&self, number: u32) {
        self.directory.change(self.id, Change::AddQp(number));
    }

    /// Withdraws a host QP. This comes before its destruction, which frees the number for others.
    pub fn remove_qp(&self, number: u32) {
        self.directory.change(self.id, Change::RemoveQp(number));
    }

    /// Says which QP alone may send to a host QP.
    pub fn set_partner(&self, number: u32, far_end: Option<(Destination, u32)>) {
        let partner = far_end.map(|(Destination { gid, mac }, qp)| Partner { gid, mac, qp });
        (self.directory).change(self.id, Change::Connect(number, partner));
    }

    /// Whether the host QP at `destination` is connected to `own_qp`. None if no guest is there.
    #[inline]
    pub fn is_partner(&mut self, destination: Destination, qp: u32, own_qp: u32) -> Option<bool> {
        self.keep_up();
        let sender = (self.as_owner(), own_qp);
        let ask = || (self.directory.read()).is_partner(&self.network, (destination, qp), sender);
        *self.answers.partners.get((destination, qp, own_qp), ask)
    }

    /// Says that an RC QP will never use the adapter, or that such a QP is gone.
    pub fn set_off_adapter(&self, number: u32, is_off: bool) {
        (self.directory).change(self.id, Change::OffAdapter(number, is_off));
    }

    pub fn lose_adapter(&self) {
        self.directory.change(self.id, Change::LostAdapter);
    }

    /// None if `destination` leads nowhere. This takes the directory's lock.
    pub fn far_end(&self, destination: Destination, qp: u32) -> Option<FarEnd> {
        (self.directory.read()).far_end(&self.network, destination, qp)
    }

    /// Says which GID a UD QP sends as from now on. At first it is the guest's first IPv4 one.
    pub fn set_source(&self, number: u32, gid: Gid) {
        let change = Change::SetSource(number, gid);
        self.directory.change(self.id, change);
    }

    #[inline]
    pub fn may_send_as(&mut self, gid: Gid) -> bool {
        self.keep_up();
        self.answers.own_sources.contains(&gid)
    }

    #[inline]
    pub fn route(&mut self, destination: Destination, qp: u32) -> Route {
        self.keep_up();
        let ask = || self.directory.read().route(&self.network, destination, qp);
        *self.answers.routes.get((destination, qp), ask)
    }

    #[inline]
    pub fn source(&mut self, host: Gid, qp: u32) -> Source {
        self.keep_up();
        let ask = || self.directory.read().source(&self.network, host, qp);
        *self.answers.sources.get((host, qp), ask)
    }

    /// Finds the [`Self::recipient`] of `destination`.
    #[inline]
    pub(crate) fn look_up(&mut self, destination: Destination) {
        self.keep_up();
        if self.answers.own_device.is_some() {
            let ask = || {
                let state = self.directory.read();
                state
                    .device_of(state.network(&self.network).recipient(destination)?)?
                    .upgrade()
            };
            self.answers.recipients.get(destination, ask);
        }
    }

    /// The peer that has the guest which `destination` leads to, unless that is no peer's, or this
    /// guest has no address to send from.
    #[inline]
    pub fn remote_recipient(&mut self, destination: Destination) -> Option<PeerId> {
        self.keep_up();
        self.answers.own_sources.first()?;
        let ask = || {
            let state = self.directory.read();
            let peer = state.network(&self.network).recipient(destination)?.peer;
            peer.inspect(|&peer| state.demand(peer))
        };
        *self.answers.remote_recipients.get(destination, ask)
    }

    /// How this guest reaches `destination` without an adapter. This takes the directory's lock.
    pub fn path(&self, destination: Destination) -> Option<(Path, Option<IpAddr>)> {
        let recipient = self
            .directory
            .read()
            .network(&self.network)
            .recipient(destination)?;
        let over_tcp = |peer| {
            (
                Path::Tcp,
                self.directory.peer_address(peer).map(|it| it.ip()),
            )
        };
        Some(recipient.peer.map_or((Path::Local, None), over_tcp))
    }

    /// Where the destination that was last looked up leads.
    #[inline]
    pub(crate) fn recipient(&self) -> Option<Recipient<'_>> {
        let own = self.answers.own_device.as_ref()?;
        let peer = self.answers.recipients.latest()?.as_ref()?;
        Some(match Arc::ptr_eq(own, peer) {
            true => Recipient::Own,
            false => Recipient::Other { own, peer },
        })
    }

    /// When the daemon of the guest at `destination` last ended, as of the last look-up.
    #[inline]
    pub(crate) fn host_hung_up(&mut self, destination: Destination) -> Option<Instant> {
        let ask = || self.directory.read().hung_up(&self.network, destination);
        *self.answers.hang_ups.get(destination, ask)
    }

    /// Whether a peer that aims at `destination` reaches this guest, as of the last look-up.
    #[inline]
    pub(crate) fn is_reached_at(&self, destination: Destination) -> bool {
        let ask = || {
            self.directory
                .read()
                .network(&self.network)
                .recipient(destination)
                == Some(self.as_owner())
        };
        *self
            .answers
            .is_reached_at
            .borrow_mut()
            .get(destination, ask)
    }

    /// Whether the guests of some daemon send from `gid`. This takes the directory's lock.
    pub fn is_host(&self, gid: Gid) -> bool {
        self.directory.read().is_host(gid)
    }

    /// Sends to the QP1 at its destination. Returns false if the datagram was dropped.
    pub fn send_datagram(&self, datagram: Datagram) -> bool {
        let (state, own) = (self.directory.read(), self.as_owner());
        let network = state.network(&self.network);
        let (gid, mac) = (datagram.destination, datagram.destination_mac);
        match &self.outlet {
            Some(outlet) if network.recipient(Destination { gid, mac }).is_none() => {
                network.may_send_as(own, datagram.source) && outlet(datagram)
            }
            _ => state.forward(own, datagram),
        }
    }

    pub(crate) fn set_outlet(&mut self, outlet: impl Fn(Datagram) -> bool + Send + 'static) {
        self.outlet = Some(Box::new(outlet));
    }

    pub(crate) fn postbox(&self) -> Postbox {
        Postbox {
            directory: self.directory.clone(),
            id: self.id,
            inbox: self.inbox.clone(),
        }
    }

    /// Has the datagram that was last taken come first again.
    pub(crate) fn put_back(&self, datagram: Datagram) {
        self.inbox.datagrams.lock().put_back(datagram);
    }

    pub fn take_datagram(&self) -> Option<Datagram> {
        self.inbox.datagrams.lock().pop()
    }

    fn as_owner(&self) -> Owner {
        let (peer, id) = (None, self.id);
        Owner { peer, id }
    }

    #[inline]
    fn keep_up(&mut self) {
        if self.answers.version != self.directory.version() {
            self.refresh();
        }
    }

    #[cold]
    fn refresh(&mut self) {
        // The old answers may be all that is left of a device, which then takes the lock to leave.
        self.answers = Answers::default();
        let (state, own) = (self.directory.read(), self.as_owner());
        let (network, answers) = (state.network(&self.network), &mut self.answers);
        let bound = network.used_by(self.id).filter_map(Address::gid);
        answers
            .own_sources
            .extend(bound.filter(|&gid| network.may_send_as(own, gid)));
        answers.own_device =
            (self.inbox.device.upgrade()).filter(|_| !answers.own_sources.is_empty());
        answers.version = self.directory.version();
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.directory.leave(self.id, &self.network);
    }
}
