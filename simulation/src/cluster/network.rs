//! TCP between the hosts: bytes in order, late or not at all, and connections that end.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use parking_lot::Mutex;
use pvrdma_backend::tcp::network::{self, EVENTS_PER_POLL, Readiness};
use pvrdma_driver::Crash;

use super::HOSTS;
use crate::dice::Dice;

/// A connection whose bytes are not taken for this long ends, as the daemon asks of its kernel.
pub const USER_TIMEOUT: Duration = Duration::from_secs(10);

pub fn address_of(host: usize) -> SocketAddr {
    ([192, 0, 2, host as u8 + 1], 7820).into()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Link,
    Payloads,
}

enum Segment {
    Syn,
    SynAck,
    Bytes(Vec<u8>),
    Fin,
    Reset,
}

/// Its partner has the same number but for the lowest bit.
struct End {
    hosts: [usize; 2],
    purpose: Purpose,
    /// What it has sent, each with the time at which it would arrive.
    sent: VecDeque<(Instant, Segment)>,
    /// Since when the first of those has met a cut.
    blocked_since: Option<Instant>,
    /// How many more bytes it can send before its partner reads.
    room: usize,
    received: VecDeque<u8>,
    is_open: bool,
    is_connected: bool,
    is_at_end: bool,
    is_broken: bool,
    is_refused: bool,
    resets_on_close: bool,
    token: Option<usize>,
}

/// From one host to another.
#[derive(Default)]
pub struct Path {
    /// By purpose.
    pub cut_until: [Option<Instant>; 2],
    /// An extra delay, and when that ends.
    pub slowness: Option<(Duration, Instant)>,
}

#[derive(Default)]
pub struct Host {
    /// There is one while a daemon listens.
    pub backlog: Option<Vec<usize>>,
    /// Something has happened to one of its sockets.
    pub has_news: bool,
    events: VecDeque<Readiness>,
    pub crash: Arc<Crash>,
}

pub struct Wires {
    random: Rng,
    delay: Duration,
    ends: BTreeMap<usize, End>,
    next_end: usize,
    pub paths: [[Path; HOSTS]; HOSTS],
    pub hosts: [Host; HOSTS],
}

/// One host's access to the network.
#[derive(Clone)]
pub struct Interface {
    pub wires: Arc<Mutex<Wires>>,
    pub host: usize,
}

pub struct Socket {
    wires: Arc<Mutex<Wires>>,
    end: usize,
}

impl Wires {
    pub fn new(mut random: Rng) -> Self {
        Self {
            delay: random.micros(10..=2000),
            random,
            ends: BTreeMap::new(),
            next_end: 0,
            paths: Default::default(),
            hosts: Default::default(),
        }
    }

    fn end(&mut self, id: usize) -> &mut End {
        (self.ends.get_mut(&id)).expect("ends go in pairs, once both are closed")
    }

    /// The ends that a daemon holds, each with its host and the other.
    pub fn open_ends(&self) -> Vec<(usize, [usize; 2], Purpose)> {
        let open = self.ends.iter().filter(|(_, end)| end.is_open);
        Vec::from_iter(open.map(|(&id, end)| (id, end.hosts, end.purpose)))
    }

    pub fn next_arrival(&self) -> Option<Instant> {
        let firsts = self.ends.values().filter_map(|end| end.sent.front());
        firsts.map(|&(due, _)| due).min()
    }

    /// The next segment of this end is lost, and sent again after `delay`.
    pub fn stall(&mut self, id: usize, delay: Duration) {
        let segment = (Instant::now() + delay, Segment::Bytes(Vec::new()));
        self.end(id).sent.push_front(segment);
    }

    /// This end gets a reset, as from a firewall, and the other one soon after.
    pub fn reset(&mut self, id: usize) {
        self.abort(id);
        self.end(id).is_broken = true;
        self.notify(id);
    }

    /// Of what this end has sent, only a part that is on the wire already can still arrive.
    fn abort(&mut self, id: usize) {
        let horizon = Instant::now() + self.delay_from(id);
        let end = &self.ends[&id];
        let on_wire = end.sent.iter().take_while(|(due, _)| *due <= horizon);
        let on_wire = on_wire.count() * usize::from(end.blocked_since.is_none());
        let kept = self.random.usize(..=on_wire);
        self.end(id).sent.truncate(kept);
        self.end(id).blocked_since = None;
        self.send(id, Segment::Reset);
    }

