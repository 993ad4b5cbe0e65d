//! Saving the progress of queues.
//!
//! A responder saves its sequence number after each message, and a requester only as it publishes
//! completions. After a crash the requester sends the rest again, and its responder knows which of
//! them it has had. A head, a sequence number and CQEs move together by way of a journal.

use pvrdma_ring::abi::{Cqe, SendHeader, Status};
use pvrdma_ring::{Consumer, Entry};
use zerocopy::{Immutable, IntoBytes};

use super::format::{
    Completions, Cursor, HELD_RECEIVE_OFFSET, HeldReceive, ORIGINALS, ORIGINALS_OFFSET, Original,
    Progress, completions, progress, status,
};
use super::journal::{store, store_double};
use crate::objects::{CqId, Object, Objects, Qp, QpId, Receives, RecvWork, SrqId};
use crate::queue_pair::key_in;

/// What a QP knows of its saved state.
#[derive(Default)]
pub(crate) struct SavedQp {
    /// The addresses of its record and of those of its CQs and its SRQ, or 0.
    pub(super) record: u64,
    send_cq: u64,
    recv_cq: u64,
    srq: u64,
    /// As in [`Progress`]. A QP that was never restored has nothing to skip.
    pub(super) finished: u32,
    pub(super) keys_changed: u32,
    pub(super) atomics: u32,
}

impl SavedQp {
    /// The QP's next send has this number, and none is under way.
    pub fn start_at(&mut self, number: u32) {
        (self.finished, self.keys_changed) = (number, number);
    }
}

#[inline(always)]
pub(super) fn head<T: Entry>(ring: &Consumer<T>) -> u32 {
    ring.position().wrapping_sub(ring.in_flight())
}

impl From<&RecvWork> for HeldReceive {
    fn from(receive: &RecvWork) -> Self {
        let mut held = Self {
            wr_id: receive.wr_id,
            sge_count: receive.sges().len() as u32,
            fault: receive.fault.unwrap_or(Status::SUCCESS),
            ..Self::default()
        };
        held.sges[..receive.sges().len()].copy_from_slice(receive.sges());
        held
    }
}

impl Qp {
    /// Whether the send number `number` is among those still to be taken that lie before `end`.
    #[inline(always)]
    fn is_before(&self, number: u32, end: u32) -> bool {
        let position = self.send.position();
        (number.wrapping_sub(position) + 1..=self.send.ring().entries())
            .contains(&end.wrapping_sub(position))
    }

    /// Whether the oldest send succeeded under an earlier daemon, and lacks only its completion.
    #[inline(always)]
    pub(crate) fn has_finished_oldest(&self) -> bool {
        self.is_before(self.send.position(), self.saved.finished)
    }

    /// Whether the send that is `ahead` places past the oldest has had its effect on the guest's keys.
    pub(crate) fn has_changed_keys(&self, ahead: u32) -> bool {
        self.is_before(
            self.send.position().wrapping_add(ahead),
            self.saved.keys_changed,
        )
    }

    /// Numbers that are left behind would come round again.
    #[inline(always)]
    fn catch_up(&mut self) {
        let position = self.send.position();
        if !self.is_before(position, self.saved.finished) {
            self.saved.finished = position;
        }
        if !self.is_before(position, self.saved.keys_changed) {
            self.saved.keys_changed = position;
        }
    }

    /// Its [`Progress::is_sending`] between two turns.
    #[inline(always)]
    fn is_sending(&self) -> bool {
        self.requester.begun > 0 || self.requester.next_member > 0 || self.has_finished_oldest()
    }

    #[inline(always)]
    fn end_of_begun(&self) -> u32 {
        self.send.position().wrapping_add(self.requester.begun)
    }

    /// With all sends that were taken counted as done, but for those that an adapter still has.
    #[inline(always)]
    fn send_cursor(&self) -> u64 {
        u64::from(Cursor {
            head: (self.send.position()).wrapping_sub(self.requester.handed_over),
            psn: self.attributes.sq_psn,
            ..Cursor::default()
        })
    }

    /// A receive of its own queue stays in the ring until it completes, and needs no holding.
    #[inline(always)]
    fn receive_cursor(&self) -> Cursor {
        let (head, holds_receive) = match &self.receives {
            Receives::Own(queue) => (head(&queue.ring), false),
            Receives::Shared(_) => (0, self.responder.holds_receive()),
        };
        Cursor {
            head,
            psn: self.attributes.rq_psn,
            holds_receive,
            is_in_atomic: false,
        }
    }

    fn status(&self) -> u32 {
        let bit = |is_set: bool, bit: u32| if is_set { bit } else { 0 };
        self.state().0
            | bit(self.attributes.sq_draining != 0, status::IS_DRAINING)
            | bit(self.is_on_adapter, status::IS_ON_ADAPTER)
            | bit(self.responder.is_established, status::IS_ESTABLISHED)
            | bit(
                self.responder.has_reached_last_wqe,
                status::HAS_REACHED_LAST_WQE,
            )
    }
}

