//! Telling one peer about our guests, and hearing about its own. Each has its own connection.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};

use super::address::PeerAddress;
use super::channel::{Error, Key, MESSAGES_PER_FRAME, PATIENCE, Receiver, Sender};
use super::directory::Directory;
use super::message::Message;
use super::outbox::Outbox;
use super::signal::{Connections, Signal};
use super::table::Table;

const HEARTBEAT: Duration = Duration::from_secs(2);
const REDIAL: Duration = Duration::from_secs(1);
const CONNECT_TIME: Duration = Duration::from_secs(2);
/// How long the guests of a silent peer stay known, so that a break in the link alone does not
/// end their connections. It is short because their QP numbers can pass to others meanwhile.
const MEMORY: Duration = PATIENCE.saturating_mul(3);

/// How the link to a peer stands.
#[derive(Clone, Debug)]
pub struct PeerState {
    pub name: String,
    /// There is none until its name has been looked up.
    pub address: Option<SocketAddr>,
    /// Why it is not linked in both directions, unless it is.
    pub problem: Option<String>,
}

pub(super) struct Peer {
    address: PeerAddress,
    /// Of our connection to it. There is none if its name has turned out to be this daemon's own.
    state: Mutex<Option<PeerState>>,
    directory: Arc<Directory>,
    /// Its place in the directory.
    number: usize,
    key: Key,
    outbox: Arc<Outbox>,
    outbound: Connections,
    /// Handshakes under way, and the connection that is heard.
    pub inbound: Connections,
    /// Cuts short the wait before the next attempt to connect.
    redial: Signal,
    heard: Mutex<Heard>,
}

#[derive(Default)]
struct Heard {
    /// Counts the inbound connections that proved themselves. Only the latest is heard.
    session: u64,
    last: Option<Instant>,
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
            outbound: Connections::default(),
            inbound: Connections::default(),
            redial: Signal::default(),
            heard: Mutex::default(),
        }
    }

    /// Ends `send_loop` and every `receive_loop`.
    pub fn stop(&self) {
        self.inbound.close();
        self.outbound.close();
        self.outbox.disconnect();
        self.redial.raise();
    }

    /// Connects from `source`, again and again until stopped.
    pub fn send_loop(&self, source: IpAddr) {
        while !self.outbound.is_closed() {
            let found = self.address.find();
            let last_known = self.state.lock().as_ref().and_then(|state| state.address);
            // The link must outlast a fault of the name server.
            let complaint = match found.or_else(|error| last_known.map(Some).ok_or(error)) {
                Ok(Some(address)) => {
                    self.update(|state| state.address = Some(address));
                    let Err(error) = self.tell(source, address);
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
                if !self.outbound.is_closed() && state.problem.as_ref() != Some(&complaint) {
                    log::warn!("no link to {}, still trying: {complaint}", self.address);
                    state.problem = Some(complaint);
                }
            });
            self.redial.wait(REDIAL);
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
        let last_heard = self.heard.lock().last;
        if state.problem.is_none() && last_heard.is_none_or(|last| last.elapsed() > PATIENCE) {
            state.problem = Some("it takes our connection, and has made none to us".into());
        }
        Some(state)
    }

    fn tell(&self, source: IpAddr, address: SocketAddr) -> Result<Infallible, Error> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if !source.is_unspecified() {
            socket.bind(&SocketAddr::new(source, 0).into())?;
        }
        socket.set_tcp_user_timeout(Some(PATIENCE))?;
        socket.connect_timeout(&address.into(), CONNECT_TIME)?;
        let stream = TcpStream::from(socket);
        let _ticket = self.outbound.admit(&stream).ok_or(Error::Closed)?;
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
            let news = self.outbox.take(HEARTBEAT);
            messages = news.unwrap_or_else(|| self.directory.whole_table(self.number));
        }
    }

    /// Serves a connection from the peer's address, until it fails or a newer one replaces it.
    pub fn receive_loop(&self, stream: TcpStream) -> Result<(), Error> {
        let mut receiver = Receiver::open(stream, &self.key)?;
        let mut messages = receiver.receive()?;
        let session = self.begin_session();
        let mut draft = None;
        loop {
            let mut heard = self.heard.lock();
            if heard.session != session {
                return Ok(());
            }
            heard.last = Some(Instant::now());
            for message in messages {
                self.handle(message, &mut draft).map_err(Error::Excess)?;
            }
            drop(heard);
            messages = receiver.receive()?;
        }
    }

    fn begin_session(&self) -> u64 {
        // It may have restarted. If so, trying our old connection shows that it is dead.
        self.outbox.put(Message::Probe);
        self.redial.raise();
        let mut heard = self.heard.lock();
        heard.session += 1;
        heard.session
    }

    /// A whole table is drafted apart, so that guests never see half of one.
    fn handle(&self, message: Message, draft: &mut Option<Table>) -> Result<(), &'static str> {
        match (message, &mut *draft) {
            (Message::BeginTable, _) => *draft = Some(Table::default()),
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
        let mut heard = self.heard.lock();
        if heard.last.take_if(|last| now > *last + MEMORY).is_some() {
            log::warn!("{} stays silent; its guests are forgotten", self.address);
            heard.session += 1;
            self.directory.replace(self.number, Table::default());
        }
    }
}
