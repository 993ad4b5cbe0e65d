//! Stands in for the link's threads, which block on sockets. What is said and believed is the real
//! [`Peer`]'s; the frames are not encrypted.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Read, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pvrdma_backend::directory::{Directory, Message, PeerId};
use pvrdma_backend::link::{
    CONNECT_TIMEOUT, DATA_GREETING, FRAME_TIMEOUT, HEARTBEAT_INTERVAL, Key, Peer, REDIAL_INTERVAL,
    Roster, Session, Versions,
};
use pvrdma_backend::tcp::network::Socket as _;

use super::HOSTS;
use super::network::{Interface, Purpose, Socket, address_of};
use crate::trace::trace;

const GREETING: [u8; 8] = *b"the link";
const TICK: Duration = Duration::from_secs(2);

/// A connection in one direction. Each end first sends its versions.
struct Channel {
    socket: Socket,
    input: Vec<u8>,
    output: Vec<u8>,
    has_agreed: bool,
    /// When it is given up, or once it is open and ours, when it needs a heartbeat.
    deadline: Instant,
}

struct Remote {
    host: usize,
    peer: Arc<Peer>,
    outbound: Option<Channel>,
    next_dial: Instant,
    should_redial: bool,
    /// Each with whether it has brought a frame.
    inbound: Vec<(Channel, Session, bool)>,
    /// Those that have yet to say what they are for, with what they have said.
    arrivals: Vec<(Socket, Vec<u8>, Instant)>,
}

pub struct Link {
    interface: Interface,
    versions: Versions,
    directory: Arc<Directory>,
    pub roster: Arc<Roster>,
    /// The peers that a guest has needed, or that have connected.
    demanded: Arc<Mutex<BTreeSet<PeerId>>>,
    remotes: Vec<Remote>,
    next_tick: Instant,
}

/// Reads until `bytes` has `len`. Returns whether it has.
fn fill(socket: &mut Socket, bytes: &mut Vec<u8>, len: usize) -> io::Result<bool> {
    let missing = len.saturating_sub(bytes.len());
    match socket.take(missing as u64).read_to_end(bytes) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
        Ok(count) if count < missing => Err(ErrorKind::UnexpectedEof.into()),
        read => read.map(|_| true),
    }
}

impl Channel {
    fn new(socket: Socket, output: Vec<u8>, timeout: Duration) -> Self {
        Self {
            socket,
            input: Vec::new(),
            output,
            has_agreed: false,
            deadline: Instant::now() + timeout,
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        match self.socket.write(&self.output) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(()),
            written => written.map(|count| drop(self.output.drain(..count))),
        }
    }

    /// Returns whether the other end's versions have come.
    fn agree(&mut self, ours: Versions) -> io::Result<bool> {
        if !self.has_agreed && self.socket.addresses().is_some() {
            self.flush()?;
            if fill(&mut self.socket, &mut self.input, 4)? {
                let theirs = Versions::from_bytes([0, 1, 2, 3].map(|at| self.input[at]));
                (ours.highest_in_common(theirs)).ok_or(ErrorKind::Unsupported)?;
                (self.has_agreed, self.input) = (true, Vec::new());
            }
        }
        Ok(self.has_agreed)
    }

    fn send(&mut self, messages: &[Message]) -> io::Result<()> {
        // The other end never writes, so this only finds the end of the stream.
        fill(&mut self.socket, &mut self.input, 1)?;
        let frame = postcard::to_stdvec(messages).map_err(io::Error::other)?;
        self.output.extend((frame.len() as u32).to_be_bytes());
        self.output.extend(frame);
        self.deadline = Instant::now() + HEARTBEAT_INTERVAL;
        self.flush()
    }

    fn receive(&mut self) -> io::Result<Option<Vec<Message>>> {
        if !fill(&mut self.socket, &mut self.input, 4)? {
            return Ok(None);
        }
        let len = u32::from_be_bytes([0, 1, 2, 3].map(|at| self.input[at])) as usize;
        if !fill(&mut self.socket, &mut self.input, 4 + len)? {
            return Ok(None);
        }
        self.deadline = Instant::now() + FRAME_TIMEOUT;
        postcard::from_bytes(&std::mem::take(&mut self.input)[4..])
            .map(Some)
            .map_err(io::Error::other)
    }
}

impl Remote {
    fn send(&mut self, interface: &Interface, versions: Versions) -> io::Result<()> {
        let now = Instant::now();
        if self.outbound.is_none()
            && (std::mem::take(&mut self.should_redial) || now >= self.next_dial)
        {
            let socket = interface.connect(self.host, Purpose::Link);
            let hello = [&GREETING[..], &versions.to_bytes()].concat();
            self.outbound = Some(Channel::new(socket, hello, CONNECT_TIMEOUT));
        }
        let Some(channel) = &mut self.outbound else {
            return Ok(());
        };
        if !channel.has_agreed {
            if let Some(error) = channel.socket.take_error()? {
                return Err(error);
            }
            return match channel.agree(versions)? {
                true => channel.send(&self.peer.whole_table()),
                false if now >= channel.deadline => Err(ErrorKind::TimedOut.into()),
                false => Ok(()),
            };
        }
        match self.peer.news(Duration::ZERO) {
            news if !news.is_empty() || now >= channel.deadline => channel.send(&news),
            _ if channel.output.is_empty() => Ok(()),
            _ => channel.flush(),
        }
    }