impl Objects {
    /// The QP's record is at `record`.
    pub(super) fn link_qp_records(&mut self, id: QpId, record: u64) {
        let (qp, find) = (&self.qps[id], |object| self.record_of(object).unwrap_or(0));
        let saved = SavedQp {
            record,
            send_cq: find(Object::Cq(qp.send_cq)),
            recv_cq: find(Object::Cq(qp.recv_cq)),
            srq: qp.srq().map_or(0, |srq| find(Object::Srq(srq))),
            ..SavedQp::default()
        };
        self.qps[id].saved = saved;
    }

    pub(super) fn progress_of(&self, id: QpId) -> Progress {
        let qp = &self.qps[id];
        Progress {
            send: qp.send_cursor(),
            receive: qp.receive_cursor().into(),
            status: qp.status(),
            is_sending: qp.is_sending().into(),
            finished: qp.saved.finished,
            keys_changed: qp.saved.keys_changed,
            atomics: qp.saved.atomics,
            is_out_of_order: 0,
            begun: qp.end_of_begun(),
            reserved: 0,
        }
    }

    /// The QP and its record's address, if it has one that may be written now.
    #[inline(always)]
    fn saved_qp(&self, id: QpId) -> Option<(&Qp, u64)> {
        let qp = &self.qps[id];
        (qp.saved.record != 0 && !self.is_frozen).then_some((qp, qp.saved.record))
    }

    /// Follows each change of a QP's state, and comes before any completion that shows it.
    #[cold]
    pub(crate) fn save_status(&self, id: QpId) {
        if let Some((qp, record)) = self.saved_qp(id) {
            store(&self.ram, progress!(record, status), qp.status());
        }
    }

    #[cold]
    pub(crate) fn save_srq_limit(&self, id: SrqId) {
        if let Some(record) = self.record_of(Object::Srq(id)) {
            store(&self.ram, progress!(record, status), self.srqs[id].limit);
        }
    }

    #[cold]
    pub(crate) fn save_broken_cq(&self, id: CqId) {
        if let Some(record) = self.record_of(Object::Cq(id)) {
            store(&self.ram, progress!(record, status), 1);
        }
    }

    /// Comes before the first request of a turn.
    #[inline(always)]
    pub(crate) fn save_start_of_sending(&mut self, id: QpId) {
        self.qps[id].catch_up();
        if let Some((qp, record)) = self.saved_qp(id) {
            // A multicast that has reached some members stays finished.
            let finished = match qp.requester.next_member {
                0 => qp.saved.finished,
                _ => qp.send.position().wrapping_add(1),
            };
            // `keys_changed` follows `finished`.
            let ends = u64::from(finished) | u64::from(qp.saved.keys_changed) << 32;
            store_double(&self.ram, progress!(record, finished), ends);
            store(&self.ram, progress!(record, is_sending), 1);
        }
    }

    /// Comes before a responder can have any of the `count` oldest sends.
    ///
    /// Only those are repeats after a crash. A send that is posted later must not be: in a snapshot
    /// from before the next daemon, it could be confirmed for another that had its sequence number.
    #[inline(always)]
    pub(crate) fn save_begun(&self, id: QpId, count: u32) {
        if let Some((qp, record)) = self.saved_qp(id) {
            let end = (qp.send.position()).wrapping_add(count.max(qp.requester.begun));
            store(&self.ram, progress!(record, begun), end);
        }
    }

    /// The turn's completions have been published.
    #[inline(always)]
    pub(crate) fn save_end_of_sending(&self, id: QpId) {
        if let Some((qp, record)) = self.saved_qp(id) {
            let is_sending = qp.is_sending();
            if is_sending {
                store(&self.ram, progress!(record, begun), qp.end_of_begun());
            }
            store(&self.ram, progress!(record, is_sending), is_sending.into());
        }
    }

    /// The oldest send is not to be repeated: it has succeeded, or is a datagram about to leave.
    #[inline(always)]
    pub(crate) fn save_finished(&self, id: QpId) {
        if let Some((qp, record)) = self.saved_qp(id)
            && !qp.has_finished_oldest()
        {
            store(
                &self.ram,
                progress!(record, finished),
                qp.send.position().wrapping_add(1),
            );
        }
    }

    /// The send with this header, `ahead` places past the oldest, has changed one of the guest's keys.
    pub(crate) fn save_key_change(&mut self, id: QpId, ahead: u32, header: &SendHeader) {
        let qp = &mut self.qps[id];
        let end = qp.send.position().wrapping_add(ahead + 1);
        qp.saved.keys_changed = end;
        let Some((_, record)) = self.saved_qp(id) else {
            return;
        };
        if let Some(mr) = self.named_by(key_in(header)) {
            self.stage_mr(mr);
        }
        self.saved
            .transaction
            .stage(progress!(record, keys_changed), &end);
        self.saved.commit(&self.ram);
    }

