//! Sending one peer the table of our guests, and receiving its own, each on a connection apart.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

use super::address::PeerAddress;
use super::channel::{Error, FRAME_TIMEOUT, Key, MESSAGES_PER_FRAME, Receiver, Sender};
use super::signal::SenderControl;
use crate::directory::{Directory, GuestTable, Message, Outbox};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
const REDIAL_INTERVAL: Duration = Duration::from_secs(1);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the guests of a silent peer stay known, so that a break in the link alone does not
/// end their connections. The time is short because their QP numbers can pass to others meanwhile.
const FORGET_TIMEOUT: Duration = FRAME_TIMEOUT.saturating_mul(3);

/// How the link to a peer stands. `pvrdmad status --json` prints this.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeerState {
    pub name: String,
    /// There is none until the name has been looked up.
    pub address: Option<SocketAddr>,
    /// Why the peer is not linked in both directions, unless it is.
    pub problem: Option<String>,
}

pub(super) struct Peer {
    address: PeerAddress,
    /// How our connection to the peer stands, or none if its name has turned out to be our own.
    state: Mutex<Option<PeerState>>,
    directory: Arc<Directory>,
    /// The peer's index in the directory.
    number: usize,
    key: Key,
    outbox: Arc<Outbox>,
    sender: SenderControl,
    received: Mutex<Received>,
}

#[derive(Default)]
struct Received {
    /// Counts the inbound connections that have proved the key. Only the latest is believed.
    session: u64,
    last: Option<Instant>,
}

/// A connection from a peer's address.
pub(super) struct Inbound {
    pub receiver: Receiver,
    /// There is none until the connection has proved the key.
    session: Option<u64>,
    /// A whole table is drafted apart, so that guests never see half of one.
    draft: Option<GuestTable>,
}

impl Peer {
    pub fn new(address: impl Into<PeerAddress>, directory: Arc<Directory>, key: Key) -> Self {
        let ((number, outbox), address) = (directory.add_peer(), address.into());
        let state = PeerState {
            name: address.to_string(),
            address: address.fixed,
            problem: Some("it has not been tried yet".into()),
        };
        Self {
            state: Mutex::new(Some(state)),
            address,
            directory,
            number,
            key,
            outbox,
            sender: SenderControl::default(),
            received: Mutex::default(),
        }
    }

    /// Ends [`Self::send_loop`].
    pub fn stop(&self) {
        self.sender.stop();
        self.outbox.disconnect();
    }

    /// Connects from `source`, again and again until stopped.
    pub fn send_loop(&self, source: IpAddr) {
        while !self.sender.is_stopped() {
            let found = self.address.find();
            let last_known = self.state.lock().as_ref().and_then(|state| state.address);
            // The link must outlast a fault of the name server.
            let complaint = match found.or_else(|error| last_known.map(Some).ok_or(error)) {
                Ok(Some(address)) => {
                    self.update(|state| state.address = Some(address));
                    let Err(error) = self.connect_and_send(source, address);
                    error.to_string()
                }
                Ok(None) => {
                    log::info!("the peer {} is this daemon itself", self.address);
                    *self.state.lock() = None;
                    return;
                }
                Err(error) => error,
            };
            self.outbox.disconnect();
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

    pub fn state(&self) -> Option<PeerState> {
        let mut state = self.state.lock().clone()?;
        let last_received = self.received.lock().last;
        if state.problem.is_none()
            && last_received.is_none_or(|last| last.elapsed() > FRAME_TIMEOUT)
        {
            state.problem = Some("it takes our connection, and has made none to us".into());
        }
        Some(state)
    }

    fn connect_and_send(&self, source: IpAddr, address: SocketAddr) -> Result<Infallible, Error> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if !source.is_unspecified() {
            socket.bind(&SocketAddr::new(source, 0).into())?;
        }
        socket.set_tcp_user_timeout(Some(FRAME_TIMEOUT))?;
        socket.connect_timeout(&address.into(), CONNECT_TIMEOUT)?;
        let stream = TcpStream::from(socket);
        if !self.sender.note_connected(&stream)? {
            return Err(Error::Closed);
        }
        let mut sender = Sender::open(stream, &self.key)?;
        self.update(|state| state.problem = None);
        let mut messages = self.directory.whole_table(self.number);
        log::info!("linked to {}", self.address);
        loop {
            if messages.is_empty() {
                sender.send(&[])?;
            }
            for frame in messages.chunks(MESSAGES_PER_FRAME) {
                sender.send(frame)?;
            }
            let news = self.outbox.take(HEARTBEAT_INTERVAL);
            messages = news.unwrap_or_else(|| self.directory.whole_table(self.number));
        }
    }

    pub fn accept(&self, stream: TcpStream) -> Result<Inbound, Error> {
        Ok(Inbound {
            receiver: Receiver::new(stream, &self.key)?,
            session: None,
            draft: None,
        })
    }

    /// Handles one frame, if it has arrived. Returns false once a newer connection has taken over.
    pub fn receive(&self, inbound: &mut Inbound) -> Result<bool, Error> {
        let messages = match inbound.receiver.receive() {
            Err(Error::Silent) if Instant::now() < inbound.receiver.deadline() => return Ok(true),
            messages => messages?,
        };
        let session = *inbound.session.get_or_insert_with(|| self.begin_session());
        let mut received = self.received.lock();
        if received.session != session {
            return Ok(false);
        }
        received.last = Some(Instant::now());
        for message in messages {
            self.handle(message, &mut inbound.draft)
                .map_err(Error::Excess)?;
        }
        Ok(true)
    }

    fn begin_session(&self) -> u64 {
        // The peer may have restarted. If so, trying our old connection shows that it is dead.
        self.outbox.put(Message::Probe);
        self.sender.redial();
        let mut received = self.received.lock();
        received.session += 1;
        received.session
    }

    fn handle(&self, message: Message, draft: &mut Option<GuestTable>) -> Result<(), &'static str> {
        match (message, &mut *draft) {
            (Message::BeginTable, _) => *draft = Some(GuestTable::default()),
            (Message::Change(id, change), Some(table)) => table.apply_bounded(id, change)?,
            (Message::Change(id, change), None) => self.directory.learn(self.number, id, change)?,
            (Message::EndTable, _) => {
                let table = draft.take().unwrap_or_default();
                self.directory.replace(self.number, table);
            }
            (Message::Datagram(id, datagram), _) => {
                self.directory.deliver(self.number, id, datagram)
            }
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
            log::warn!("{} stays silent; its guests are forgotten", self.address);
            received.session += 1;
            self.directory.replace(self.number, GuestTable::default());
        }
    }
}
