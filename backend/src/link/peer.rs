//! Sending one peer the table of our guests, and receiving its own, each on a connection apart.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

use super::address::PeerAddress;
use super::channel::{Error, FRAME_TIMEOUT, Key, MESSAGES_PER_FRAME, Receiver, Sender};
use super::signal::SenderControl;
use crate::directory::{Directory, GuestTable, Message, Outbox, PeerId};

pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
pub const REDIAL_INTERVAL: Duration = Duration::from_secs(1);
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the guests of a silent peer stay known, so that a break in the link alone does not
/// end their connections. The time is short because their QP numbers can pass to others meanwhile.
const FORGET_TIMEOUT: Duration = FRAME_TIMEOUT.saturating_mul(3);

/// How the link to a peer stands. `pvrdmad status --json` prints this.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PeerState {
    pub name: String,
    /// There is none until the name has been looked up.
    pub address: Option<SocketAddr>,
    /// Why the peer is not linked in both directions, unless it is.
    pub problem: Option<String>,
    /// The version of the protocol that the two daemons last agreed on.
    pub protocol: Option<u16>,
    /// As the connections for payloads last measured it, or else the link when it connected.
    pub round_trip_seconds: Option<f64>,
    /// On the connections for payloads.
    pub bytes_sent: u64,
    pub bytes_received: u64,
    /// How many of those are open.
    pub connections: u64,
}

/// Why a daemon is our peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Membership {
    Configured,
    /// In etcd.
    Listed,
    /// It stays while its link does, since it may have lost only etcd.
    Unlisted,
}

/// What this daemon tells another and believes of it. Only [`Self::send_loop`] and an inbound
/// connection bring sockets.
pub struct Peer {
    address: PeerAddress,
    /// How our connection to the peer stands, or none if its name has turned out to be our own.
    state: Mutex<Option<PeerState>>,
    directory: Arc<Directory>,
    pub id: PeerId,
    key: Key,
    pub(super) outbox: Arc<Outbox>,
    pub(super) membership: Mutex<Membership>,
    sender: SenderControl,
    received: Mutex<Received>,
}

#[derive(Default)]
struct Received {
    /// Counts the inbound connections that have proved the key. Only the latest is believed.
    session: u64,
    last: Option<Instant>,
    /// When it last connected as release 0.1.0 does.
    first_release: Option<Instant>,
}

/// A connection from a peer's address.
pub(super) struct Inbound {
    pub receiver: Receiver,
    session: Session,
}

/// What has come on one connection from a peer.
#[derive(Default)]
pub struct Session {
    /// There is none until the connection has proved the key.
    number: Option<u64>,
    /// A whole table is drafted apart, so that guests never see half of one.
    draft: Option<GuestTable>,
}

impl Peer {
    pub fn new(address: impl Into<PeerAddress>, directory: Arc<Directory>, key: Key) -> Self {
        let ((id, outbox), address) = (directory.add_peer(), address.into());
        address
            .fixed
            .inspect(|&fixed| directory.set_peer_address(id, fixed));
        let state = PeerState {
            name: address.to_string(),
            address: address.fixed,
            problem: Some("it has not been tried yet".into()),
            ..PeerState::default()
        };
        Self {
            state: Mutex::new(Some(state)),
            address,
            directory,
            id,
            key,
            outbox,
            membership: Mutex::new(Membership::Configured),
            sender: SenderControl::default(),
            received: Mutex::default(),
        }
    }

    /// Ends [`Self::send_loop`].
    pub fn stop(&self) {
        self.sender.stop();
        self.outbox.disconnect();
    }