    fn delay_from(&self, id: usize) -> Duration {
        let [from, to] = self.ends[&id].hosts;
        let slowness = (self.paths[from][to].slowness).filter(|&(_, until)| Instant::now() < until);
        self.delay + slowness.map_or(Duration::ZERO, |(delay, _)| delay)
    }

    fn send(&mut self, id: usize, segment: Segment) {
        let delay = self.delay_from(id) * self.random.u32(4..=8) / 8;
        (self.end(id).sent).push_back((Instant::now() + delay, segment));
    }

    pub fn deliver(&mut self) {
        let now = Instant::now();
        let is_due = |end: &End| end.sent.front().is_some_and(|&(due, _)| due <= now);
        while let Some((&id, end)) = self.ends.iter_mut().find(|(_, end)| is_due(end)) {
            let cut_until = self.paths[end.hosts[0]][end.hosts[1]].cut_until[end.purpose as usize];
            let (_, segment) = end.sent.pop_front().expect("one is due");
            match cut_until.filter(|&until| now < until) {
                Some(until) => self.hold_up(id, segment, until),
                None => {
                    end.blocked_since = None;
                    self.arrive(id ^ 1, segment);
                }
            }
            let is_over = |id| !self.ends[&id].is_open && self.ends[&id].sent.is_empty();
            if is_over(id) && is_over(id ^ 1) {
                self.ends.retain(|other, _| other | 1 != id | 1);
            }
        }
    }

    /// TCP backs off, so it tries again up to as long after a cut as that has lasted.
    fn hold_up(&mut self, id: usize, segment: Segment, until: Instant) {
        if matches!(segment, Segment::Reset) {
            return;
        }
        let (now, eighths) = (Instant::now(), self.random.u32(..=8));
        let end = self.end(id);
        let since = *end.blocked_since.get_or_insert(now);
        if now < since + USER_TIMEOUT {
            let retry = until + (until - since) * eighths / 8;
            return (end.sent).push_front((retry.min(since + USER_TIMEOUT), segment));
        }
        end.sent.clear();
        end.is_broken = true;
        self.notify(id);
    }

    fn arrive(&mut self, id: usize, segment: Segment) {
        let end = self.ends.get_mut(&id).expect("its partner is there");
        match (segment, &mut self.hosts[end.hosts[0]].backlog) {
            (Segment::Syn, Some(backlog)) => {
                (end.is_open, end.is_connected) = (true, true);
                backlog.push(id);
                self.send(id, Segment::SynAck);
            }
            (Segment::Reset, _) => {
                (end.is_broken, end.is_refused) = (true, !end.is_connected);
                end.sent.retain(|(_, it)| matches!(it, Segment::Reset));
            }
            _ if !end.is_open || end.is_broken => return self.abort(id),
            (Segment::Bytes(bytes), _) => end.received.extend(&bytes),
            (Segment::Fin, _) => end.is_at_end = true,
            (Segment::Syn | Segment::SynAck, _) => end.is_connected = true,
        }
        self.notify(id);
    }

    fn notify(&mut self, id: usize) {
        let end = &self.ends[&id];
        let host = &mut self.hosts[end.hosts[0]];
        host.has_news |= end.is_open;
        host.events.extend(end.token.map(|token| Readiness {
            token,
            is_readable: !end.received.is_empty(),
            is_writable: end.is_connected && end.room > 0,
            is_read_closed: end.is_at_end || end.is_broken,
            is_error: end.is_broken,
        }));
    }

    fn close(&mut self, id: usize) {
        let end = self.end(id);
        (end.is_open, end.token) = (false, None);
        match end.resets_on_close || end.is_broken || !end.is_connected || !end.received.is_empty()
        {
            true => self.abort(id),
            false => self.send(id, Segment::Fin),
        }
    }

    /// The host's daemon has ended, and closed all else.
    pub fn stop_listening(&mut self, host: usize) {
        self.hosts[host].events.clear();
        for id in self.hosts[host].backlog.take().unwrap_or_default() {
            self.end(id).resets_on_close = true;
            self.close(id);
        }
    }
}

