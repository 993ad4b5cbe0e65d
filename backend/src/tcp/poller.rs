//! One worker's connections to other daemons. None of its calls blocks.

use std::collections::HashMap;
use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pvrdma_device::{Activity, Lane};

use super::connection::{Connection, MAX_SILENCE, Need, PROBE_INTERVAL};
use super::error::{Error, Result};
use super::handshake::{Handshake, Session};
use super::hosts::Hosts;
use super::network::{EVENTS_PER_POLL, Kernel, Network, Readiness, Socket};
use super::receiver::Receiver;
use super::stream::Stream;
use crate::directory::PeerId;
use crate::link::Versions;

/// While one connection is read on a guess, the others are looked at this often.
const POLL_INTERVAL: Duration = Duration::from_micros(20);
/// For so long after a small message, records stay short so that the next one waits less.
const HURRY_TIME: Duration = Duration::from_millis(20);
/// Each costs a descriptor before it has shown that it knows the key. The oldest makes room.
const MAX_HANDSHAKES_PER_PEER: usize = 8;

/// Names a socket within its poller.
type Token = usize;

pub enum Job {
    Dial(Arc<Stream>),
    Accept(PeerId, std::net::TcpStream),
    /// The stream has frames to send, or has been closed.
    Look(Weak<Stream>),
}

/// What other threads, and the devices of its own, ask of a poller.
#[derive(Default)]
pub struct Jobs {
    list: Mutex<Vec<Job>>,
    has_any: AtomicBool,
    wake: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl Jobs {
    pub fn push(&self, job: Job) {
        self.list.lock().push(job);
        self.has_any.store(true, SeqCst);
        self.wake.get().inspect(|wake| wake());
    }

    pub fn discard(&self) {
        self.list.lock().clear();
    }
}

enum Phase {
    /// With the stream that waits for it, if this end has dialled.
    Opening(Box<Handshake>, Option<Arc<Stream>>),
    Open(Box<Connection>),
}

struct Entry<S> {
    socket: S,
    peer: PeerId,
    phase: Phase,
    is_active: bool,
}

pub struct Poller<N: Network = Kernel> {
    hosts: Arc<Hosts>,
    jobs: Arc<Jobs>,
    taken_jobs: Vec<Job>,
    network: N,
    events: Vec<Readiness>,
    entries: HashMap<Token, Entry<N::Socket>>,
    next_token: usize,
    /// By the numbers of their streams.
    tokens: HashMap<u64, Token>,
    /// Those that need a step.
    active: Vec<Token>,
    is_holding: bool,
    is_owed: bool,
    express_used: Option<Instant>,
    /// The express connection that last brought something, unless another has since.
    latest: Option<Token>,
    next_poll: Instant,
    next_tick: Option<Instant>,
    polls_until: Option<Instant>,
    /// Why the last connection to each peer ended, so that the log does not repeat it.
    complaints: HashMap<PeerId, String>,
    /// Those that it offers, which a simulation changes to play another release.
    pub versions: Versions,
}

impl Poller {
    /// It needs a turn when this becomes readable.
    pub fn descriptor(&self) -> RawFd {
        self.network.descriptor()
    }
}

impl<N: Network> Poller<N> {
    pub(super) fn new(
        hosts: Arc<Hosts>,
        jobs: Arc<Jobs>,
        network: N,
        wake: Box<dyn Fn() + Send + Sync>,
    ) -> io::Result<Self> {
        (jobs.wake.set(wake)).or(Err(io::Error::other("a worker has one poller")))?;
        Ok(Self {
            hosts,
            jobs,
            taken_jobs: Vec::new(),
            network,
            events: Vec::with_capacity(EVENTS_PER_POLL),
            entries: HashMap::new(),
            next_token: 0,
            tokens: HashMap::new(),
            active: Vec::new(),
            is_holding: false,
            is_owed: false,
            express_used: None,
            latest: None,
            next_poll: Instant::now(),
            next_tick: None,
            polls_until: None,
            complaints: HashMap::new(),
            versions: Versions::OURS,
        })
    }