    /// Connects again and again until stopped. `own` is where this daemon listens.
    pub fn send_loop(&self, own: SocketAddr) {
        while !self.sender.is_stopped() {
            let last_known = self.directory.peer_address(self.id);
            // The link must outlast a fault of the name server.
            let found = (self.address.find()).or_else(|error| last_known.map(Some).ok_or(error));
            let outcome = found.and_then(|found| {
                let Some(address) = found else { return Ok(()) };
                self.directory.set_peer_address(self.id, address);
                self.update(|state| state.address = Some(address));
                (self.connect_and_send(own, address)).map_err(|error| {
                    if matches!(&error, Error::Io(it) if it.kind() == ErrorKind::ConnectionRefused)
                    {
                        self.directory.note_refusal(self.id, Instant::now());
                    }
                    error.to_string()
                })
            });
            let Err(complaint) = outcome else {
                log::info!("the peer {} is this daemon itself", self.address);
                *self.state.lock() = None;
                return self.directory.remove_peer(self.id);
            };
            self.note_disconnected();
            self.update(|state| {
                if !self.sender.is_stopped() && state.problem.as_ref() != Some(&complaint) {
                    log::warn!("no link to {}, still trying: {complaint}", self.address);
                    state.problem = Some(complaint);
                }
            });
            self.sender.wait_to_redial(REDIAL_INTERVAL);
        }
    }

    fn update(&self, change: impl FnOnce(&mut PeerState)) {
        self.state.lock().as_mut().map(change);
    }

    pub fn has_address(&self, ip: IpAddr) -> bool {
        let address = self.state.lock().as_ref().and_then(|state| state.address);
        address.is_some_and(|address| address.ip().to_canonical() == ip)
    }

    pub fn has_left(&self) -> bool {
        let is_silent = || {
            self.received
                .lock()
                .last
                .is_none_or(|it| it.elapsed() > FRAME_TIMEOUT)
        };
        *self.membership.lock() == Membership::Unlisted && is_silent()
    }

    /// There is none while nothing has needed the peer.
    pub fn state(&self) -> Option<PeerState> {
        let mut state = self
            .state
            .lock()
            .clone()
            .filter(|_| self.outbox.is_demanded())?;
        let traffic = self.directory.peer_traffic(self.id)?;
        state.bytes_sent = traffic.bytes_sent.load(Relaxed);
        state.bytes_received = traffic.bytes_received.load(Relaxed);
        state.connections = traffic.connections.load(Relaxed);
        if let nanos @ 1.. = traffic.round_trip_nanos.load(Relaxed) {
            state.round_trip_seconds = Some(Duration::from_nanos(nanos).as_secs_f64());
        }
        let received = self.received.lock();
        let is_recent =
            |time: Option<Instant>| time.is_some_and(|it| it.elapsed() <= FRAME_TIMEOUT);
        if state.problem.is_some() && is_recent(received.first_release) {
            state.problem = Some(Error::FirstRelease.to_string());
        } else if state.problem.is_none() && !is_recent(received.last) {
            state.problem = Some("it takes our connection, and has made none to us".into());
        }
        Some(state)
    }

    /// Notes that it has connected as release 0.1.0 does, and returns whether that is news.
    pub fn note_first_release(&self) -> bool {
        let last = self.received.lock().first_release.replace(Instant::now());
        last.is_none_or(|last| last.elapsed() > FORGET_TIMEOUT)
    }

    /// Ends without an error only if `address` has turned out to be this daemon's own.
    fn connect_and_send(&self, own: SocketAddr, address: SocketAddr) -> Result<(), Error> {
        let source = own.ip();
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if !source.is_unspecified() {
            socket.bind(&SocketAddr::new(source, 0).into())?;
        }
        socket.set_tcp_user_timeout(Some(FRAME_TIMEOUT))?;
        socket.connect_timeout(&address.into(), CONNECT_TIMEOUT)?;
        let stream = TcpStream::from(socket);
        let is_this_host = address.ip().is_loopback() || address.ip() == stream.local_addr()?.ip();
        if source.is_unspecified() && is_this_host && address.port() == own.port() {
            return Ok(());
        } else if !self.sender.note_connected(&stream)? {
            return Err(Error::Closed);
        }
        let mut sender = Sender::open(stream, &self.key)?;
        self.update(|state| {
            (state.problem, state.protocol) = (None, Some(sender.version));
            state.round_trip_seconds = Some(sender.round_trip.as_secs_f64());
        });
        let mut messages = self.whole_table();
        log::info!("linked to {}", self.address);
        loop {
            if messages.is_empty() {
                sender.send(&[])?;
            }
            for frame in messages.chunks(MESSAGES_PER_FRAME) {
                sender.send(frame)?;
            }
            messages = self.news(HEARTBEAT_INTERVAL);
        }
    }

