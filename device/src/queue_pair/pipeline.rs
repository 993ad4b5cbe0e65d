//! A requester whose replies take a while: it runs ahead of them, and goes back if they fail.
//!
//! A WQE stays in the guest's ring until it is answered, and is read again for its answer and for
//! each new attempt. So a pipeline is a few counters, however much is under way.

use std::time::{Duration, Instant};

use pvrdma_ring::abi::{Opcode, QpState, QpType, SendFlags, Status};

use super::message::{Op, Reply, Request};
use super::requester::{PSN_MASK, Requester};
use super::work::{SendWork, SentRequest, is_local};
use super::{Progress, Turn};
use crate::objects::{Objects, REMEMBERED_ATOMICS, Stall, patience};

/// What a message counts as in a flight's load, besides its payload.
const MESSAGE_LOAD: u64 = 64;
const MAX_LOAD: u64 = 64 << 20;
/// A QP with no more than this under way takes the express lane.
const MAX_EXPRESS_LOAD: u64 = 32 << 10;
/// Keeps a request that is ahead of the responder from passing for a duplicate.
const MAX_PACKETS: u32 = 1 << 22;
/// How often a QP that waits looks at its connection: soon at first, and then less often.
const FIRST_CHECK: Duration = Duration::from_millis(4);
const SLOWEST_CHECK: Duration = Duration::from_millis(64);

/// A QP outwaits one of TCP's own retransmissions, however short its timeouts.
const MIN_PATIENCE: Duration = Duration::from_millis(250);

/// Two streams lead to each host, so that small messages do not queue behind large ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Express,
    Bulk,
}

/// What replies must show to be taken for those that a QP awaits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    /// The backend's number for the stream that carries the requests.
    pub stream: u64,
    /// New each time that the QP starts from its oldest WQE.
    pub attempt: u32,
}

/// The reply to a QP's oldest unanswered request.
#[derive(Clone, Copy, Debug)]
pub enum Answer<'a> {
    /// The responder has so many more bytes of the message, which goes on.
    Part(u32),
    /// The next bytes of a read.
    Data(&'a [u8]),
    /// [`Reply::Done`] stands for all the rest of the message.
    Reply(Reply),
}

/// Why a QP sends no more for now.
#[derive(Clone, Copy, Debug)]
pub enum Halt {
    TurnEnds(Progress),
    /// The backend goes on with [`Requester::next_check`].
    AwaitsReplies,
}

/// The requests of one attempt that have no reply yet.
#[derive(Clone, Copy)]
struct Flight {
    ticket: Ticket,
    lane: Lane,
    /// The next request: its WQE, counted from the oldest, its offset and its sequence number.
    ahead: u32,
    offset: u32,
    psn: u32,
    load: u64,
    peak_load: u64,
    reads: u32,
    atomics: u32,
    registrations: u32,
    /// So many of the oldest WQEs may have been carried out before this attempt.
    repeats: u32,
}

/// How long a QP has waited without a sign of life from its peer's host.
#[derive(Clone, Copy)]
struct Wait {
    checked: Instant,
    interval: Duration,
    silence: Duration,
}

pub(crate) struct Pipeline {
    flight: Option<Flight>,
    /// The most load. A refusal takes it away, since all that followed was sent in vain.
    allowance: u64,
    /// The last flight was, or wanted to be, too heavy for the express lane.
    is_heavy: bool,
    /// It has more to send once a reply has come.
    is_blocked: bool,
    /// The responder has turned the oldest request away, and is not asked again before this.
    held_until: Option<Instant>,
    wait: Option<Wait>,
}

impl Default for Pipeline {
    fn default() -> Self {
        Self {
            flight: None,
            allowance: MAX_LOAD,
            is_heavy: false,
            is_blocked: false,
            held_until: None,
            wait: None,
        }
    }
}

fn load_of(request: &Request) -> u64 {
    u64::from(request.len) + if request.offset == 0 { MESSAGE_LOAD } else { 0 }
}

impl Flight {
    fn pass_oldest(&mut self) {
        (self.ahead, self.repeats) = (self.ahead - 1, self.repeats.saturating_sub(1));
    }

