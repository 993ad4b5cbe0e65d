//! Posting every kind of work.

use std::ops::Range;
use std::time::Instant;

use anyhow::Result;
use pvrdma_driver::abi::{
    CqeOpcode, FlushFlags, GRH_SIZE, GSI_QKEY, MULTICAST_QPN, Opcode, QpType, SendFlags, Sge,
};
use pvrdma_driver::{Payload, RecvWr, Remote, SendWr};

use super::areas::AreaId;
use super::{
    EndId, GROUP, GuestId, Model, Op, QKEY, Receives, Request, RequestId, SOURCE_BYTES, SOURCES,
    Stage,
};
use crate::dice::Dice;
use crate::trace::trace;

pub(super) const DEPTH: usize = 32;
pub(super) const MOST_SGES: usize = 3;
pub(super) const MOST_INLINE: usize = 64;
pub(super) const LONGEST_DATAGRAM: usize = 1024;
const LONGEST_RDMA: usize = 150 << 10;

impl Model {
    pub(super) fn can_post(&mut self, id: EndId) -> bool {
        let end = self.end(id);
        end.stage == Stage::Open && end.sends.len() < DEPTH
    }

    /// Some bytes of a guest's source.
    fn slice(&mut self, guest: GuestId, len: usize) -> Range<usize> {
        let start = guest * SOURCE_BYTES + self.random.usize(..=SOURCE_BYTES - len);
        start..start + len
    }

    /// A range of a guest's memory, in one piece or several.
    fn scatter(&mut self, guest: GuestId, range: Range<usize>) -> Vec<Sge> {
        let (mr, mut rest, mut sges) = (self.objects(guest).mr, range, Vec::new());
        while sges.len() + 1 < MOST_SGES && self.random.one_in(4) {
            let len = self.random.usize(..=rest.len());
            sges.push(mr.sge(rest.start, len));
            rest.start += len;
        }
        sges.push(mr.sge(rest.start, rest.len()));
        sges
    }

    fn remote(&self, id: EndId, area: AreaId) -> Remote {
        self.connections[id.0].mrs[1 - id.1].remote(self.areas[area].range.start)
    }

    /// The model learns from the request itself whether it has immediate data.
    pub(super) fn post(
        &mut self,
        id: EndId,
        op: Op,
        payload: Range<usize>,
        request: SendWr<'_>,
    ) -> Result<()> {
        let number = self.requests.len();
        let has_immediate = matches!(
            request.header.opcode,
            Opcode::SEND_WITH_IMM | Opcode::WRITE_WITH_IMM
        );
        let end = self.end(id);
        if end.sends.is_empty() {
            end.progressed = Instant::now();
        }
        end.sends.push_back(number);
        let (qp, previous) = (end.qp, end.last_sent);
        if has_immediate || matches!(op, Op::Send | Op::SendWithInvalidate { .. }) {
            end.last_sent = Some(number);
            self.connections[id.0].messages[id.1].push(number);
        }
        trace!(
            "{id:?} posts request {number}: {op:x?} of {} bytes",
            payload.len()
        );
        let lives = [id, id.other()].map(|id| self.machine_of(id).life);
        self.requests.push(Request {
            end: id,
            op,
            payload,
            immediate: has_immediate.then_some(request.header.immediate),
            is_signalled: request.header.send_flags.contains(SendFlags::SIGNALLED),
            previous,
            lives,
        });
        Ok((self.machine_of(id).guest).post_send(qp, request.id(number as u64))?)
    }

    /// The last request is signalled, so that the model learns the fate of all.
    pub fn post_burst(&mut self, id: EndId, count: usize) -> Result<()> {
        let room = DEPTH - self.end(id).sends.len();
        let count = count.min(room) * usize::from(self.can_post(id));
        for left in (0..count).rev() {
            let mut flags = SendFlags::empty();
            flags.set(SendFlags::SIGNALLED, left == 0 || self.random.bool());
            flags.set(SendFlags::FENCE, self.random.one_in(10));
            flags.set(SendFlags::SOLICITED, self.random.one_in(10));
            match (self.kind(id), self.random.u8(..10)) {
                (QpType::UD | QpType::GSI, _) => {
                    let neighbours = self.neighbours(self.guest_of(id));
                    let to = self
                        .random
                        .pick(neighbours)
                        .filter(|_| !self.random.one_in(4));
                    self.post_datagram(id, to, flags)?;
                }
                (_, 0..3) => self.post_send(id, flags)?,
                (QpType::UC, _) | (_, 3..6) => self.post_write(id, flags)?,
                (_, 6) => self.post_read(id, flags)?,
                _ => self.post_atomic(id, flags)?,
            }
        }
        Ok(())
    }