    /// What a new connection to the peer starts with.
    pub fn whole_table(&self) -> Vec<Message> {
        self.directory.whole_table(self.id)
    }

    /// Waits for what follows on that connection, of which there may be nothing in the end.
    pub fn news(&self, timeout: Duration) -> Vec<Message> {
        (self.outbox.take(timeout)).unwrap_or_else(|| self.whole_table())
    }

    /// The connection to the peer has ended, or could not be made.
    pub fn note_disconnected(&self) {
        self.outbox.disconnect();
    }

    pub(super) fn accept(&self, stream: TcpStream) -> Result<Inbound, Error> {
        Ok(Inbound {
            receiver: Receiver::new(stream, &self.key)?,
            session: Session::default(),
        })
    }

    /// Handles one frame, if it has arrived. Returns false once a newer connection has taken over.
    pub(super) fn receive(&self, inbound: &mut Inbound) -> Result<bool, Error> {
        let messages = match inbound.receiver.receive() {
            Err(Error::Silent) if Instant::now() < inbound.receiver.deadline() => return Ok(true),
            Err(error @ (Error::Closed | Error::Io(_))) => {
                self.note_hang_up(&inbound.session, Instant::now());
                return Err(error);
            }
            messages => messages?,
        };
        (self.take_frame(&mut inbound.session, messages, Instant::now())).map_err(Error::Excess)
    }

    /// The peer has closed or reset a connection of its own.
    pub fn note_hang_up(&self, session: &Session, now: Instant) {
        if session.number.is_some() {
            self.directory.note_hang_up(self.id, now);
        }
    }

    /// Returns false once a newer connection has taken over. The error names what the peer has too
    /// much of.
    pub fn take_frame(
        &self,
        session: &mut Session,
        messages: Vec<Message>,
        now: Instant,
    ) -> Result<bool, &'static str> {
        let number = *session.number.get_or_insert_with(|| self.begin_session());
        let mut received = self.received.lock();
        if received.session != number || self.sender.is_stopped() {
            return Ok(false);
        }
        received.last = Some(now);
        for message in messages {
            self.handle(message, &mut session.draft)?;
        }
        Ok(true)
    }

    fn begin_session(&self) -> u64 {
        // The peer may have restarted. If so, trying our old connection shows that it is dead.
        self.outbox.put(Message::Probe);
        self.outbox.demand();
        self.sender.redial();
        let mut received = self.received.lock();
        received.session += 1;
        received.session
    }

    fn handle(&self, message: Message, draft: &mut Option<GuestTable>) -> Result<(), &'static str> {
        match (message, &mut *draft) {
            (Message::BeginTable, _) => *draft = Some(GuestTable::default()),
            (Message::Change(id, change), Some(table)) => table.apply_bounded(id, change)?,
            (Message::Change(id, change), None) => self.directory.learn(self.id, id, change)?,
            (Message::EndTable, _) => {
                let table = draft.take().unwrap_or_default();
                self.directory.replace(self.id, Some(table));
            }
            (Message::Datagram(id, datagram), _) => self.directory.deliver(self.id, id, datagram),
            (Message::Probe, _) => {}
        }
        Ok(())
    }

    pub fn forget_if_silent(&self, now: Instant) {
        let mut received = self.received.lock();
        if received
            .last
            .take_if(|last| now > *last + FORGET_TIMEOUT)
            .is_some()
        {
            log::warn!(
                "{} stays silent; what it has said is forgotten",
                self.address
            );
            received.session += 1;
            self.directory.replace(self.id, None);
        }
    }
}
