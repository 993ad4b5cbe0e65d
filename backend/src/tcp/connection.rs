//! An open connection: its socket, and the steps in which a worker reads and writes it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use pvrdma_device::Turn;

use super::cipher::Cipher;
use super::error::{Error, Result};
use super::frame::Frame;
use super::input::Input;
use super::network::Socket;
use super::receiver::Receiver;
use super::record::{MAX_FRAMES_BYTES, Record};
use super::stream::Stream;
use crate::directory::PeerTraffic;

/// How long an acknowledgement waits for the guest's own answer, which then shares its system calls.
const ANSWER_WAIT: Duration = Duration::from_micros(20);
/// How long acknowledgements are gathered while more requests keep coming.
const GATHER_TIME: Duration = Duration::from_micros(200);
/// A silent peer is pinged this often. Each segment lets TCP notice that an earlier one was lost,
/// which otherwise takes it 200 ms.
pub const PROBE_INTERVAL: Duration = Duration::from_millis(10);
/// A connection that owes an answer for this long is reset, so no datagram arrives any later.
pub const MAX_SILENCE: Duration = Duration::from_secs(2);
const ROUND_TRIP_INTERVAL: Duration = Duration::from_secs(1);
/// After this long with nothing to do, a connection gives back its buffers.
const IDLE_TIME: Duration = Duration::from_secs(1);

/// What a connection needs after a step.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    Nothing,
    /// It holds acknowledgements back, or waits for a device's lock.
    AnotherLook,
    /// It has done something.
    AnotherStep,
}

pub struct Connection {
    pub stream: Arc<Stream>,
    pub is_readable: bool,
    pub is_writable: bool,
    /// The peer has shut its end, so a short read no longer means that all has been read.
    pub is_ending: bool,
    sealer: Option<Cipher>,
    opener: Option<Cipher>,
    input: Input,
    receiver: Receiver,
    /// The sealed record that is being written, and how much of it has been.
    writing: Option<(Record, usize)>,
    /// When the acknowledgements that wait, or else the latest ones, came about.
    acknowledged: Instant,
    is_holding: bool,
    /// Lately a request has followed each acknowledgement at once.
    expects_answer: bool,
    /// Since when the peer has owed something.
    owed_since: Option<Instant>,
    pinged: Option<Instant>,
    /// When it last had something to do, unless it has given back its buffers since.
    used: Option<Instant>,
    traffic: Arc<PeerTraffic>,
}

impl Connection {
    pub fn new(
        stream: Arc<Stream>,
        ciphers: Option<(Cipher, Cipher)>,
        receiver: Receiver,
        traffic: Arc<PeerTraffic>,
        now: Instant,
    ) -> Self {
        traffic.connections.fetch_add(1, Relaxed);
        let (sealer, opener) = ciphers.unzip();
        Self {
            stream,
            is_readable: true,
            is_writable: true,
            is_ending: false,
            sealer,
            opener,
            input: Input::default(),
            receiver,
            writing: None,
            acknowledged: now,
            is_holding: false,
            expects_answer: false,
            owed_since: None,
            pinged: None,
            used: Some(now),
            traffic,
        }
    }

    pub fn awaits_answer(&self) -> bool {
        self.is_holding && self.expects_answer
    }

    pub fn is_owed_anything(&self) -> bool {
        self.owed_since.is_some()
    }

    /// Reads and writes about a record each.
    pub fn step(
        &mut self,
        socket: &mut impl Socket,
        is_hurried: bool,
        now: Instant,
    ) -> Result<Need> {
        let need = self
            .receive(socket, now)?
            .max(self.send(socket, is_hurried, now)?);
        if need == Need::AnotherStep {
            self.used = Some(now);
        }
        Ok(need)
    }