    /// `make` gets the payload, and gives the request that carries it.
    fn post_payload(
        &mut self,
        (id, flags): (EndId, SendFlags),
        op: Op,
        payload: Range<usize>,
        make: impl for<'a> FnOnce(Payload<'a>) -> SendWr<'a>,
    ) -> Result<()> {
        let offset = payload.start - self.guest_of(id) * SOURCE_BYTES;
        let sges = self.scatter(self.guest_of(id), offset..offset + payload.len());
        let mut request = make(match payload.len() <= MOST_INLINE && self.random.bool() {
            true => Payload::Inline(&SOURCES[payload.clone()]),
            false => Payload::List(&sges),
        });
        // A message that is too short to be told from others carries its number.
        let has_immediate = match op {
            Op::Send => payload.len() < 8 || self.random.one_in(3),
            Op::Write(_) => self.random.one_in(3),
            _ => false,
        };
        if has_immediate {
            request = request.with_immediate(self.requests.len() as u32);
        }
        self.post(id, op, payload, with_flags(request, flags))
    }

    fn post_send(&mut self, id: EndId, flags: SendFlags) -> Result<()> {
        let key = self.random.one_in(3).then(|| self.give_back(id)).flatten();
        let lengths = key.map_or(0, |_| 8)..=self.connections[id.0].longest_send;
        let len = self.random.magnitude(lengths);
        let payload = self.slice(self.guest_of(id), len);
        let op = key.map_or(Op::Send, |key| Op::SendWithInvalidate { key });
        self.post_payload((id, flags), op, payload, |payload| {
            let request = SendWr::send(payload);
            key.map_or(request, |key| request.invalidating(key))
        })
    }

    /// A length for which `guest` has room.
    fn rdma_length(&mut self, guest: GuestId) -> usize {
        let len = self.random.magnitude(0..=LONGEST_RDMA);
        if self.has_room(guest, len) {
            len
        } else {
            len % 32
        }
    }

    fn post_write(&mut self, id: EndId, flags: SendFlags) -> Result<()> {
        let (area, remote) = self.borrow(id).unwrap_or_else(|| {
            let peer = self.guest_of(id.other());
            let len = self.rdma_length(peer);
            let area = self.new_area(peer, len);
            (area, self.remote(id, area))
        });
        let payload = self.slice(self.guest_of(id), self.areas[area].range.len());
        self.areas[area].payload = payload.clone();
        // An area that was closed before it had a payload has never held it.
        let closed = &mut self.machine_of(id.other()).program.closed_areas;
        closed
            .entry(area)
            .and_modify(|was_whole| *was_whole = false);
        self.post_payload((id, flags), Op::Write(area), payload, |payload| {
            SendWr::write(payload, remote)
        })
    }

    fn post_read(&mut self, id: EndId, flags: SendFlags) -> Result<()> {
        let (guest, peer) = (self.guest_of(id), self.guest_of(id.other()));
        let len = self.rdma_length(guest);
        let (area, payload) = (self.new_area(guest, len), self.slice(peer, len));
        self.areas[area].payload = payload.clone();
        let remote =
            self.connections[id.0].mrs[1 - id.1].remote(payload.start - peer * SOURCE_BYTES);
        let sges = self.scatter(guest, self.areas[area].range.clone());
        self.post(
            id,
            Op::Read(area),
            payload,
            with_flags(SendWr::read(&sges[..], remote), flags),
        )
    }

    /// Only this end acts on the word, in order, so each result is known beforehand.
    fn post_atomic(&mut self, id: EndId, flags: SendFlags) -> Result<()> {
        let (guest, word) = (
            self.guest_of(id),
            self.remote(id, self.connections[id.0].words[id.1]),
        );
        let (original, operand) = (self.end(id).word, self.random.u64(1..));
        let mut with_result = |opcode| {
            let result = self.new_area(guest, 8);
            let sge = self
                .objects(guest)
                .mr
                .sge(self.areas[result].range.start, 8);
            (
                Op::Atomic {
                    opcode,
                    result,
                    original,
                },
                sge,
            )
        };
        let (op, request, value) = match operand % 8 {
            0 => (
                Op::Flush,
                SendWr::flush(word, 8, FlushFlags::GLOBAL),
                original,
            ),
            1 => (
                Op::AtomicWrite,
                SendWr::atomic_write(word, operand),
                operand,
            ),
            kind @ 2..5 => {
                let (op, sge) = with_result(CqeOpcode::COMPARE_SWAP);
                let (compare, value) = if kind == 2 {
                    (!original, original)
                } else {
                    (original, operand)
                };
                (op, SendWr::compare_swap(sge, word, compare, operand), value)
            }
            _ => {
                let (op, sge) = with_result(CqeOpcode::FETCH_ADD);
                (
                    op,
                    SendWr::fetch_add(sge, word, operand),
                    original.wrapping_add(operand),
                )
            }
        };
        self.end(id).word = value;
        self.connections[id.0].values[id.1].push((self.requests.len(), value));
        self.post(id, op, 0..0, with_flags(request, flags))
    }

    /// The guest's QP of this kind for datagrams.
    pub fn datagram_end(&self, guest: GuestId, kind: QpType) -> Option<EndId> {
        self.ends(guest)
            .into_iter()
            .find(|&id| self.kind(id) == kind)
    }

    /// Without a recipient that has such a QP, it goes to the multicast group.
    pub fn post_datagram(
        &mut self,
        id: EndId,
        to: Option<GuestId>,
        flags: SendFlags,
    ) -> Result<RequestId> {
        let (guest, kind, number) = (self.guest_of(id), self.kind(id), self.requests.len());
        let recipient = to.and_then(|to| self.datagram_end(to, kind));
        let (gid, qp_number) = match recipient {
            Some(end) => (self.machine_of(end).gid, self.end(end).qp.number),
            None => (GROUP, MULTICAST_QPN),
        };
        // No two start at the same byte.
        let start = guest * SOURCE_BYTES + self.datagrams.len();
        let len = (self.random).magnitude(16..=self.connections[id.0].longest_send - GRH_SIZE);
        (self.datagrams).insert(std::array::from_fn(|at| SOURCES[start + at]), number);
        let address = self.objects(guest).pd.address_of(gid);
        let qkey = if kind == QpType::GSI { GSI_QKEY } else { QKEY };
        let op = Op::Datagram {
            to: recipient.and(to),
        };
        self.post_payload((id, flags), op, start..start + len, |payload| {
            SendWr::send(payload).to(address, qp_number, qkey)
        })?;
        Ok(number)
    }

    pub(super) fn receives(&mut self, guest: GuestId, id: Option<EndId>) -> &mut Receives {
        let program = &mut self.machines[guest].program;
        let own = id.and_then(|id| program.ends.get_mut(&id)?.receives.as_mut());
        own.unwrap_or(&mut program.shared_receives)
    }

    /// Posts up to `most` to each of the guest's queues.
    pub fn post_receives(&mut self, guest: GuestId, most: usize) -> Result<()> {
        let ends = self.machines[guest].program.ends.iter();
        let own = ends.filter(|(_, end)| end.stage == Stage::Open && end.receives.is_some());
        for queue in Vec::from_iter(own.map(|(&id, end)| Some((id, end.qp))).chain([None])) {
            let id = queue.map(|(id, _)| id);
            for _ in 0..most {
                let Some(area) = self.receives(guest, id).idle.pop() else {
                    break;
                };
                self.receives_posted += 1;
                let (number, srq) = (self.receives_posted, self.objects(guest).srq);
                self.receives(guest, id).posted.push_back((number, area));
                self.reopen_area(area);
                let sges = self.scatter(guest, self.areas[area].range.clone());
                let (request, driver) = (
                    RecvWr::new(&sges[..]).id(number),
                    &mut self.machines[guest].guest,
                );
                match queue {
                    Some((_, qp)) => driver.post_recv(qp, request)?,
                    None => driver.post_srq_recvs(srq, [request])?,
                }
            }
        }
        Ok(())
    }
}

fn with_flags(mut request: SendWr<'_>, flags: SendFlags) -> SendWr<'_> {
    request.header.send_flags = request.header.send_flags & SendFlags::INLINE | flags;
    request
}