    /// The counter that a whole message of this kind belongs in, if it brings a result back.
    fn results(&mut self, op: Op) -> Option<&mut u32> {
        match op {
            Op::Read { .. } => Some(&mut self.reads),
            _ => op.returns_original().then_some(&mut self.atomics),
        }
    }
}

impl Objects {
    /// The requester of the QP with this handle, if it awaits replies to that ticket.
    pub fn awaiting_requester(&mut self, handle: u32, ticket: Ticket) -> Option<Requester<'_>> {
        let id = self.qps.find(handle).ok()?;
        let qp = &mut self.qps[id];
        let can_send = qp.can_send();
        let pipeline = qp.requester.pipeline.as_mut()?;
        pipeline.flight.filter(|flight| flight.ticket == ticket)?;
        if self.is_frozen || !can_send {
            // The replies have nowhere to go, so the responder will be asked again.
            (pipeline.flight, pipeline.wait) = (None, None);
            self.wake_qp(id);
            return None;
        }
        self.save_start_of_sending(id);
        Some(Requester { objects: self, id })
    }

    /// The peer of the QP with this handle says that it has a receive now.
    pub fn peer_has_receive(&mut self, handle: u32) {
        if let Ok(id) = self.qps.find(handle)
            && let state = &mut self.qps[id].requester
            && let (Some(Stall::NoReceive), Some(pipeline)) = (state.stall, &mut state.pipeline)
            && pipeline.held_until.take().is_some()
        {
            self.wake_qp(id);
        }
    }
}