    fn receive(&mut self, socket: &mut impl Socket, now: Instant) -> Result<Need> {
        let (mut need, mut has_read) = (Need::Nothing, false);
        let mut turn = Turn {
            budget: MAX_FRAMES_BYTES as u64,
            ..Turn::unlimited(now)
        };
        loop {
            if let Some(mut frames) = self.input.frames(self.opener.as_mut())? {
                let all = frames.len();
                self.receiver.handle(&mut frames, &mut turn)?;
                let left = frames.len();
                self.input.leave(left);
                self.stream.life().heard = Some(now);
                need = need.max(if left < all {
                    Need::AnotherStep
                } else {
                    Need::AnotherLook
                });
                if left > 0 {
                    break;
                }
            } else if self.is_readable && !std::mem::replace(&mut has_read, true) {
                let (count, has_more) = self.input.read(socket)?;
                self.is_readable = has_more || (self.is_ending && count > 0);
                if count > 0 {
                    self.traffic.bytes_received.fetch_add(count as u64, Relaxed);
                    need = Need::AnotherStep;
                }
            } else {
                break;
            }
        }
        if let Some(round_trip) = self.receiver.take_round_trip() {
            let nanos = (round_trip.as_nanos() as u64).max(1);
            self.traffic.round_trip_nanos.store(nanos, Relaxed);
        }
        Ok(need)
    }

    fn send(&mut self, socket: &mut impl Socket, is_hurried: bool, now: Instant) -> Result<Need> {
        let mut need = Need::Nothing;
        if self.writing.is_none() && self.is_writable {
            need = self.take_record(now);
        }
        if let (Some((record, written)), true) = (&mut self.writing, self.is_writable) {
            match socket.write(&record.sealed()[*written..]) {
                Ok(count) => {
                    *written += count;
                    self.traffic.bytes_sent.fetch_add(count as u64, Relaxed);
                    need = Need::AnotherStep;
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.is_writable = false,
                Err(error) => return Err(error.into()),
            }
        }
        let mut outgoing = self.stream.outgoing();
        if let Some((record, _)) = self
            .writing
            .take_if(|(it, written)| *written == it.sealed().len())
        {
            outgoing.recycle(record);
        }
        outgoing.is_hurried = is_hurried;
        self.owed_since = outgoing
            .is_owed_anything()
            .then(|| self.owed_since.unwrap_or(now));
        if outgoing.wake_a_sleeper(self.stream.lane) {
            need = Need::AnotherStep;
        }
        Ok(need)
    }

    /// Seals the next record, unless it had better wait for more frames.
    fn take_record(&mut self, now: Instant) -> Need {
        let mut outgoing = self.stream.outgoing();
        if outgoing.is_empty() {
            return Need::Nothing;
        } else if outgoing.has_requests() {
            self.expects_answer |= now < self.acknowledged + ANSWER_WAIT;
            if self
                .pinged
                .is_none_or(|last| now > last + ROUND_TRIP_INTERVAL)
                && let Some(ping) = self.receiver.ping(now)
            {
                outgoing.push(&ping);
                self.pinged = Some(now);
            }
        } else if !outgoing.is_urgent() {
            if !std::mem::replace(&mut self.is_holding, true) {
                self.acknowledged = now;
            }
            let held = now - self.acknowledged;
            self.expects_answer &= held < ANSWER_WAIT;
            if self.expects_answer || (self.is_readable && held < GATHER_TIME) {
                return Need::AnotherLook;
            }
        }
        self.is_holding = false;
        let record = outgoing.take_record();
        drop(outgoing);
        self.writing = record
            .filter(|it| !it.frames().is_empty())
            .map(|mut record| {
                record.seal(self.sealer.as_mut());
                (record, 0)
            });
        Need::AnotherStep
    }

    /// Does what time asks for. Returns when to call again, if ever.
    pub fn tick(&mut self, now: Instant) -> Result<Option<Instant>> {
        if let Some(owed_since) = self.owed_since {
            let heard = self.stream.life().heard;
            let silence =
                now.saturating_duration_since(heard.unwrap_or(owed_since).max(owed_since));
            let round_trip = Duration::from_nanos(self.traffic.round_trip_nanos.load(Relaxed));
            if silence >= MAX_SILENCE {
                return Err(Error::Silent);
            } else if silence >= PROBE_INTERVAL.max(2 * round_trip) && self.writing.is_none() {
                self.stream.outgoing().push(&Frame::Probe);
                self.stream.call_poller();
            }
            return Ok(Some(now + PROBE_INTERVAL));
        }
        if self.used.take_if(|used| now >= *used + IDLE_TIME).is_some() {
            self.input.shrink();
            self.stream.outgoing().shrink();
        }
        Ok(self.used.map(|used| used + IDLE_TIME))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.traffic.connections.fetch_sub(1, Relaxed);
    }
}
