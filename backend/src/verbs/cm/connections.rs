//! One guest's connections through the host's connection manager.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pvrdma_ring::abi::{GSI_QPN, Gid};

use super::messages::{FromGuest, Ids, REJECTED_BY_CONSUMER, ToGuest};
use super::{AllTerms, Grant};
use crate::directory::{Datagram, Postbox};
use crate::verbs::host::{CmChannel, CmEvent, CmId, Offer, Terms};

/// One for each QP that a guest can have.
const MOST_CONNECTIONS: usize = pvrdma_device::Limits::DEVICE.qps as usize;
/// About as long as a peer waits before it repeats a request.
const REPEAT_INTERVAL: Duration = Duration::from_secs(4);

#[derive(PartialEq, Eq)]
enum State {
    /// The guest has made this request.
    Requesting(Offer),
    /// The guest has the peer's reply.
    Replied,
    /// The guest has the peer's request.
    Requested,
    /// The guest has replied to that.
    Accepting,
    Established,
    /// The guest has asked to disconnect.
    Disconnecting,
}

struct Connection {
    id: CmId,
    ids: Ids,
    state: State,
    peer: Gid,
    /// The numbers of the two QPs, or 0 while they are not known.
    own_qp: u32,
    peer_qp: u32,
}

pub(super) struct Connections {
    grant: Grant,
    channel: Arc<CmChannel>,
    postbox: Postbox,
    terms: Arc<AllTerms>,
    listeners: Vec<CmId>,
    /// By our id for it.
    all: HashMap<u32, Connection>,
    by_token: HashMap<usize, u32>,
    by_guests_id: HashMap<u32, u32>,
    /// Peers' requests, each with when to repeat it and our id. Some have had their answer.
    requests: VecDeque<(Instant, u32, Datagram)>,
    /// It starts anywhere, since the guest may remember the ids of an earlier daemon.
    last_id: u32,
}

fn rejection(of_request: bool) -> ToGuest<'static> {
    ToGuest::Reject {
        of_request,
        reason: REJECTED_BY_CONSUMER,
        private_data: &[],
    }
}

impl Connections {
    pub fn new(
        grant: Grant,
        channel: Arc<CmChannel>,
        postbox: Postbox,
        terms: Arc<AllTerms>,
    ) -> Self {
        Self {
            grant,
            channel,
            postbox,
            terms,
            listeners: Vec::new(),
            all: HashMap::new(),
            by_token: HashMap::new(),
            by_guests_id: HashMap::new(),
            requests: VecDeque::new(),
            last_id: RandomState::new().hash_one(()) as u32,
        }
    }

    /// The guest's connection manager has started, or has gone with all that it knew.
    pub fn set_present(&mut self, is_present: bool) {
        self.listeners.clear();
        Vec::from_iter(self.all.keys().copied())
            .into_iter()
            .for_each(|ours| self.remove(ours));
        for &port in self.grant.ports.iter().filter(|_| is_present) {
            match self.bind(port).and_then(|id| id.listen().map(|()| id)) {
                Ok(id) => self.listeners.push(id),
                Err(error) => {
                    log::warn!(target: self.postbox.name(), "cannot listen on host port {port}: {error}");
                }
            }
        }
    }

    fn bind(&self, port: u16) -> io::Result<CmId> {
        let address = SocketAddr::new(self.grant.address.ip(), port);
        CmId::bound_to(&self.channel, address, self.grant.traffic_class)
    }

    fn datagram(&self, peer: Gid, ids: Ids, message: ToGuest<'_>) -> Datagram {
        Datagram {
            source: peer,
            destination: self.grant.address,
            source_qp: GSI_QPN,
            hop_limit: u8::MAX,
            payload: message.encode(ids, peer),
            ..Datagram::default()
        }
    }

    fn tell(&self, peer: Gid, ids: Ids, message: ToGuest<'_>) {
        self.postbox.put(self.datagram(peer, ids, message));
    }

    fn tell_request(&mut self, ours: u32, request: Datagram) {
        self.postbox.put(request.clone());
        (self.requests).push_back((Instant::now() + REPEAT_INTERVAL, ours, request));
    }

    /// A guest drops requests until it has its address and its connection manager. The peer's
    /// repeats end at the host's kernel, which asks it to wait for minutes, so ours take their place.
    /// Returns how soon the next is due.
    pub fn repeat_requests(&mut self) -> Option<Duration> {
        let now = Instant::now();
        while let Some((_, ours, request)) = self.requests.pop_front_if(|(due, ..)| *due <= now) {
            if (self.all.get(&ours)).is_some_and(|it| it.state == State::Requested) {
                self.tell_request(ours, request);
            }
        }
        self.requests.front().map(|&(due, ..)| due - now)
    }

