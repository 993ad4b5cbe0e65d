//! Judging each completion and event that a guest gets.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use pvrdma_driver::abi::{Cqe, CqeFlags, CqeOpcode, EventType, GRH_SIZE, QpType, Status};

use super::areas::AreaId;
use super::{EndId, GuestId, Model, Op, Request, RequestId, SOURCES};
use crate::cluster::network::USER_TIMEOUT;
use crate::trace::trace;

/// After "retries exceeded", only what is on the wire may still arrive.
const WIRE_TIME: Duration = Duration::from_millis(250);

impl Request {
    fn opcode(&self) -> CqeOpcode {
        match self.op {
            Op::Send | Op::SendWithInvalidate { .. } | Op::Datagram { .. } => CqeOpcode::SEND,
            Op::Write(_) => CqeOpcode::WRITE,
            Op::Read(_) => CqeOpcode::READ,
            Op::Atomic { opcode, .. } | Op::Grant { opcode, .. } => opcode,
            Op::AtomicWrite => CqeOpcode::ATOMIC_WRITE,
            Op::Flush => CqeOpcode::FLUSH,
            Op::Invalidate { .. } => CqeOpcode::LOCAL_INV,
        }
    }

    /// Whether it would earn this completion, and leave these bytes in the receive.
    fn is_announced_by(&self, cqe: &Cqe, bytes: &[u8]) -> bool {
        let extra = match (self.op, self.immediate) {
            (Op::SendWithInvalidate { key }, _) => (CqeFlags::INVALIDATE, key),
            (_, Some(immediate)) => (CqeFlags::IMMEDIATE, immediate),
            _ => (CqeFlags::empty(), 0),
        };
        let fits = match self.op {
            Op::Write(_) => cqe.opcode == CqeOpcode::RECV_WRITE_WITH_IMM,
            _ => cqe.opcode == CqeOpcode::RECV && bytes == &SOURCES[self.payload.clone()],
        };
        fits && (cqe.wc_flags, cqe.immediate) == extra
            && cqe.byte_len as usize == self.payload.len()
    }
}

impl Model {
    /// Follows what has befallen the cluster since the last call.
    pub fn follow_cluster(&mut self) {
        let crashes = std::mem::take(&mut self.cluster.lock().history.crashes);
        for guest in 0..self.machines.len() {
            let cluster = self.cluster.lock();
            let vm = &cluster.vms[self.machines[guest].vm];
            let (has_crashed, is_lost) = (crashes.contains(&vm.host), vm.needs_driver);
            drop(cluster);
            for id in self.ends(guest).into_iter().filter(|_| has_crashed) {
                let sends = self.find_end(id.other()).map(|peer| peer.sends.clone());
                let is_atomic =
                    |send: RequestId| matches!(self.requests[send].op, Op::Atomic { .. });
                if sends.into_iter().flatten().any(is_atomic) {
                    self.excuse(id, "a crash may have interrupted an atomic");
                }
            }
            if is_lost && self.machines[guest].program.objects.is_some() {
                self.forget_objects(guest);
            }
        }
    }

    pub fn arm(&mut self, guest: GuestId) -> Result<()> {
        self.poll(guest)?;
        let cq = self.objects(guest).cqs[self.random.usize(..2)];
        self.machines[guest].program.armed.insert(cq.handle);
        Ok(self.machines[guest].guest.arm(cq, false)?)
    }

    /// A message that has succeeded must have been received, so that its peer is polled as well.
    pub fn poll(&mut self, guest: GuestId) -> Result<()> {
        let mut delivered = self.take_completions(guest)?;
        while let Some(id) = delivered.pop() {
            let peer = self.guest_of(self.requests[id].end.other());
            if !self.has_received(peer, id) {
                delivered.extend(self.take_completions(peer)?);
            }
            ensure!(
                self.has_received(peer, id),
                "request {id} has succeeded, and its peer has not received it"
            );
        }
        Ok(())
    }

    pub fn has_received(&self, guest: GuestId, request: RequestId) -> bool {
        self.machines[guest].program.received.contains(&request)
    }

    pub fn has_failed(&mut self, id: EndId) -> bool {
        self.end(id).has_failed
    }

