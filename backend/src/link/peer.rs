//! Telling one peer about our guests, and hearing about its own. Each has its own connection.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};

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

pub(super) struct Peer {
    pub address: SocketAddr,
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
    pub fn new(address: SocketAddr, directory: Arc<Directory>, key: Key) -> Self {
        let (number, outbox) = directory.add_peer();
        Self {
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

    /// Ends `keep_telling` and every `hear`.
    pub fn stop(&self) {
        self.inbound.close();
        self.outbound.close();
        self.outbox.disconnect();
        self.redial.raise();
    }

    /// Connects from `source`, again and again until stopped.
    pub fn keep_telling(&self, source: IpAddr) {
        let mut last_complaint = None;
        while !self.outbound.is_closed() {
            let Err(error) = self.tell(source, &mut last_complaint);
            self.outbox.disconnect();
            let complaint = error.to_string();
            if !self.outbound.is_closed() && last_complaint.as_ref() != Some(&complaint) {
                log::warn!("no link to {}, still trying: {complaint}", self.address);
                last_complaint = Some(complaint);
            }
            self.redial.wait(REDIAL);
        }
    }

    fn tell(&self, source: IpAddr, complaint: &mut Option<String>) -> Result<Infallible, Error> {
        let socket = Socket::new(Domain::for_address(self.address), Type::STREAM, None)?;
        if !source.is_unspecified() {
            socket.bind(&SocketAddr::new(source, 0).into())?;
        }
        socket.set_tcp_user_timeout(Some(PATIENCE))?;
        socket.connect_timeout(&self.address.into(), CONNECT_TIME)?;
        let stream = TcpStream::from(socket);
        let _ticket = self.outbound.admit(&stream).ok_or(Error::Closed)?;
        let mut sender = Sender::open(stream, &self.key)?;
        *complaint = None;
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
    pub fn hear(&self, stream: TcpStream) -> Result<(), Error> {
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