    /// Whether it has been given something to do since its last turn.
    #[inline]
    pub fn has_jobs(&self) -> bool {
        self.jobs.has_any.load(SeqCst)
    }

    /// Whether it holds an acknowledgement back for the answer that a guest of this host will post.
    pub fn awaits_a_guest(&self) -> bool {
        self.is_holding
    }

    /// Whether the connection that it served last awaits replies.
    pub fn awaits_a_peer(&self) -> bool {
        self.is_owed
    }

    /// Sends what devices have added, since someone is waiting for that. [`Self::run`] must follow.
    pub fn send(&mut self, now: Instant) -> bool {
        let has_worked = self.take_jobs(now) && self.step_all(now);
        self.note_work(has_worked, now)
    }

    fn note_work(&mut self, has_worked: bool, now: Instant) -> bool {
        if has_worked {
            self.polls_until = Some(now + self.hosts.settings.linger);
            let soon = now + PROBE_INTERVAL;
            self.next_tick = Some(self.next_tick.map_or(soon, |due| due.min(soon)));
        }
        has_worked
    }

    /// Unless it `may_poll`, it is asleep as soon as it has nothing to do.
    pub fn run(&mut self, now: Instant, may_poll: bool) -> Activity {
        // Reading the likeliest connection at once saves the system call that would point to it.
        let may_guess =
            may_poll && now < self.next_poll && self.polls_until.is_some_and(|until| now < until);
        let guess = self.latest.filter(|_| may_guess);
        match guess.and_then(|token| Some((token, self.entries.get_mut(&token)?))) {
            Some((
                token,
                Entry {
                    phase: Phase::Open(connection),
                    ..
                },
            )) => {
                connection.is_readable = true;
                self.activate(token);
            }
            _ => {
                self.take_events();
                self.next_poll = now + POLL_INTERVAL;
            }
        }
        let has_worked = self.step_all(now);
        self.note_work(has_worked, now);
        if self.next_tick.is_some_and(|due| due <= now) {
            self.tick(now);
        }
        self.polls_until.take_if(|until| *until <= now || !may_poll);
        let has_more_events = self.events.len() == EVENTS_PER_POLL;
        self.events.clear();
        if has_worked || has_more_events {
            Activity::Worked
        } else if self.polls_until.is_some() || !self.active.is_empty() {
            Activity::Watching
        } else {
            Activity::Asleep(self.next_tick)
        }
    }

    fn take_jobs(&mut self, now: Instant) -> bool {
        if !self.has_jobs() {
            return false;
        }
        self.jobs.has_any.store(false, SeqCst);
        let mut jobs = std::mem::take(&mut self.taken_jobs);
        std::mem::swap(&mut jobs, &mut *self.jobs.list.lock());
        for job in jobs.drain(..) {
            match job {
                Job::Dial(stream) => {
                    let socket = self.dial(stream.peer);
                    self.add(stream.peer, socket, Some(stream), now);
                }
                Job::Accept(peer, socket) => {
                    let socket = self.network.adopt(socket);
                    self.accept(peer, socket, now);
                }
                Job::Look(stream) => {
                    let Some(stream) = stream.upgrade() else {
                        continue;
                    };
                    stream.answer_call();
                    stream.announce_receives();
                    if let Some(&token) = self.tokens.get(&stream.number) {
                        self.activate(token);
                    }
                }
            }
        }
        self.taken_jobs = jobs;
        true
    }

    fn dial(&mut self, peer: PeerId) -> Result<N::Socket> {
        let directory = &self.hosts.directory;
        let address = directory.peer_address(peer).ok_or(Error::Left)?;
        Ok(self.network.dial(directory.own_ip(), address)?)
    }

