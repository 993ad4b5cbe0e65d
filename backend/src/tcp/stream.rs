//! What devices share of one connection: the frames that wait for it, and whether it is alive.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use pvrdma_device::{Lane, Wake, Waker};

use super::frame::{Addressee, Frame, MAX_SLICE, QpName, Route, max_owed};
use super::poller::{Job, Jobs};
use super::record::{MAX_FRAMES_BYTES, Record, SLICES_PER_RECORD};
use super::sleepers::Sleepers;
use crate::directory::PeerId;

const SPARE_RECORDS: usize = 4;

pub struct Stream {
    /// No other stream of this daemon ever has it.
    pub number: u64,
    pub peer: PeerId,
    pub lane: Lane,
    outgoing: Mutex<Outgoing>,
    life: Mutex<Life>,
    is_closed: AtomicBool,
    /// The peer's QPs for which a receive has been posted.
    receivers_ready: Mutex<Vec<QpName>>,
    /// Set while its poller has been asked to look at it.
    is_listed: AtomicBool,
    jobs: Arc<Jobs>,
    this: Weak<Self>,
}

#[derive(Clone, Copy)]
pub struct Life {
    /// When the connection was asked for, or took its latest step towards being open.
    pub opened: Instant,
    /// When a frame last came.
    pub heard: Option<Instant>,
}

#[derive(Default)]
pub struct Outgoing {
    /// The last one takes more frames.
    records: VecDeque<Record>,
    spare: Vec<Record>,
    own_bytes: usize,
    reply_bytes: usize,
    /// The cost of the requests and datagrams for which the peer has given no credit yet.
    owed: u64,
    /// Something waits besides acknowledgements.
    is_urgent: bool,
    /// Small messages are about, which should not wait long for the worker.
    pub is_hurried: bool,
    /// What the latest frames of these kinds said.
    route: Option<Route>,
    addressee: Option<Addressee>,
    sleepers: Sleepers,
    /// Since when a datagram has found no room.
    full_since: Option<Instant>,
}

impl Stream {
    pub fn new(peer: PeerId, lane: Lane, jobs: Arc<Jobs>, now: Instant) -> Arc<Self> {
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        Arc::new_cyclic(|this| Self {
            number: NUMBERS.fetch_add(1, Relaxed),
            peer,
            lane,
            outgoing: Mutex::default(),
            life: Mutex::new(Life {
                opened: now,
                heard: None,
            }),
            is_closed: AtomicBool::new(false),
            receivers_ready: Mutex::default(),
            is_listed: AtomicBool::new(false),
            jobs,
            this: this.clone(),
        })
    }

    pub fn outgoing(&self) -> MutexGuard<'_, Outgoing> {
        self.outgoing.lock()
    }

    pub fn life(&self) -> MutexGuard<'_, Life> {
        self.life.lock()
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Acquire)
    }

    /// Has the connection reset, so that nothing which it still holds can arrive later.
    pub fn close(&self) {
        self.is_closed.store(true, Release);
        let mut outgoing = std::mem::take(&mut *self.outgoing());
        while outgoing.sleepers.wake_next().is_some() {}
        self.call_poller();
    }

    /// Has its poller look at it soon.
    pub fn call_poller(&self) {
        if !self.is_listed.swap(true, SeqCst) {
            self.jobs.push(Job::Look(self.this.clone()));
        }
    }

    /// The poller is about to look at it.
    pub fn answer_call(&self) {
        self.is_listed.store(false, SeqCst);
    }

    pub fn announce_receives(&self) {
        for qp in std::mem::take(&mut *self.receivers_ready.lock()) {
            self.outgoing().push(&Frame::ReceivePosted(qp));
        }
    }
}

/// A responder calls this with its device locked, which the receiver may be while it has `outgoing`.
impl Wake for Stream {
    fn wake(&self, qp: u64) {
        if !self.is_closed() {
            self.receivers_ready.lock().push(qp.into());
            self.call_poller();
        }
    }
}