    fn add(&mut self, mut connection: Connection) -> io::Result<u32> {
        if self.all.len() == MOST_CONNECTIONS {
            return Err(io::Error::other("the guest has too many connections"));
        }
        while self.last_id == 0 || self.all.contains_key(&self.last_id) {
            self.last_id = self.last_id.wrapping_add(1);
        }
        let ours = self.last_id;
        self.last_id = ours.wrapping_add(1);
        connection.ids.ours = ours;
        self.by_token.insert(connection.id.token(), ours);
        self.all.insert(ours, connection);
        Ok(ours)
    }

    fn remove(&mut self, ours: u32) {
        let Some(connection) = self.all.remove(&ours) else {
            return;
        };
        self.by_token.remove(&connection.id.token());
        if self.by_guests_id.get(&connection.ids.guests) == Some(&ours) {
            self.by_guests_id.remove(&connection.ids.guests);
        }
        let (mut terms, key) = (self.terms.lock(), (connection.peer, connection.peer_qp));
        if terms.get(&key).is_some_and(|&(owner, _)| owner == ours) {
            terms.remove(&key);
        }
    }

    /// Ends a connection for a reason of the host's, and tells the guest.
    fn fail(&mut self, ours: u32, error: &io::Error) {
        let Connection {
            ids,
            state,
            peer,
            own_qp,
            ..
        } = &self.all[&ours];
        log::info!(target: self.postbox.name(), "a connection with {peer} fails: {error}");
        let message = match state {
            State::Requesting(_) => rejection(true),
            State::Requested | State::Accepting | State::Replied => rejection(false),
            State::Established => ToGuest::Disconnect(*own_qp),
            State::Disconnecting => ToGuest::Disconnected,
        };
        self.tell(*peer, *ids, message);
        self.remove(ours);
    }

    fn check_own_qp(&self, offer: &Offer) -> io::Result<()> {
        let fault = "the guest's QP cannot use the adapter; if it was restored, it needs a new PD";
        (self.postbox.has_host_qp(offer.qp).then_some(())).ok_or(io::Error::other(fault))
    }

    pub fn take_from_guest(&mut self, datagram: &Datagram) {
        let Some((ids, message)) = FromGuest::parse(&datagram.payload) else {
            return;
        };
        let ours = match ids.ours {
            0 => self.by_guests_id.get(&ids.guests).copied(),
            ours => Some(ours).filter(|ours| self.all.contains_key(ours)),
        };
        let peer = datagram.destination;
        match (ours, message) {
            (Some(ours), message) => {
                if let Err(error) = self.pass_to_peer(ours, ids, message) {
                    self.fail(ours, &error);
                }
            }
            (None, FromGuest::Request(port, offer)) => {
                if let Err(error) = self.start_request(ids, (peer, port), offer) {
                    log::info!(target: self.postbox.name(), "cannot connect to {peer}: {error}");
                    self.tell(peer, ids, rejection(true));
                }
            }
            (None, FromGuest::Reply(_)) => self.tell(peer, ids, rejection(false)),
            (None, FromGuest::Disconnect) => self.tell(peer, ids, ToGuest::Disconnected),
            (None, FromGuest::Ready | FromGuest::Reject(_)) => {}
        }
    }

    fn start_request(
        &mut self,
        ids: Ids,
        (peer, port): (Gid, u16),
        offer: Offer,
    ) -> io::Result<()> {
        self.check_own_qp(&offer)?;
        let id = self.bind(0)?;
        id.resolve_address(SocketAddr::new(peer.ip(), port))?;
        let ours = self.add(Connection {
            id,
            ids,
            peer,
            own_qp: offer.qp,
            peer_qp: 0,
            state: State::Requesting(offer),
        })?;
        self.by_guests_id.insert(ids.guests, ours);
        Ok(())
    }

