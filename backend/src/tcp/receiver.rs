//! The frames that come from another daemon: requests for this one's guests, and replies to theirs.
//!
//! That daemon is trusted only to speak for its own guests. A request goes through the directory's
//! rules and the responder's checks, and a reply reaches only a QP that awaits it on this stream.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pvrdma_device::{
    Answer, Attempt, Objects, Op, Payload, Reply, Request, SendWork, Stall, Ticket, Turn, Waker,
};
use pvrdma_ring::abi::{GSI_QPN, MULTICAST_QPN};

use super::error::{Error, Result};
use super::frame::{Addressee, Datagram, Failure, Frame, Route, Slice};
use super::refusals::Refusals;
use super::stream::Stream;
use crate::directory::{Directory, PeerView};

pub struct Receiver {
    view: PeerView,
    stream: Arc<Stream>,
    route: Option<Route>,
    /// A request on that route has failed, so the later ones would be out of order.
    has_failed: bool,
    refusals: Refusals,
    addressee: Option<Addressee>,
    /// The cost of what has been dealt with, and not yet credited.
    credit: u64,
    /// How many members of its group the multicast that comes next has reached.
    members_served: usize,
    pinged: Option<Instant>,
    round_trip: Option<Duration>,
    work: SendWork,
}

/// Frames, and how to take the first only if it turns out that it can be handled now.
struct Frames<'a, 'b>(&'b mut &'a [u8]);

impl<'a> Frames<'a, '_> {
    /// Takes the next frame if `pick` wants it. Any error is left for the caller's caller to meet.
    #[inline]
    fn next_if<T>(
        &mut self,
        turn: &mut Turn,
        pick: impl FnOnce(Frame, &'a [u8]) -> Option<T>,
    ) -> Option<T> {
        let mut rest = Some(*self.0).filter(|rest| !rest.is_empty() && turn.budget > 0)?;
        let (frame, payload) = Frame::take(&mut rest).ok()?;
        let picked = pick(frame, payload)?;
        turn.spend(frame.cost() + (self.0.len() - rest.len()) as u64);
        *self.0 = rest;
        Some(picked)
    }
}

impl Receiver {
    pub fn new(directory: Arc<Directory>, stream: Arc<Stream>) -> Self {
        Self {
            view: PeerView::new(directory, stream.peer),
            stream,
            route: None,
            has_failed: false,
            refusals: Refusals::default(),
            addressee: None,
            credit: 0,
            members_served: 0,
            pinged: None,
            round_trip: None,
            work: SendWork::default(),
        }
    }

    /// The frame that starts a measurement of the round trip, unless one is under way.
    pub fn ping(&mut self, now: Instant) -> Option<Frame> {
        let is_first = self.pinged.is_none();
        self.pinged.get_or_insert(now);
        is_first.then_some(Frame::Ping)
    }

    pub fn take_round_trip(&mut self) -> Option<Duration> {
        self.round_trip.take()
    }

    /// Handles frames from the front of `bytes`, until the turn is spent or a device stays locked.
    pub fn handle(&mut self, bytes: &mut &[u8], turn: &mut Turn) -> Result<()> {
        while !bytes.is_empty() && turn.budget > 0 {
            let before = bytes.len();
            self.handle_next(bytes, turn)?;
            if bytes.len() == before {
                break;
            }
        }
        let mut outgoing = self.stream.outgoing();
        if self.credit > 0 {
            self.refusals.note_credit(self.credit, self.stream.lane);
            outgoing.push(&Frame::Credit(std::mem::take(&mut self.credit)));
        }
        match outgoing.has_too_many_replies(self.stream.lane) {
            true => Err(Error::Violation("more requests than it takes replies to")),
            false => Ok(()),
        }
    }