    /// A request of the guest that has yet to complete.
    pub fn outstanding(&self, guest: GuestId) -> Option<RequestId> {
        (self.machines[guest].program.ends.values()).find_map(|end| end.sends.front().copied())
    }

    fn end_with_handle(&self, guest: GuestId, handle: u32) -> Option<EndId> {
        let mut ends = self.machines[guest].program.ends.iter();
        ends.find(|(_, end)| end.qp.handle == handle)
            .map(|(&id, _)| id)
    }

    fn take_events(&mut self, guest: GuestId) -> Result<()> {
        while let Some(event) = self.machines[guest].guest.next_event(Duration::ZERO)? {
            trace!("guest {guest} gets {event:?}");
            let id = self.end_with_handle(guest, event.info);
            match (event.kind, id) {
                (EventType::LAST_WQE_REACHED, Some(id)) => self.end(id).has_reached_last_wqe = true,
                (EventType::QP_FATAL | EventType::QP_ACCESS_ERROR, Some(id)) => {
                    self.require_excuse(id)?
                }
                (
                    EventType::LAST_WQE_REACHED | EventType::QP_FATAL | EventType::QP_ACCESS_ERROR,
                    None,
                ) => {}
                (EventType::COMMUNICATION_ESTABLISHED, _) => {}
                _ => bail!("guest {guest} has done nothing to earn {event:?}"),
            }
        }
        let machine = &mut self.machines[guest];
        while let Some(cq) = machine.guest.next_notification(Duration::ZERO)? {
            machine.program.armed.remove(&cq.handle);
        }
        Ok(())
    }

    /// Returns the messages whose success says that their peers have them.
    fn take_completions(&mut self, guest: GuestId) -> Result<Vec<RequestId>> {
        self.take_events(guest)?;
        let (is_served, mut delivered) = (self.is_served(guest), Vec::new());
        for cq in self.objects(guest).cqs {
            let (machine, mut cqes) = (&mut self.machines[guest], Vec::new());
            (machine.guest).poll_each(cq, usize::MAX, |cqe| cqes.push(cqe))?;
            let was_silent = !cqes.is_empty() && machine.program.armed.remove(&cq.handle);
            ensure!(
                !was_silent || !is_served,
                "an armed CQ of guest {guest} has not fired"
            );
            for cqe in cqes {
                let id = self.end_with_handle(guest, cqe.qp_handle);
                let id = id.with_context(|| format!("guest {guest} has no QP for {cqe:?}"))?;
                let (
                    Cqe {
                        wr_id,
                        opcode,
                        status,
                        byte_len,
                        ..
                    },
                    qp,
                ) = (cqe, self.end(id).qp);
                trace!("{id:?} completes {opcode:?} {wr_id} with {status:?}, {byte_len} bytes");
                ensure!(cqe.qp_number == qp.number, "{cqe:?} is not for {qp:?}");
                match opcode {
                    CqeOpcode::RECV | CqeOpcode::RECV_WRITE_WITH_IMM => {
                        self.on_receive(id, &cqe)?
                    }
                    _ => self.on_send(id, &cqe, &mut delivered)?,
                }
            }
        }
        self.machines[guest].polled = Instant::now();
        Ok(delivered)
    }

    /// The QP has failed.
    fn require_excuse(&mut self, id: EndId) -> Result<()> {
        let end = self.end(id);
        let waits_since = (!end.sends.is_empty()).then_some(end.progressed);
        let connection = &mut self.connections[id.0];
        let [a, b] = connection.guests.map(|guest| self.machines[guest].hosts);
        if connection.excuse.is_none() && connection.kind == QpType::RC {
            let history = &self.cluster.lock().history;
            connection.excuse =
                waits_since.and_then(|since| history.excuse(a | b, since, connection.patience));
        }
        let excuse =
            (connection.excuse).with_context(|| format!("{id:?} has failed with no cause"))?;
        if !std::mem::replace(&mut self.end(id).has_failed, true) {
            trace!("{id:?} may fail, since {excuse}");
        }
        Ok(())
    }