    /// Takes a connection that has come from `peer`, and whose greeting was read.
    pub fn accept(&mut self, peer: PeerId, socket: io::Result<N::Socket>, now: Instant) {
        self.make_room_for_handshake(peer);
        self.add(peer, socket.map_err(Error::Io), None, now);
    }

    fn add(
        &mut self,
        peer: PeerId,
        socket: Result<N::Socket>,
        stream: Option<Arc<Stream>>,
        now: Instant,
    ) {
        let token = self.next_token;
        self.next_token += 1;
        let registered = socket.and_then(|mut socket| {
            self.network.register(&mut socket, token)?;
            Ok(socket)
        });
        match registered {
            Ok(socket) => {
                self.tokens
                    .extend(stream.as_ref().map(|it| (it.number, token)));
                let mut handshake = Handshake::new(stream.as_ref().map(|it| it.lane), now);
                handshake.versions = self.versions;
                let (phase, is_active) = (Phase::Opening(Box::new(handshake), stream), false);
                self.entries.insert(
                    token,
                    Entry {
                        socket,
                        peer,
                        phase,
                        is_active,
                    },
                );
                self.activate(token);
                self.next_tick = Some(now);
            }
            Err(error) => {
                stream.inspect(|stream| stream.close());
                self.complain(peer, &error);
            }
        }
    }

    fn make_room_for_handshake(&mut self, peer: PeerId) {
        let is_rival =
            |it: &Entry<_>| it.peer == peer && matches!(it.phase, Phase::Opening(_, None));
        let rivals = self.entries.iter().filter(|(_, entry)| is_rival(entry));
        let rivals = Vec::from_iter(rivals.map(|(&token, _)| token));
        if let (Some(&oldest), MAX_HANDSHAKES_PER_PEER..) = (rivals.iter().min(), rivals.len()) {
            self.remove(oldest, &Error::Replaced);
        }
    }

    fn activate(&mut self, token: Token) {
        if let Some(entry) = self.entries.get_mut(&token)
            && !std::mem::replace(&mut entry.is_active, true)
        {
            self.active.push(token);
        }
    }

    fn take_events(&mut self) {
        self.network.poll(&mut self.events);
        for event in &self.events {
            let Some(entry) = self.entries.get_mut(&event.token) else {
                continue;
            };
            if let Phase::Open(connection) = &mut entry.phase {
                connection.is_ending |= event.is_read_closed || event.is_error;
                connection.is_readable |= event.is_readable || connection.is_ending;
                connection.is_writable |= event.is_writable;
                self.latest = (connection.stream.lane == Lane::Express).then_some(event.token);
                if event.is_error {
                    // The peer may have given up on what is left to read.
                    connection.stream.close();
                }
            }
            if !std::mem::replace(&mut entry.is_active, true) {
                self.active.push(event.token);
            }
        }
    }

    /// Returns whether any did something.
    fn step_all(&mut self, now: Instant) -> bool {
        let (mut active, mut has_worked) = (std::mem::take(&mut self.active), false);
        self.is_holding = false;
        active.retain(|&token| {
            let need = self.step(token, now).unwrap_or_else(|error| {
                self.remove(token, &error);
                Need::Nothing
            });
            has_worked |= need == Need::AnotherStep;
            need != Need::Nothing
        });
        self.active = active;
        has_worked
    }