    /// Handles the first frame, and those of its kind that follow it under the same device's lock.
    #[inline]
    fn handle_next(&mut self, bytes: &mut &[u8], turn: &mut Turn) -> Result<()> {
        let mut rest = *bytes;
        let (frame, payload) = Frame::take(&mut rest)?;
        match frame {
            Frame::Route(route) => {
                self.has_failed = self.refusals.contains(&route.requester);
                self.route = Some(route);
            }
            Frame::Request(_) => {
                let route = self
                    .route
                    .ok_or(Error::Violation("a request with no route"))?;
                self.serve_requests(&route, &mut Frames(bytes), turn);
                return Ok(());
            }
            Frame::Datagram(datagram) => match self.deliver(&datagram, payload, turn) {
                Some(()) => self.credit += frame.cost(),
                None => return Ok(()),
            },
            Frame::Addressee(addressee) => self.addressee = Some(addressee),
            Frame::Done(_)
            | Frame::Part(_)
            | Frame::Data(_)
            | Frame::Original(_)
            | Frame::Failed(_) => {
                let addressee = self
                    .addressee
                    .ok_or(Error::Violation("a reply to nobody"))?;
                self.take_replies(addressee, &mut Frames(bytes), turn);
                return Ok(());
            }
            Frame::Credit(cost) => self.stream.outgoing().credit(cost),
            Frame::ReceivePosted(qp) => {
                let device = self.view.own_device(qp.guest);
                let wake =
                    |objects: &mut Objects, _: &mut Turn| objects.peer_has_receive(qp.handle);
                if device.is_some_and(|device| device.try_lock_for_host(turn, wake).is_none()) {
                    return Ok(());
                }
            }
            Frame::Ping => self.stream.outgoing().push(&Frame::Pong),
            Frame::Pong => self.round_trip = self.pinged.take().map(|then| turn.now - then),
            Frame::Probe => {}
        }
        turn.spend(frame.cost() + (bytes.len() - rest.len()) as u64);
        *bytes = rest;
        Ok(())
    }

    fn serve_requests(&mut self, route: &Route, frames: &mut Frames<'_, '_>, turn: &mut Turn) {
        match self
            .view
            .recipient(route.requester.qp.guest, route.destination)
        {
            Some(device) if !self.has_failed => {
                device.try_lock_for_host(turn, |objects, turn| {
                    self.respond_to_all(Some(objects), route, frames, turn)
                });
            }
            _ => self.respond_to_all(None, route, frames, turn),
        }
    }