impl Outgoing {
    /// Whether it takes another request or datagram.
    pub fn has_room(&self, lane: Lane) -> bool {
        // What waits here becomes one record. More would only grow cold.
        let slices = if self.is_hurried {
            1
        } else {
            SLICES_PER_RECORD
        };
        self.own_bytes < slices * MAX_SLICE as usize && self.owed < max_owed(lane)
    }

    /// How long datagrams have found no room, unless there is some.
    pub fn full_for(&mut self, lane: Lane, now: Instant) -> Option<Duration> {
        self.full_since = (!self.has_room(lane)).then(|| self.full_since.unwrap_or(now));
        self.full_since.map(|since| now - since)
    }

    /// A peer that keeps to its credit cannot make this true.
    pub fn has_too_many_replies(&self, lane: Lane) -> bool {
        self.reply_bytes as u64 > 2 * max_owed(lane)
    }

    pub fn is_owed_anything(&self) -> bool {
        self.owed > 0
    }

    pub fn credit(&mut self, cost: u64) {
        self.owed = self.owed.saturating_sub(cost);
    }

    /// Whether it takes another request of `qp`.
    #[inline]
    pub fn admits(&mut self, qp: QpName, lane: Lane) -> bool {
        self.sleepers.was_woken(qp) || self.has_room(lane)
    }

    pub fn sleep_until_room(&mut self, qp: QpName, waker: Waker) {
        self.sleepers.add(qp, waker);
    }

    /// Wakes one QP, if there is room or soon will be. Returns whether it found one.
    pub fn wake_a_sleeper(&mut self, lane: Lane) -> bool {
        let is_near = self.own_bytes < 2 * MAX_FRAMES_BYTES && self.owed < max_owed(lane) * 5 / 4;
        let may_wake = self.has_room(lane) || (is_near && !self.sleepers.are_many_woken());
        may_wake && self.sleepers.wake_next().is_some()
    }

    /// The requests that follow take this route.
    pub fn set_route(&mut self, route: Route) {
        if self.route.replace(route) != Some(route) {
            self.push(&Frame::Route(route));
        }
    }

    /// The replies that follow are for this QP.
    pub fn set_addressee(&mut self, addressee: Addressee) {
        if self.addressee.replace(addressee) != Some(addressee) {
            self.push(&Frame::Addressee(addressee));
        }
    }

    /// Acknowledges the messages that `count` has gathered.
    pub fn push_done(&mut self, count: &mut u32) {
        if *count > 0 {
            self.push(&Frame::Done(std::mem::take(count)));
        }
    }

    pub fn push(&mut self, frame: &Frame) {
        let Ok(()) = self.push_with(frame, |_| Ok::<_, Infallible>(()));
    }

    /// Adds `frame` and a payload that `fill` writes, unless that fails.
    #[inline]
    pub fn push_with<E>(
        &mut self,
        frame: &Frame,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let record = match self.records.back_mut() {
            Some(record) if record.has_room_for(frame.payload_len()) => record,
            _ => self
                .records
                .push_back_mut(self.spare.pop().unwrap_or_default()),
        };
        let bytes = record.push(frame, fill)?;
        if frame.is_from_a_requester() {
            record.own_bytes += bytes;
            self.own_bytes += bytes;
            self.owed += frame.cost();
        } else {
            self.reply_bytes += bytes;
        }
        self.is_urgent |= !frame.can_wait();
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub fn is_urgent(&self) -> bool {
        self.is_urgent
    }

    /// Whether requests or datagrams wait.
    pub fn has_requests(&self) -> bool {
        self.own_bytes > 0
    }

    pub fn take_record(&mut self) -> Option<Record> {
        let record = self.records.pop_front()?;
        self.own_bytes -= record.own_bytes;
        self.reply_bytes -= record.frames().len() - record.own_bytes;
        self.is_urgent &= !self.records.is_empty();
        Some(record)
    }

    pub fn recycle(&mut self, mut record: Record) {
        if self.spare.len() < SPARE_RECORDS {
            record.clear();
            self.spare.push(record);
        }
    }

    /// Gives back the memory that holds nothing.
    pub fn shrink(&mut self) {
        self.spare = Vec::new();
        self.records.shrink_to_fit();
        self.sleepers.shrink();
    }
}