    fn receive(&mut self, versions: Versions) {
        let (now, peer) = (Instant::now(), &self.peer);
        self.inbound.retain_mut(|(channel, session, has_begun)| {
            let mut receive_all = || {
                while channel.agree(versions)?
                    && let Some(messages) = channel.receive()?
                {
                    self.should_redial |= !std::mem::replace(has_begun, true);
                    if !(peer.take_frame(session, messages, now)).expect("its peer is honest") {
                        return Ok(false);
                    }
                }
                io::Result::Ok(now < channel.deadline)
            };
            (receive_all().inspect_err(|_| peer.note_hang_up(session, now))).unwrap_or(false)
        });
    }

    /// Returns those that are for payloads.
    fn sort_arrivals(&mut self, versions: Versions) -> Vec<Socket> {
        let mut for_payloads = Vec::new();
        for (mut socket, mut greeting, deadline) in std::mem::take(&mut self.arrivals) {
            match fill(&mut socket, &mut greeting, GREETING.len()) {
                Ok(true) if greeting == DATA_GREETING => for_payloads.push(socket),
                Ok(true) => {
                    let channel = Channel::new(socket, versions.to_bytes().into(), FRAME_TIMEOUT);
                    self.inbound.push((channel, Session::default(), false));
                }
                Ok(false) if Instant::now() < deadline => {
                    self.arrivals.push((socket, greeting, deadline))
                }
                _ => {}
            }
        }
        for_payloads
    }
}

impl Link {
    pub fn new(
        interface: Interface,
        directory: &Arc<Directory>,
        key: &Key,
        versions: Versions,
        is_in_fleet: bool,
    ) -> Self {
        let others = (0..HOSTS).filter(|&host| host != interface.host && !is_in_fleet);
        let demanded = Arc::<Mutex<BTreeSet<_>>>::default();
        let (configured, demands) = (Vec::from_iter(others.map(address_of)), demanded.clone());
        let on_demand = move |id| _ = demands.lock().insert(id);
        Self {
            roster: Arc::new(Roster::new(directory, &configured, key, on_demand)),
            directory: directory.clone(),
            demanded,
            remotes: Vec::new(),
            interface,
            versions,
            next_tick: Instant::now(),
        }
    }

    fn follow_roster(&mut self) {
        (self.remotes).retain(|remote| self.roster.get(remote.peer.id).is_some());
        for host in 0..HOSTS {
            if self.remotes.iter().all(|remote| remote.host != host)
                && let Some(peer) = self.roster.at(address_of(host).ip())
            {
                self.remotes.push(Remote {
                    host,
                    peer,
                    outbound: None,
                    next_dial: Instant::now(),
                    should_redial: false,
                    inbound: Vec::new(),
                    arrivals: Vec::new(),
                });
            }
        }
    }

    fn is_demanded(&self, remote: &Remote) -> bool {
        self.demanded.lock().contains(&remote.peer.id)
    }

    /// Takes what has come, and returns the new connections for payloads.
    pub fn receive(&mut self) -> Vec<(PeerId, Socket)> {
        self.follow_roster();
        for (host, socket) in self.interface.accept() {
            let remote = self.remotes.iter_mut().find(|remote| remote.host == host);
            let arrival = (socket, Vec::new(), Instant::now() + FRAME_TIMEOUT);
            if let Some(remote) = remote {
                remote.arrivals.push(arrival);
            }
        }
        let (now, mut for_payloads) = (Instant::now(), Vec::new());
        for remote in &mut self.remotes {
            let sockets = remote.sort_arrivals(self.versions);
            for_payloads.extend(sockets.into_iter().map(|socket| (remote.peer.id, socket)));
            remote.receive(self.versions);
        }
        if now >= self.next_tick {
            self.roster.forget_silent_peers(now);
            self.next_tick = now + TICK;
        }
        for_payloads
    }

    pub fn send(&mut self) {
        let demanded = self.demanded.lock().clone();
        for remote in self
            .remotes
            .iter_mut()
            .filter(|it| demanded.contains(&it.peer.id))
        {
            if let Err(error) = remote.send(&self.interface, self.versions) {
                if remote.outbound.take().is_some_and(|it| it.has_agreed) {
                    let (from, to) = (self.interface.host, remote.host);
                    trace!("host {from} loses its link to host {to}: {error}");
                }
                if error.kind() == ErrorKind::ConnectionRefused {
                    self.directory.note_refusal(remote.peer.id, Instant::now());
                }
                remote.peer.note_disconnected();
                remote.next_dial = Instant::now() + REDIAL_INTERVAL;
            }
        }
    }

    pub fn due(&self) -> Instant {
        let due = |remote: &Remote| match &remote.outbound {
            Some(channel) => channel.deadline,
            None if remote.should_redial => Instant::now(),
            None => remote.next_dial,
        };
        (self
            .remotes
            .iter()
            .filter(|it| self.is_demanded(it))
            .map(due))
        .fold(self.next_tick, Instant::min)
    }

    /// What this daemon would tell a peer of its guests.
    pub fn own_table(&self) -> Option<Vec<Message>> {
        Some(self.remotes.first()?.peer.whole_table())
    }
}