    fn step(&mut self, token: Token, now: Instant) -> Result<Need> {
        let Some(entry) = self.entries.get_mut(&token) else {
            return Ok(Need::Nothing);
        };
        if entry.stream().is_some_and(|stream| stream.is_closed()) {
            return Err(entry
                .socket
                .take_error()?
                .map_or(Error::Replaced, Error::Io));
        }
        let need = match &mut entry.phase {
            Phase::Open(connection) => {
                let is_hurried = self
                    .express_used
                    .is_some_and(|used| now < used + HURRY_TIME);
                let need = connection.step(&mut entry.socket, is_hurried, now)?;
                if (need, connection.stream.lane) == (Need::AnotherStep, Lane::Express) {
                    self.express_used = Some(now);
                }
                self.is_holding |= connection.awaits_answer();
                self.is_owed = connection.is_owed_anything();
                need
            }
            Phase::Opening(handshake, stream) => {
                let session = handshake.advance(&mut entry.socket, &self.hosts.settings, now)?;
                stream
                    .as_ref()
                    .inspect(|it| it.life().opened = handshake.stepped);
                let Some(session) = session else {
                    entry.is_active = false;
                    return Ok(Need::Nothing);
                };
                let connection = open(&self.hosts, entry.peer, session, stream.clone(), now)?;
                self.tokens.insert(connection.stream.number, token);
                self.complaints.remove(&entry.peer);
                entry.phase = Phase::Open(Box::new(connection));
                Need::AnotherStep
            }
        };
        entry.is_active = need != Need::Nothing;
        Ok(need)
    }

    fn tick(&mut self, now: Instant) {
        let mut ended = Vec::new();
        self.next_tick = None;
        for (&token, entry) in &mut self.entries {
            let due = match &mut entry.phase {
                _ if !self.hosts.is_peer(entry.peer) => Err(Error::Left),
                Phase::Open(connection) => connection.tick(now),
                Phase::Opening(handshake, _) => match handshake.stepped + MAX_SILENCE {
                    deadline if now < deadline => Ok(Some(deadline)),
                    _ => Err(Error::Silent),
                },
            };
            match due {
                Ok(due) => self.next_tick = self.next_tick.into_iter().chain(due).min(),
                Err(error) => ended.push((token, error)),
            }
        }
        for (token, error) in ended {
            self.remove(token, &error);
        }
        self.complaints.retain(|&peer, _| self.hosts.is_peer(peer));
    }

    fn remove(&mut self, token: Token, cause: &Error) {
        let Some(entry) = self.entries.remove(&token) else {
            return;
        };
        // A reset discards what the kernel has yet to send, which must not arrive after a partition.
        let _ = entry.socket.reset_on_close();
        if let Some(stream) = entry.stream() {
            self.tokens.remove(&stream.number);
            stream.close();
        }
        self.complain(entry.peer, cause);
    }

    fn complain(&mut self, peer: PeerId, cause: &Error) {
        let Some(address) = self.hosts.directory.peer_address(peer) else {
            return;
        };
        // The link may have got through just before, and tries again too late for a QP.
        if matches!(cause, Error::Io(it) if it.kind() == io::ErrorKind::ConnectionRefused) {
            self.hosts.directory.note_refusal(peer, Instant::now());
        }
        let complaint = cause.to_string();
        if !matches!(cause, Error::Replaced) && self.complaints.get(&peer) != Some(&complaint) {
            log::warn!(
                "a connection for payloads with {} ended: {complaint}",
                address.ip()
            );
            self.complaints.insert(peer, complaint);
        }
    }
}

impl<S> Entry<S> {
    fn stream(&self) -> Option<&Arc<Stream>> {
        match &self.phase {
            Phase::Opening(_, stream) => stream.as_ref(),
            Phase::Open(connection) => Some(&connection.stream),
        }
    }
}

/// `dialled` is the stream that has been waiting for the connection, if this end made it.
fn open(
    hosts: &Hosts,
    peer: PeerId,
    session: Session,
    dialled: Option<Arc<Stream>>,
    now: Instant,
) -> Result<Connection> {
    let traffic = hosts.directory.peer_traffic(peer).ok_or(Error::Left)?;
    let adopt = || {
        hosts
            .host(peer)
            .adopt(session.lane, session.is_preferred, now)
    };
    let stream = dialled.unwrap_or_else(adopt);
    stream.life().opened = now;
    let receiver = Receiver::new(hosts.directory.clone(), stream.clone());
    Ok(Connection::new(
        stream,
        session.ciphers,
        receiver,
        traffic,
        now,
    ))
}