    /// A message that does not fit the state is a repeat, which the host makes by itself.
    fn pass_to_peer(&mut self, ours: u32, ids: Ids, message: FromGuest) -> io::Result<()> {
        let is_own = match &message {
            FromGuest::Reply(offer) => self.check_own_qp(offer),
            _ => Ok(()),
        };
        let connection = self.all.get_mut(&ours).expect("it was just found");
        match (&connection.state, message) {
            (State::Requested, FromGuest::Reply(offer)) => {
                (connection.ids.guests, connection.own_qp) = (ids.guests, offer.qp);
                is_own.and_then(|()| connection.id.accept(&offer))?;
                connection.state = State::Accepting;
            }
            (State::Replied, FromGuest::Ready) => {
                connection.state = State::Established;
                connection.id.establish()?;
            }
            (State::Established | State::Accepting, FromGuest::Disconnect) => {
                (connection.state, connection.ids.transaction) =
                    (State::Disconnecting, ids.transaction);
                connection.id.disconnect()?;
            }
            (_, FromGuest::Reject(private_data)) => {
                // Where it is too early or too late for this, dropping the id tells the peer.
                let _ = connection.id.reject(&private_data);
                self.remove(ours);
            }
            _ => {}
        }
        Ok(())
    }

    pub fn take_from_host(&mut self) {
        while let Some((token, event)) = self.channel.next_event() {
            let ours = match event {
                CmEvent::Request(id, offer) => {
                    self.take_request(id, &offer);
                    continue;
                }
                _ => self.by_token.get(&token).copied(),
            };
            if let Some(ours) = ours
                && let Err(error) = self.pass_to_guest(ours, event)
            {
                self.fail(ours, &error);
            }
        }
    }

    fn take_request(&mut self, id: CmId, offer: &Offer) {
        let addresses = id.addresses();
        let peer = Gid::from(addresses[1].ip());
        let connection = Connection {
            id,
            ids: Ids::default(),
            state: State::Requested,
            peer,
            own_qp: 0,
            peer_qp: 0,
        };
        let Ok(ours) = self.add(connection) else {
            return;
        };
        match self.settle_terms(ours, offer) {
            Ok(terms) => {
                let request = ToGuest::Request(addresses, offer, terms);
                self.tell_request(ours, self.datagram(peer, self.all[&ours].ids, request));
            }
            Err(error) => {
                log::info!(target: self.postbox.name(), "refused a connection from {peer}: {error}");
                self.remove(ours);
            }
        }
    }

    /// The peer has made its offer. A guest of the same network would not have come this way.
    fn settle_terms(&mut self, ours: u32, offer: &Offer) -> io::Result<Terms> {
        let connection = self.all.get_mut(&ours).expect("it was just found");
        if self.postbox.is_a_guests(connection.peer, offer.qp) {
            return Err(io::Error::other("the peer is a guest of another network"));
        }
        let terms = connection.id.terms()?;
        connection.peer_qp = offer.qp;
        (self.terms.lock()).insert((connection.peer, offer.qp), (ours, terms));
        Ok(terms)
    }

    fn pass_to_guest(&mut self, ours: u32, event: CmEvent) -> io::Result<()> {
        let Connection {
            id,
            ids,
            state,
            peer,
            own_qp,
            ..
        } = &self.all[&ours];
        let (ids, peer) = (*ids, *peer);
        let next = match (state, event) {
            (_, CmEvent::AddressResolved) => return id.resolve_route(),
            (State::Requesting(offer), CmEvent::RouteResolved) => return id.connect(offer),
            (State::Requesting(_), CmEvent::Reply(offer)) => {
                let terms = self.settle_terms(ours, &offer)?;
                self.tell(peer, ids, ToGuest::Reply(&offer, terms));
                Some(State::Replied)
            }
            (State::Accepting, CmEvent::Established) => {
                self.tell(peer, ids, ToGuest::Ready);
                Some(State::Established)
            }
            (_, CmEvent::Rejected(reason, private_data)) => {
                let rejection = ToGuest::Reject {
                    of_request: matches!(state, State::Requesting(_)),
                    reason,
                    private_data: &private_data,
                };
                self.tell(peer, ids, rejection);
                None
            }
            (State::Disconnecting, CmEvent::Disconnected) => {
                self.tell(peer, ids, ToGuest::Disconnected);
                None
            }
            (_, CmEvent::Disconnected) => {
                self.tell(peer, ids, ToGuest::Disconnect(*own_qp));
                // This answers the peer, if it still waits.
                let _ = id.disconnect();
                None
            }
            (_, CmEvent::Failed(error)) => return Err(error),
            _ => return Ok(()),
        };
        match (next, self.all.get_mut(&ours)) {
            (Some(next), Some(connection)) => connection.state = next,
            _ => self.remove(ours),
        }
        Ok(())
    }
}