    fn on_send(&mut self, id: EndId, cqe: &Cqe, delivered: &mut Vec<RequestId>) -> Result<()> {
        if cqe.status != Status::SUCCESS {
            self.require_excuse(id)?;
        }
        let number = cqe.wr_id as RequestId;
        ensure!(
            self.end(id).sends.contains(&number),
            "request {number} was not under way"
        );
        let polled = self.machine_of(id).polled;
        self.end(id).progressed = self.end(id).progressed.max(polled);
        while let Some(earlier) = self.end(id).sends.pop_front().filter(|&it| it != number) {
            let is_signalled = self.requests[earlier].is_signalled;
            ensure!(
                !is_signalled,
                "request {number} has completed before request {earlier}"
            );
            self.on_success(earlier, delivered)?;
        }
        let request = self.requests[number].clone();
        match cqe.status {
            Status::SUCCESS => {
                let fits = request.is_signalled && cqe.opcode == request.opcode();
                ensure!(fits, "{cqe:?} does not fit {request:?}");
                return self.on_success(number, delivered);
            }
            Status::RETRIES_EXCEEDED => self.end(id).has_given_up = true,
            Status::FLUSHED => {}
            Status::REMOTE_ACCESS if matches!(request.op, Op::Write(_)) => {}
            // Its peer has gone back to before it made the key.
            Status::REMOTE_ACCESS if self.machine_of(id.other()).life != request.lives[1] => {}
            status => bail!("request {number} has done nothing to earn {status:?}"),
        }
        self.end(id).has_failed_a_send = true;
        match request.op {
            Op::Read(area) | Op::Atomic { result: area, .. } => self.close_area(area).map(drop),
            Op::Write(area) => {
                let grace = if self.end(id).has_given_up {
                    WIRE_TIME
                } else {
                    2 * USER_TIMEOUT
                };
                self.closing_areas.push((Instant::now() + grace, area));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn on_success(&mut self, number: RequestId, delivered: &mut Vec<RequestId>) -> Result<()> {
        let request = self.requests[number].clone();
        let (id, is_reliable) = (request.end, self.kind(request.end) == QpType::RC);
        ensure!(
            !self.end(id).has_failed_a_send,
            "request {number} has succeeded after a failure"
        );
        self.successes += 1;
        // A peer that has been reverted or rebooted since may have had it, and lost it.
        let must_show = is_reliable && self.machine_of(id.other()).life == request.lives[1];
        let is_right = match request.op {
            // A copy that is still on its way is new to a peer that has gone back.
            Op::Write(area) if !must_show => {
                self.closing_areas
                    .push((Instant::now() + 2 * USER_TIMEOUT, area));
                true
            }
            Op::Write(area) => self.close_area(area)?,
            Op::Read(area) => self.close_area(area)?,
            Op::Atomic {
                result, original, ..
            } => {
                let found = self.read_word(result)?;
                self.close_area(result)?;
                found == original && (!must_show || self.has_reached_word(id, number)?)
            }
            Op::AtomicWrite => !must_show || self.has_reached_word(id, number)?,
            Op::Grant { key, .. } => {
                self.note_live_key(id, key);
                true
            }
            Op::Invalidate { key } => self.note_dead_key(id, key).map(|()| true)?,
            Op::Send | Op::SendWithInvalidate { .. } | Op::Datagram { .. } | Op::Flush => true,
        };
        ensure!(
            is_right,
            "request {number} has succeeded without the right bytes: {request:x?}"
        );
        if must_show && self.connections[id.0].messages[id.1].contains(&number) {
            delivered.push(number);
        }
        Ok(())
    }

    /// Whether the word of `id` is as that request or a later one leaves it.
    fn has_reached_word(&mut self, id: EndId, number: RequestId) -> Result<bool> {
        let word = self.connections[id.0].words[id.1];
        let is_cleared = (self.machine_of(id.other()).program.closed_areas).contains_key(&word);
        let (found, mut values) = (
            self.read_word(word)?,
            self.connections[id.0].values[id.1].iter(),
        );
        Ok(is_cleared || values.any(|&(request, value)| request >= number && value == found))
    }

    fn on_receive(&mut self, id: EndId, cqe: &Cqe) -> Result<()> {
        let (guest, is_shared) = (self.guest_of(id), self.end(id).receives.is_none());
        let receives = self.receives(guest, Some(id));
        let place = receives.posted.iter().position(|it| it.0 == cqe.wr_id);
        let taken = place.filter(|&place| place == 0 || is_shared);
        let taken = taken.and_then(|place| receives.posted.remove(place));
        let (_, area) = taken.with_context(|| format!("receive {} was not next", cqe.wr_id))?;
        receives.idle.push(area);
        let is_beside_hostile = self.hostile == Some(self.machines[guest].network);
        match (cqe.status, self.kind(id).is_connected()) {
            (Status::SUCCESS, true) => self.on_message(id, cqe, area)?,
            (Status::SUCCESS, false) => self.on_datagram(id, cqe, area)?,
            (Status::LOCAL_LENGTH, false) if is_beside_hostile => {}
            (Status::FLUSHED | Status::LOCAL_ACCESS, _) => self.require_excuse(id)?,
            (status, _) => bail!("a receive of {id:?} has done nothing to earn {status:?}"),
        }
        self.close_area(area).map(drop)
    }

    /// Whether its guest has gone back to a snapshot or rebooted since it posted the request.
    fn is_of_an_earlier_life(&self, request: &Request) -> bool {
        request.lives[0] != self.machines[self.guest_of(request.end)].life
    }

    fn on_message(&mut self, id: EndId, cqe: &Cqe, area: AreaId) -> Result<()> {
        let len = cqe.byte_len as usize * usize::from(cqe.opcode == CqeOpcode::RECV);
        let (bytes, last) = (self.read_area(area, len)?, self.end(id).last_received);
        let mut messages = self.connections[id.0].messages[1 - id.1].iter().copied();
        let number = messages.find(|&number| {
            let request = &self.requests[number];
            let may_be_next = match self.kind(id) {
                QpType::RC => request.previous == last,
                // What a guest sent before it went back to a snapshot has no order with what follows.
                _ if self.is_of_an_earlier_life(request) => {
                    !self.has_received(self.guest_of(id), number)
                }
                _ => Some(number) > last,
            };
            may_be_next && request.is_announced_by(cqe, &bytes)
        });
        let number = number.with_context(|| {
            format!("{id:?} has received no message that follows request {last:?}: {cqe:?}")
        })?;
        trace!("{id:?} has received request {number}");
        self.end(id).last_received = last.max(Some(number));
        self.machine_of(id).program.received.insert(number);
        match self.requests[number].op {
            Op::Write(area) => ensure!(
                self.close_area(area)?,
                "request {number} is announced without its bytes"
            ),
            Op::SendWithInvalidate { key } => self.note_dead_key(id, key)?,
            _ => {}
        }
        Ok(())
    }

    fn on_datagram(&mut self, id: EndId, cqe: &Cqe, area: AreaId) -> Result<()> {
        let (guest, bytes) = (
            self.guest_of(id),
            self.read_area(area, cqe.byte_len as usize)?,
        );
        let (header, payload) = bytes
            .split_at_checked(GRH_SIZE)
            .context("a datagram has no header")?;
        let (source, network) = (&header[8..24], self.machines[guest].network);
        // By spoiling its saved state, the hostile guest can bind any address that is free.
        let mut neighbours = self.machines.iter().filter(|it| it.network == network);
        if self.hostile == Some(network) && neighbours.all(|it| source != it.gid.0) {
            return Ok(());
        }
        let number = payload
            .first_chunk()
            .and_then(|start| self.datagrams.get(start));
        let &number =
            number.with_context(|| format!("no guest of its network sent {id:?} that datagram"))?;
        let request = &self.requests[number];
        let sender = &self.machines[self.guest_of(request.end)];
        ensure!(
            sender.network == network,
            "datagram {number} has left its network for guest {guest}"
        );
        let is_for_it = [Some(guest), None]
            .map(|to| Op::Datagram { to })
            .contains(&request.op);
        let is_right = source == sender.gid.0 && payload == &SOURCES[request.payload.clone()];
        ensure!(
            is_for_it && is_right,
            "datagram {number} is not what guest {guest} got"
        );
        // A snapshot sends again what it had yet to send.
        let may_repeat = self.is_of_an_earlier_life(request);
        let is_new = self.machines[guest].program.received.insert(number);
        ensure!(
            is_new || may_repeat,
            "guest {guest} has got datagram {number} twice"
        );
        Ok(())
    }
}