impl Requester<'_> {
    fn pipeline(&mut self) -> &mut Pipeline {
        let state = &mut self.objects.qps[self.id].requester;
        state.pipeline.get_or_insert_default()
    }

    fn flight(&self) -> Option<Flight> {
        self.qp().requester.pipeline.as_ref()?.flight
    }

    /// That of the requests under way, if there are any.
    pub fn ticket(&self) -> Option<Ticket> {
        self.flight().map(|flight| flight.ticket)
    }

    /// Gives up the requests under way. The next one is the oldest again.
    pub fn go_back(&mut self) {
        self.pipeline().flight = None;
    }

    /// The QP's requests take a path that answers at once, or none.
    #[inline]
    pub fn close_pipeline(&mut self) {
        if self.qp().requester.pipeline.is_some() {
            self.objects.qps[self.id].requester.pipeline = None;
        }
    }

    /// Like [`Self::next_request`], for the first request that has not been sent. It has at most
    /// `max_len` bytes, and must take the lane that comes with it.
    pub fn next_request_ahead(
        &mut self,
        work: &mut SendWork,
        max_len: u32,
        turn: &mut Turn,
    ) -> Result<(Request, Lane), Halt> {
        let pipeline = self.pipeline();
        let (mut request, lane) = match pipeline.flight {
            Some(_) if turn.budget == 0 => return Err(Halt::TurnEnds(Progress::Busy)),
            Some(flight) => (self.request_behind_others(work, turn)?, flight.lane),
            None => {
                pipeline.held_until.take_if(|until| turn.now >= *until);
                if let Some(until) = pipeline.held_until {
                    return Err(Halt::TurnEnds(Progress::Stalled(until)));
                }
                let request = self.next_request(work, turn).map_err(Halt::TurnEnds)?;
                let is_light = u64::from(request.total) + MESSAGE_LOAD <= MAX_EXPRESS_LOAD;
                let pipeline = self.pipeline();
                let lane = match (is_light || request.is_probe()) && !pipeline.is_heavy {
                    true => Lane::Express,
                    false => Lane::Bulk,
                };
                (request, lane)
            }
        };
        request.len = (request.total - request.offset).min(max_len);
        Ok((request, lane))
    }

    /// Whatever is out of the ordinary waits until it is the oldest, and ends as on any path.
    fn request_behind_others(
        &mut self,
        work: &mut SendWork,
        turn: &mut Turn,
    ) -> Result<Request, Halt> {
        let total = loop {
            let flight = self.flight().ok_or(Halt::AwaitsReplies)?;
            let qp = self.qp();
            if qp.state() != QpState::RTS && flight.ahead >= qp.requester.begun {
                return Err(Halt::AwaitsReplies);
            }
            if qp.requester.may_be_behind && flight.ahead >= flight.repeats {
                return Err(self.block());
            }
            match self.load_ahead(work, flight.ahead) {
                Ok(None) => return Err(Halt::AwaitsReplies),
                Ok(Some(total)) if !is_local(work.header.opcode) => break total,
                Ok(Some(_)) if turn.budget == 0 => return Err(Halt::TurnEnds(Progress::Busy)),
                Ok(Some(_)) if self.register_ahead(work) => turn.spend(Turn::WQE_COST),
                _ => return Err(self.block()),
            }
        };
        let flight = self.flight().ok_or(Halt::AwaitsReplies)?;
        let mut request = self.connected_request(work, total, flight.psn, flight.offset.min(total));
        request.is_repeat = flight.ahead < flight.repeats;
        let (_, next_psn) = request.service.sequence_numbers().unwrap_or_default();
        let packets = next_psn.wrapping_sub(self.qp().attributes.sq_psn) & PSN_MASK;
        let is_fenced = work.header.send_flags.contains(SendFlags::FENCE);
        let may_begin = packets <= MAX_PACKETS
            && !(is_fenced && flight.reads + flight.atomics > 0)
            && !(request.op.returns_original() && flight.atomics as usize >= REMEMBERED_ATOMICS);
        let pipeline = self.pipeline();
        if flight.lane == Lane::Express {
            pipeline.is_heavy |= flight.load + MESSAGE_LOAD + u64::from(total) > MAX_EXPRESS_LOAD;
        }
        let changes_lane = flight.lane == Lane::Express && pipeline.is_heavy;
        let has_room = flight.load < pipeline.allowance && !changes_lane;
        match has_room && (flight.offset > 0 || may_begin) && self.permits_payload(work, total) {
            true => Ok(request),
            false => Err(self.block()),
        }
    }

    /// Storage drivers register memory before each request, which must not cost a round trip.
    /// Returns whether the flight has moved past the WQE in `work`.
    fn register_ahead(&mut self, work: &SendWork) -> bool {
        let Some(mut flight) = self.flight() else {
            return false;
        };
        let header = &work.header;
        if header.opcode != Opcode::FAST_REGISTER || header.send_flags.contains(SendFlags::FENCE) {
            return false;
        }
        if self.run_local(header, flight.ahead).is_err() {
            return false;
        }
        (flight.registrations, flight.ahead) = (flight.registrations + 1, flight.ahead + 1);
        self.pipeline().flight = Some(flight);
        true
    }

    fn block(&mut self) -> Halt {
        self.pipeline().is_blocked = true;
        Halt::AwaitsReplies
    }

    /// The ticket that the next request gets, if it goes on `stream`.
    pub fn ticket_on(&mut self, stream: u64) -> Ticket {
        self.ticket().unwrap_or_else(|| Ticket {
            stream,
            attempt: self.next_epoch(),
        })
    }

    /// Copies the bytes that travel with `request` into `payload`, and counts it as sent. After an
    /// error it must not be sent.
    pub fn send_ahead(
        &mut self,
        work: &SendWork,
        request: &Request,
        (ticket, lane): (Ticket, Lane),
        payload: &mut [u8],
        turn: &mut Turn,
    ) -> Result<(), Halt> {
        if !self.read_payload_at(self.own_payload(work), request.offset, payload) {
            if self.flight().is_some() {
                return Err(self.block());
            }
            let ended = self.on_reply(
                work,
                request,
                Reply::Refused(Status::LOCAL_PROTECTION),
                turn,
            );
            return Err(Halt::TurnEnds(ended.unwrap_or(Progress::Busy)));
        }
        turn.spend(Turn::WQE_COST + payload.len() as u64);
        let qp = &mut self.objects.qps[self.id];
        let pipeline = qp.requester.pipeline.get_or_insert_default();
        let flight = pipeline.flight.get_or_insert(Flight {
            ticket,
            lane,
            ahead: 0,
            offset: 0,
            psn: qp.attributes.sq_psn,
            load: 0,
            peak_load: 0,
            reads: 0,
            atomics: 0,
            registrations: 0,
            repeats: qp.requester.begun,
        });
        let begins = !request.is_probe() && flight.ahead >= qp.requester.begun;
        if begins {
            qp.requester.begun = flight.ahead + 1;
        }
        flight.load += load_of(request);
        flight.peak_load = flight.peak_load.max(flight.load);
        flight.offset = request.offset + request.len;
        if let (true, Some((_, next_psn))) = (request.is_last(), request.service.sequence_numbers())
        {
            (flight.ahead, flight.offset, flight.psn) = (flight.ahead + 1, 0, next_psn);
            if let Some(results) = flight.results(request.op) {
                *results += 1;
            }
        }
        if begins {
            self.save_begun(self.id, 1);
        }
        Ok(())
    }

    /// Acts on the reply to the oldest request. Returns false once no other reply is awaited.
    pub fn on_answer(&mut self, work: &mut SendWork, answer: Answer<'_>, now: Instant) -> bool {
        let Some(mut flight) = self.flight() else {
            return false;
        };
        let turn = &mut Turn::unlimited(now);
        let Ok(Some(total)) = self.load_ahead(work, 0) else {
            // The guest has spoilt a WQE that it had posted. The QP's next turn reports that.
            return self.start_over(None);
        };
        let (qp, offset) = (self.qp(), self.qp().requester.offset.min(total));
        let mut request = self.connected_request(work, total, qp.attributes.sq_psn, offset);
        let sent_bytes = if flight.ahead > 0 {
            total
        } else {
            flight.offset.min(total)
        };
        let reply = self.accept(work, &mut request, answer, sent_bytes, flight.ahead > 0);
        if !matches!(reply, Reply::Done | Reply::Original(_)) {
            // The responder passes over the rest of this attempt.
            self.objects.qps[self.id].requester.begun = flight.repeats;
        }
        let progress = self.on_reply(work, &request, reply, turn);
        match (reply, progress) {
            (Reply::Done | Reply::Original(_), _) if self.qp().can_send() => {}
            (_, Some(Progress::Stalled(until))) => return self.start_over(Some(until)),
            _ => return self.start_over(None),
        }
        flight.load = flight.load.saturating_sub(load_of(&request));
        if request.is_last() {
            flight.pass_oldest();
            if let Some(results) = flight.results(request.op) {
                *results = results.saturating_sub(1);
            }
            self.finish_registrations(work, &mut flight, turn);
        }
        let is_over = flight.ahead == 0 && flight.offset <= self.qp().requester.offset;
        let pipeline = self.pipeline();
        pipeline.allowance = MAX_LOAD.min(pipeline.allowance + load_of(&request));
        (pipeline.flight, pipeline.wait) = ((!is_over).then_some(flight), None);
        if is_over && flight.lane == Lane::Bulk {
            pipeline.is_heavy = flight.peak_load > MAX_EXPRESS_LOAD;
        }
        if std::mem::take(&mut pipeline.is_blocked)
            || (is_over && self.qp().state() != QpState::RTS)
        {
            self.wake_qp(self.id);
        }
        !is_over
    }

    /// Turns an answer into the reply to `request`, which it shortens to the bytes that it covers.
    /// Another host wrote it, so it must fit the WQE: only a read lets bytes into the guest's memory.
    fn accept(
        &self,
        work: &SendWork,
        request: &mut Request,
        answer: Answer<'_>,
        sent_bytes: u32,
        is_all_sent: bool,
    ) -> Reply {
        let (is_read, is_atomic) = (
            matches!(request.op, Op::Read { .. }),
            request.op.returns_original(),
        );
        let (len, is_fitting) = match answer {
            Answer::Part(len) => (len, !is_read && !is_atomic && len < request.len),
            Answer::Data(bytes) => (bytes.len() as u32, is_read),
            Answer::Reply(Reply::Done) => (request.len, !is_read && !is_atomic),
            Answer::Reply(Reply::Original(_)) => (request.len, is_atomic),
            Answer::Reply(refusal) => return refusal,
        };
        let was_sent =
            len <= sent_bytes.saturating_sub(request.offset) && (is_all_sent || len < request.len);
        if !is_fitting || !was_sent {
            return Reply::Refused(Status::BAD_RESPONSE);
        }
        request.len = len;
        match answer {
            Answer::Data(bytes)
                if !self.write_payload_at(self.own_payload(work), request.offset, bytes) =>
            {
                Reply::Refused(Status::LOCAL_PROTECTION)
            }
            Answer::Reply(reply) => reply,
            Answer::Part(_) | Answer::Data(_) => Reply::Done,
        }
    }

    /// Completes the registrations that were run ahead, and are now the oldest WQEs.
    fn finish_registrations(&mut self, work: &mut SendWork, flight: &mut Flight, turn: &mut Turn) {
        while flight.registrations.min(flight.ahead) > 0
            && self.load_ahead(work, 0).is_ok_and(|total| total.is_some())
            && work.header.opcode == Opcode::FAST_REGISTER
        {
            flight.registrations -= 1;
            flight.pass_oldest();
            let (id, sent) = (self.id, SentRequest::new(&work.header, 0));
            self.take_wqe(turn);
            self.complete_send(id, sent, Status::SUCCESS);
        }
    }

    fn start_over(&mut self, held_until: Option<Instant>) -> bool {
        let pipeline = self.pipeline();
        (pipeline.flight, pipeline.wait, pipeline.allowance) = (None, None, 0);
        pipeline.held_until = held_until;
        self.wake_qp(self.id);
        false
    }

    /// When the QP is to call [`Self::silence`] again, unless that time has come.
    pub fn next_check(&mut self, now: Instant) -> Option<Instant> {
        let patience = self.patience();
        let wait = self.pipeline().wait.get_or_insert(Wait {
            checked: now,
            interval: FIRST_CHECK,
            silence: Duration::ZERO,
        });
        let interval = wait.interval.min(patience.saturating_sub(wait.silence));
        Some(wait.checked + interval).filter(|&due| now < due)
    }

    /// How long the QP has waited with no sign of life on its stream, whose last was at `heard`.
    pub fn silence(&mut self, heard: Option<Instant>, now: Instant) -> Duration {
        let Some(wait) = &mut self.pipeline().wait else {
            return Duration::ZERO;
        };
        // While this guest was paused or this daemon had no CPU, nobody was listening.
        let watched = (now - wait.checked).min(wait.interval + SLOWEST_CHECK);
        wait.silence = match heard.filter(|&heard| heard > wait.checked) {
            Some(heard) => now.saturating_duration_since(heard).min(watched),
            None => wait.silence + watched,
        };
        (wait.checked, wait.interval) = (now, SLOWEST_CHECK.min(2 * wait.interval));
        let silence = wait.silence;
        let stall = &mut self.objects.qps[self.id].requester.stall;
        if silence >= SLOWEST_CHECK {
            *stall = Some(Stall::HostSilent);
        } else {
            stall.take_if(|stall| *stall == Stall::HostSilent);
        }
        silence
    }

    /// How long the QP's own timeouts let it wait for an answer.
    pub fn patience(&self) -> Duration {
        let for_restart = self.qp().requester.patient_until.map(|_| self.pause_limit);
        patience(&self.qp().attributes).max(MIN_PATIENCE) + for_restart.unwrap_or_default()
    }

    /// Ends the oldest request with "retries exceeded". A UC QP loses all that it has sent instead.
    pub fn give_up(&mut self, work: &mut SendWork, turn: &mut Turn) -> Progress {
        self.close_pipeline();
        let is_reliable = self.qp().kind == QpType::RC;
        for _ in 0..if is_reliable {
            1
        } else {
            self.qp().requester.begun.max(1)
        } {
            let Ok(Some(total)) = self.load_ahead(work, 0) else {
                break;
            };
            if is_reliable {
                self.finish(&work.header, total, Status::RETRIES_EXCEEDED, turn);
            } else if let Ok(request) = self.next_request(work, &mut Turn::unlimited(turn.now)) {
                self.on_reply(work, &request, Reply::LOST, turn);
            }
        }
        Progress::Busy
    }

    /// Copies the WQE that is so many places past the oldest, if that is posted. Returns its length.
    fn load_ahead(&mut self, work: &mut SendWork, ahead: u32) -> Result<Option<u32>, ()> {
        let Objects {
            qps,
            ram,
            limits,
            features,
            ..
        } = &mut *self.objects;
        let qp = &mut qps[self.id];
        let slot = qp.send.peek_ahead(ram, ahead).map_err(drop)?;
        slot.map(|slot| work.load(slot, qp, limits, *features).map_err(drop))
            .transpose()
    }
}