impl Interface {
    pub fn connect(&self, to: usize, purpose: Purpose) -> Socket {
        let mut wires = self.wires.lock();
        let id = wires.next_end;
        wires.next_end += 2;
        for (number, hosts) in [(id, [self.host, to]), (id + 1, [to, self.host])] {
            let end = End {
                hosts,
                purpose,
                sent: VecDeque::new(),
                blocked_since: None,
                room: wires.random.magnitude(32 << 10..=1 << 20),
                received: VecDeque::new(),
                is_open: number == id,
                is_connected: false,
                is_at_end: false,
                is_broken: false,
                is_refused: false,
                resets_on_close: false,
                token: None,
            };
            wires.ends.insert(number, end);
        }
        wires.send(id, Segment::Syn);
        self.socket(id)
    }

    /// The new connections, each with the host that it comes from.
    pub fn accept(&self) -> Vec<(usize, Socket)> {
        let mut wires = self.wires.lock();
        let backlog = wires.hosts[self.host].backlog.replace(Vec::new());
        let accept = |id| (wires.ends[&id].hosts[1], self.socket(id));
        Vec::from_iter(backlog.into_iter().flatten().map(accept))
    }

    fn socket(&self, end: usize) -> Socket {
        let wires = self.wires.clone();
        Socket { wires, end }
    }
}

impl network::Network for Interface {
    type Socket = Socket;

    fn dial(&mut self, _: Option<IpAddr>, to: SocketAddr) -> io::Result<Socket> {
        let host = (0..HOSTS).find(|&host| address_of(host) == to);
        Ok(self.connect(host.ok_or(ErrorKind::HostUnreachable)?, Purpose::Payloads))
    }

    fn adopt(&mut self, _: std::net::TcpStream) -> io::Result<Socket> {
        Err(ErrorKind::Unsupported.into())
    }

    fn register(&mut self, socket: &mut Socket, token: usize) -> io::Result<()> {
        let mut wires = self.wires.lock();
        wires.end(socket.end).token = Some(token);
        wires.notify(socket.end);
        Ok(())
    }

    fn poll(&mut self, events: &mut Vec<Readiness>) {
        let waiting = &mut self.wires.lock().hosts[self.host].events;
        events.extend(waiting.drain(..waiting.len().min(EVENTS_PER_POLL)));
    }
}

impl network::Socket for Socket {
    fn addresses(&self) -> Option<[IpAddr; 2]> {
        let end = &self.wires.lock().ends[&self.end];
        (end.is_connected).then(|| end.hosts.map(|host| address_of(host).ip()))
    }

    fn take_error(&self) -> io::Result<Option<io::Error>> {
        let mut wires = self.wires.lock();
        let end = wires.end(self.end);
        let kind = match end.is_refused {
            true => ErrorKind::ConnectionRefused,
            false => ErrorKind::ConnectionReset,
        };
        Ok(end.is_broken.then(|| kind.into()))
    }

    fn reset_on_close(&self) -> io::Result<()> {
        self.wires.lock().end(self.end).resets_on_close = true;
        Ok(())
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut wires = self.wires.lock();
        let end = wires.end(self.end);
        let count = buffer.len().min(end.received.len());
        end.received.read_exact(&mut buffer[..count])?;
        if count == 0 && end.is_broken {
            return Err(ErrorKind::ConnectionReset.into());
        } else if count == 0 && !end.is_at_end {
            return Err(ErrorKind::WouldBlock.into());
        }
        let partner = wires.end(self.end ^ 1);
        partner.room += count;
        if partner.room == count {
            wires.notify(self.end ^ 1);
        }
        Ok(count)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut wires = self.wires.lock();
        let end = &wires.ends[&self.end];
        let count = bytes.len().min(end.room);
        if wires.hosts[end.hosts[0]].crash.has_happened() {
            return Ok(bytes.len());
        } else if end.is_broken {
            return Err(ErrorKind::BrokenPipe.into());
        } else if count == 0 {
            return Err(ErrorKind::WouldBlock.into());
        }
        wires.end(self.end).room -= count;
        let (first, second) = bytes[..count].split_at(wires.random.usize(..2 * count).min(count));
        for part in [first, second].into_iter().filter(|it| !it.is_empty()) {
            wires.send(self.end, Segment::Bytes(part.into()));
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.wires.lock().close(self.end);
    }
}