    /// The responder has accepted a whole message.
    #[inline(always)]
    pub(crate) fn save_accepted(&self, id: QpId) {
        if let Some((qp, record)) = self.saved_qp(id) {
            store_double(
                &self.ram,
                progress!(record, receive),
                qp.receive_cursor().into(),
            );
        }
    }

    /// Until [`Self::save_accepted`], a crash fails the QP: nobody could tell what became of the word.
    pub(crate) fn save_start_of_atomic(&self, id: QpId) {
        if let Some((qp, record)) = self.saved_qp(id) {
            let cursor = Cursor {
                is_in_atomic: true,
                ..qp.receive_cursor()
            };
            store_double(&self.ram, progress!(record, receive), cursor.into());
        }
    }

    pub(crate) fn save_original(&mut self, id: QpId, psn: u32, value: u64) {
        if let Some((qp, record)) = self.saved_qp(id) {
            let (value, count) = (value.to_le_bytes(), qp.saved.atomics);
            let place = u64::from(count % ORIGINALS) * size_of::<Original>() as u64;
            let _ = (self.ram).write(record + ORIGINALS_OFFSET + place, &Original { psn, value });
            // Past the first lap, only the place matters.
            let count = if count + 1 == 2 * ORIGINALS {
                ORIGINALS
            } else {
                count + 1
            };
            store(&self.ram, progress!(record, atomics), count);
            self.qps[id].saved.atomics = count;
        }
    }

    /// Keeps a receive that was taken from its queue, for the next slice, message or flush.
    pub(crate) fn hold_receive(&mut self, id: QpId, receive: &RecvWork) {
        self.qps[id].responder.hold(receive);
        if let Some((qp, record)) = self.saved_qp(id)
            && qp.srq().is_some()
        {
            let held = HeldReceive::from(receive);
            let _ = self.ram.write(record + HELD_RECEIVE_OFFSET, &held);
            store_double(
                &self.ram,
                progress!(record, receive),
                qp.receive_cursor().into(),
            );
        }
    }

    /// Comes before the batch's head and CQEs are published.
    #[inline(always)]
    pub(crate) fn journal_sends(&self, id: QpId) {
        let Some((qp, record)) = self.saved_qp(id) else {
            return;
        };
        let cursor = [progress!(record, send), qp.send_cursor()];
        match &self.batch.cqes[..] {
            [] => store_double(&self.ram, cursor[0], cursor[1]),
            cqes => self.journal(completions::SENDS, id, qp.send_cq, [cursor, [0; 2]], cqes),
        }
    }

    /// Comes before the slot of a receive goes back, with its CQE if it gets one.
    #[inline(always)]
    pub(crate) fn journal_receive(&self, id: QpId, cqe: &[Cqe]) {
        let Some((qp, record)) = self.saved_qp(id) else {
            return;
        };
        let (mut cursor, mut shared) = (qp.receive_cursor(), [0; 2]);
        match qp.srq() {
            None => cursor.head = cursor.head.wrapping_add(1),
            Some(srq) => {
                let head = head(&self.srqs[srq].queue.ring).wrapping_add(1);
                shared = [progress!(qp.saved.srq, receive), head.into()];
            }
        }
        let own = [progress!(record, receive), cursor.into()];
        self.journal(completions::RECEIVES, id, qp.recv_cq, [own, shared], cqe);
    }

    #[inline(always)]
    fn journal<T: IntoBytes + Immutable>(
        &self,
        kind: u32,
        id: QpId,
        cq: CqId,
        cursors: [[u64; 2]; 2],
        cqes: &[T],
    ) {
        let entry = Completions {
            kind: 0,
            qp_handle: id.handle(),
            first: self.cqs[cq].ring.position(),
            count: cqes.len() as u32,
            cursors,
        };
        let (journal, len) = (
            self.saved.completions,
            size_of_val(&entry) + size_of_val(cqes),
        );
        if let Ok(mut span) = self.ram.span_mut(journal, len as u64) {
            let _ = span.write(0, &entry);
            let _ = span.write(size_of_val(&entry), cqes);
            store(&self.ram, journal, kind);
        }
        for [address, value] in cursors {
            if address != 0 {
                store_double(&self.ram, address, value);
            }
        }
    }

    /// What was journalled for `cq`, one of the QP's, has been published.
    #[inline(always)]
    pub(crate) fn close_journal(&self, id: QpId, cq: CqId) {
        if let Some((qp, _)) = self.saved_qp(id) {
            let record = if cq == qp.send_cq {
                qp.saved.send_cq
            } else {
                qp.saved.recv_cq
            };
            store(
                &self.ram,
                progress!(record, send),
                self.cqs[cq].ring.position(),
            );
            store(&self.ram, self.saved.completions, 0);
        }
    }
}
