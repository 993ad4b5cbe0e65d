//! Finishing a request: its slot goes back to the guest first, then its CQE appears.

use pvrdma_ring::Layout;
use pvrdma_ring::abi::{Cqe, CqeOpcode, EventType, PORT, QpType, RecvHeader, Status};

use super::work::{SentRequest, completion_opcode};
use crate::objects::{CqId, Objects, QpId};
use crate::saved::{JOURNALLED_SENDS, SendCompletion};

impl Objects {
    /// Ends the oldest send that was taken. The guest sees nothing before [`Self::publish_sends`]:
    /// it reads the lines that the head and the next CQE go to, so each store to them would stall
    /// the copy that follows it.
    #[inline(always)]
    pub(super) fn complete_send(&mut self, id: QpId, sent: SentRequest, status: Status) {
        self.batch.sends += 1;
        let mut bytes = 0;
        if status == Status::SUCCESS {
            bytes = sent.bytes;
            self.counters.messages_sent += 1;
            self.counters.bytes_sent += u64::from(bytes);
            if !self.qps[id].signals(sent.flags) {
                return;
            }
        } else {
            self.fail_send_queue(id);
        }
        self.batch.cqes.push(SendCompletion {
            wr_id: sent.wr_id,
            opcode: completion_opcode(sent.opcode),
            status,
            byte_len: bytes,
            reserved: 0,
        });
        if self.batch.cqes.len() == JOURNALLED_SENDS {
            self.publish_full_batch(id);
        }
    }

    #[cold]
    fn publish_full_batch(&mut self, id: QpId) {
        self.publish_sends(id);
    }

    #[inline]
    pub(super) fn publish_sends(&mut self, id: QpId) {
        let sends = std::mem::take(&mut self.batch.sends);
        if sends == 0 {
            return;
        }
        self.journal_sends(id);
        let qp = &mut self.qps[id];
        let cq = qp.send_cq;
        // Work on the guest's own keys completes with no answer from its peer.
        if !qp.requester.may_be_behind {
            qp.requester.patient_until = None;
        }
        if let Err(error) = qp.send.retire(&self.ram, sends) {
            self.break_qp(id, error);
        }
        if self.batch.cqes.is_empty() {
            return;
        }
        // The guest has had these lines, and one by one each would stall its store.
        for ahead in 1..self.batch.cqes.len() as u32 {
            (self.cqs[cq].ring).prefetch(&self.ram, ahead, size_of::<Cqe>());
        }
        for index in 0..self.batch.cqes.len() {
            self.complete(id, cq, self.batch.cqes[index].into(), false);
        }
        self.close_journal(id, cq);
        self.batch.cqes.clear();
    }

    #[inline]
    pub fn count_received(&mut self, bytes: u32) {
        self.counters.messages_received += 1;
        self.counters.bytes_received += u64::from(bytes);
    }

    /// Ends a receive that was taken. The QP and port fields of `cqe` are filled in here.
    #[inline]
    pub fn complete_receive(&mut self, id: QpId, cqe: Cqe, solicited: bool) {
        self.journal_receive(id, &[cqe]);
        let (queue, ram) = self.recv_queue(id);
        if let Err(error) = queue.ring.retire(ram, 1) {
            self.close_journal(id, self.qps[id].recv_cq);
            return self.break_qp(id, error);
        }
        queue.ring.prefetch(ram, 2, size_of::<RecvHeader>());
        let qp = &self.qps[id];
        let cq = qp.recv_cq;
        if let Some(srq) = qp.srq() {
            self.check_srq_limit(srq);
        }
        self.complete(id, cq, cqe, solicited);
        self.close_journal(id, cq);
    }

    /// Ends a receive in error, and with it the QP. But anybody can send a datagram, so one that is
    /// too long costs only that receive.
    #[cold]
    pub fn fail_receive(&mut self, id: QpId, wr_id: u64, status: Status) {
        if status != Status::LOCAL_LENGTH || self.qps[id].kind == QpType::RC {
            self.fail_qp(id, None);
        }
        let cqe = Cqe {
            wr_id,
            opcode: CqeOpcode::RECV,
            status,
            ..Cqe::default()
        };
        self.complete_receive(id, cqe, false);
    }

    #[inline(always)]
    pub(crate) fn complete(&mut self, id: QpId, cq: CqId, mut cqe: Cqe, solicited: bool) {
        let qp = &self.qps[id];
        cqe.qp_handle = id.handle();
        cqe.qp_number = match qp.send.ring().layout() {
            Layout::Stock => 0,
            Layout::Stamped => qp.number,
        };
        cqe.port_num = PORT;
        if !self.push_cqe(cq, cqe, solicited) {
            self.fail_qp(id, Some(EventType::QP_FATAL));
        }
    }
}
