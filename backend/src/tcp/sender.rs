//! One device's requests and datagrams, on their way into the streams to other daemons.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pvrdma_device::{Envelope, Halt, Lane, Progress, Reply, Request, Requester, SendWork, Turn};
use pvrdma_ring::abi::{QpType, Status};

use super::frame::{Addressee, Datagram, Frame, MAX_SLICE, Members, QpName, Route, Slice};
use super::hosts::{Host, Hosts};
use super::stream::Stream;
use crate::directory::{GuestId, PeerId};

/// For so long a datagram waits for room. After that they are dropped, so that a host which takes
/// none does not hold up those for other hosts.
const DATAGRAM_WAIT: Duration = Duration::from_millis(20);

pub struct Sender {
    hosts: Arc<Hosts>,
    guest: GuestId,
    known: HashMap<PeerId, Arc<Host>>,
    /// The payload of all requests and datagrams so far.
    pub bytes: u64,
}

impl Sender {
    pub fn new(hosts: Arc<Hosts>, guest: GuestId) -> Self {
        let known = HashMap::new();
        Self {
            hosts,
            guest,
            known,
            bytes: 0,
        }
    }

    fn host(&mut self, peer: PeerId) -> Arc<Host> {
        if let Some(host) = self.known.get(&peer) {
            return host.clone();
        }
        self.known.retain(|&peer, _| self.hosts.is_peer(peer));
        self.known
            .entry(peer)
            .or_insert(self.hosts.host(peer))
            .clone()
    }

    /// Serves a connection whose responder is a guest of `peer`.
    pub fn send_connected(
        &mut self,
        peer: PeerId,
        requester: &mut Requester<'_>,
        work: &mut SendWork,
        turn: &mut Turn,
    ) -> Progress {
        if let Halt::TurnEnds(progress) = self.send_all(peer, requester, work, turn) {
            return progress;
        }
        match requester.next_check(turn.now) {
            Some(due) => Progress::Awaiting(due),
            None => self.check(peer, requester, work, turn),
        }
    }

    fn send_all(
        &mut self,
        peer: PeerId,
        requester: &mut Requester<'_>,
        work: &mut SendWork,
        turn: &mut Turn,
    ) -> Halt {
        let (mut request, lane) = match requester.next_request_ahead(work, MAX_SLICE, turn) {
            Ok(next) => next,
            Err(halt) => return halt,
        };
        let (host, under_way) = (self.host(peer), requester.ticket());
        let stream = match under_way {
            Some(ticket) => host.find(ticket.stream),
            None => host.stream(lane, turn.now),
        };
        let Some(stream) = stream else {
            requester.go_back();
            return under_way.map_or(Halt::AwaitsReplies, |_| Halt::TurnEnds(Progress::Busy));
        };
        let ticket = requester.ticket_on(stream.number);
        let qp = self.name_of(requester);
        let route = Route {
            requester: Addressee {
                qp,
                attempt: ticket.attempt,
            },
            destination: requester.qp().peer(),
            to: request.to,
            from: request.from,
            is_reliable: requester.qp().kind() == QpType::RC,
        };
        let (mut outgoing, mut has_sent) = (stream.outgoing(), false);
        let halt = loop {
            if !outgoing.admits(qp, lane) {
                if turn.before_sleep {
                    outgoing.sleep_until_room(qp, requester.waker());
                }
                break Halt::AwaitsReplies;
            }
            outgoing.set_route(route);
            (has_sent, self.bytes) = (true, self.bytes + u64::from(request.len));
            let frame = Frame::Request(Slice::of(&request).expect("the QP is connected"));
            let fill = |payload: &mut [u8]| {
                requester.send_ahead(work, &request, (ticket, lane), payload, turn)
            };
            let sent = outgoing.push_with(&frame, fill);
            match sent.and_then(|()| requester.next_request_ahead(work, MAX_SLICE, turn)) {
                Ok(next) => request = next.0,
                Err(halt) => break halt,
            }
        };
        drop(outgoing);
        if has_sent {
            stream.call_poller();
        }
        halt
    }

    /// The QP has waited for a while, for replies or for room.
    #[cold]
    fn check(
        &mut self,
        peer: PeerId,
        requester: &mut Requester<'_>,
        work: &mut SendWork,
        turn: &mut Turn,
    ) -> Progress {
        let (host, now) = (self.host(peer), turn.now);
        let streams = match requester.ticket() {
            Some(ticket) => Vec::from_iter(host.find(ticket.stream)),
            None => host.streams(),
        };
        let heard = streams
            .iter()
            .filter_map(|stream| stream.life().heard)
            .max();
        let silence = requester.silence(heard, now);
        let patience = requester.patience();
        if silence >= patience {
            // What the kernel still holds must not arrive after the guest has seen it fail.
            let is_silent = |stream: &Arc<Stream>| {
                stream
                    .life()
                    .heard
                    .is_none_or(|heard| now - heard >= silence)
            };
            (host.streams().into_iter().filter(is_silent)).for_each(|stream| stream.close());
            return requester.give_up(work, turn);
        }
        // TCP's own retries may have backed off for longer than the QP waits, so it dials anew.
        let is_stuck =
            |stream: &&Arc<Stream>| (now - stream.life().opened).min(silence) >= patience / 2;
        streams
            .iter()
            .filter(is_stuck)
            .for_each(|stream| stream.close());
        if requester.ticket().is_some() && streams.iter().all(|stream| stream.is_closed()) {
            requester.go_back();
            return Progress::Busy;
        }
        requester
            .next_check(now)
            .map_or(Progress::Busy, Progress::Awaiting)
    }

    /// Sends a copy to each of the peers. For a multicast each comes with its members, in ascending
    /// order. None if nothing was sent yet, for lack of room.
    pub fn send_datagram(
        &mut self,
        peers: &[(PeerId, Vec<GuestId>)],
        requester: &Requester<'_>,
        work: &SendWork,
        (request, envelope): (&Request, Envelope),
        now: Instant,
    ) -> Option<Reply> {
        let mut reply = Reply::LOST;
        for (peer, _) in peers {
            if let Some(stream) = self.host(*peer).stream(Lane::Express, now)
                && (stream.outgoing().full_for(Lane::Express, now))
                    .is_some_and(|time| time < DATAGRAM_WAIT)
            {
                return None;
            }
        }
        for (peer, members) in peers {
            let Some(stream) = self.host(*peer).stream(Lane::Express, now) else {
                continue;
            };
            let mut outgoing = stream.outgoing();
            if !outgoing.has_room(Lane::Express) {
                continue;
            }
            for members in
                Members::covering(members).chain(members.is_empty().then(Members::default))
            {
                let frame = Frame::Datagram(Datagram::new(self.guest, request, envelope, members));
                let sent = outgoing.push_with(&frame, |payload| {
                    let is_read = requester.read_payload(requester.own_payload(work), payload);
                    is_read.then_some(()).ok_or(Status::LOCAL_PROTECTION)
                });
                self.bytes += u64::from(request.len);
                reply = sent.map_or_else(Reply::Refused, |()| Reply::Done);
            }
            drop(outgoing);
            stream.call_poller();
        }
        Some(reply)
    }

    fn name_of(&self, requester: &Requester<'_>) -> QpName {
        QpName {
            guest: self.guest,
            handle: requester.id().handle(),
        }
    }
}