    fn respond_to_all(
        &mut self,
        mut objects: Option<&mut Objects>,
        route: &Route,
        frames: &mut Frames<'_, '_>,
        turn: &mut Turn,
    ) {
        let (stream, mut done) = (self.stream.clone(), 0);
        let Addressee { qp, attempt } = route.requester;
        let attempt = Attempt {
            requester: [stream.peer.number(), qp.guest, qp.handle],
            number: attempt,
        };
        let is_superseded =
            (objects.as_ref()).is_some_and(|it| it.is_superseded(route.to, attempt, turn.now));
        let (mut outgoing, mut has_answered) = (stream.outgoing(), false);
        let pick = |frame, payload| match frame {
            Frame::Request(slice) => Some((slice, frame.cost(), payload)),
            _ => None,
        };
        while let Some((slice, cost, payload)) = frames.next_if(turn, pick) {
            self.credit += cost;
            if self.has_failed {
                continue;
            }
            outgoing.set_addressee(route.requester);
            let request = slice.request(route);
            let mut respond = |payload: Payload<'_>| match &mut objects {
                Some(_) if is_superseded => Reply::Unanswered(Stall::OutOfSequence),
                Some(objects) => {
                    let reply = self.respond(objects, route, &request, payload, turn.now);
                    has_answered |= !matches!(reply, Reply::Unanswered(_));
                    reply
                }
                None => Reply::LOST,
            };
            let answer = match slice.op {
                Op::Read { .. } => {
                    outgoing.push_done(&mut done);
                    let read = |room: &mut [u8]| {
                        let reply =
                            respond(Payload::Room(Cell::from_mut(room).as_slice_of_cells()));
                        Failure::of(reply).map_or(Ok(()), Err)
                    };
                    outgoing
                        .push_with(&Frame::Data(slice.len), read)
                        .err()
                        .map(Frame::Failed)
                }
                _ => match respond(Payload::Bytes(payload)) {
                    Reply::Done if request.is_last() => {
                        done += 1;
                        None
                    }
                    reply => Some(reply_frame(&slice, reply)),
                },
            };
            if let Some(answer) = answer {
                if let Frame::Failed(_) = answer {
                    self.has_failed = true;
                    self.refusals.add(route.requester);
                }
                outgoing.push_done(&mut done);
                outgoing.push(&answer);
            }
        }
        outgoing.push_done(&mut done);
        if let Some(objects) = objects.filter(|_| has_answered) {
            objects.note_attempt(route.to, attempt, turn.now);
        }
    }

    #[inline]
    fn respond(
        &mut self,
        objects: &mut Objects,
        route: &Route,
        request: &Request,
        payload: Payload<'_>,
        now: Instant,
    ) -> Reply {
        let sender = route.requester.qp;
        let leads_to_sender = |destination| self.view.leads_to(sender.guest, destination);
        let reply = objects.respond(request, payload, leads_to_sender, now);
        if let Reply::NotReady(_) = reply {
            objects.await_receive_for(
                request.to,
                Waker::new(self.stream.clone(), sender.into()),
                now,
            );
        }
        reply
    }

    /// None if it has to wait for a device's lock, or for the next turn.
    fn deliver(&mut self, datagram: &Datagram, payload: &[u8], turn: &mut Turn) -> Option<()> {
        let (request, envelope) = (datagram.request(), &datagram.envelope);
        let respond = |objects: &mut Objects, turn: &mut Turn| {
            turn.spend(Turn::WQE_COST);
            if objects.respond(&request, Payload::Bytes(payload), |_| true, turn.now) != Reply::Done
            {
                objects.counters_mut().dropped_datagrams += 1;
            }
        };
        // Those for QP1 take the link, where they keep their order with the directory's news.
        if request.to == GSI_QPN || !self.view.may_send_as(datagram.sender, envelope.source) {
            return Some(());
        } else if request.to != MULTICAST_QPN {
            let device = self.view.recipient(datagram.sender, envelope.destination);
            return device.map_or(Some(()), |device| device.try_lock_for_host(turn, respond));
        }
        for member in datagram.members.iter().skip(self.members_served) {
            if let Some(device) = self.view.neighbour(datagram.sender, member) {
                device.try_lock_for_host(turn, respond)?;
            }
            self.members_served += 1;
        }
        self.members_served = 0;
        Some(())
    }

    fn take_replies(&mut self, addressee: Addressee, frames: &mut Frames<'_, '_>, turn: &mut Turn) {
        let ticket = Ticket {
            stream: self.stream.number,
            attempt: addressee.attempt,
        };
        let pick = |frame, payload| match frame {
            Frame::Done(count) => Some((Answer::Reply(Reply::Done), count)),
            Frame::Part(len) => Some((Answer::Part(len), 1)),
            Frame::Data(_) => Some((Answer::Data(payload), 1)),
            Frame::Original(word) => Some((Answer::Reply(Reply::Original(word)), 1)),
            Frame::Failed(failure) => Some((Answer::Reply(failure.reply()), 1)),
            _ => None,
        };
        let device = self.view.own_device(addressee.qp.guest);
        let mut take_all = |objects: Option<&mut Objects>, turn: &mut Turn| {
            let mut requester =
                objects.and_then(|it| it.awaiting_requester(addressee.qp.handle, ticket));
            while let Some((answer, count)) = frames.next_if(turn, pick) {
                let mut count = 0..count;
                while let (Some(awaiting), Some(_)) = (&mut requester, count.next()) {
                    if !awaiting.on_answer(&mut self.work, answer, turn.now) {
                        requester = None;
                    }
                }
            }
        };
        match device {
            Some(device) => {
                _ = device.try_lock_for_host(turn, |objects, turn| take_all(Some(objects), turn))
            }
            None => take_all(None, turn),
        }
    }
}

/// For a request that neither ends its message without a result, nor reads.
fn reply_frame(slice: &Slice, reply: Reply) -> Frame {
    match (reply, Failure::of(reply)) {
        (_, Some(failure)) => Frame::Failed(failure),
        (Reply::Original(word), _) => Frame::Original(word),
        _ => Frame::Part(slice.len),
    }
}
