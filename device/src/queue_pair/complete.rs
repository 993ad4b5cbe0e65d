//! Finishing a request: its slot goes back to the guest first, then its CQE appears.

use pvrdma_ring::Layout;
use pvrdma_ring::abi::{Cqe, CqeOpcode, EventType, PORT, QpType, RecvHeader, Status};

use super::work::{SentRequest, completion_opcode};
use crate::objects::{CqId, Objects, QpId};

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
        (self.batch.cqes).push((sent.wr_id, completion_opcode(sent.opcode), status, bytes));
    }

    #[inline]
    pub(super) fn publish_sends(&mut self, id: QpId) {
        let (qp, sends) = (&mut self.qps[id], std::mem::take(&mut self.batch.sends));
        let cq = qp.send_cq;
        if sends > 0
            && let Err(error) = qp.send.retire(&self.ram, sends)
        {
            self.break_qp(id, error);
        }
        // The guest has had these lines, and one by one each would stall its store.
        for ahead in 1..self.batch.cqes.len() as u32 {
            (self.cqs[cq].ring).prefetch(&self.ram, ahead, size_of::<Cqe>());
        }
        for index in 0..self.batch.cqes.len() {
            let (wr_id, opcode, status, byte_len) = self.batch.cqes[index];
            let cqe = Cqe {
                wr_id,
                opcode,
                status,
                byte_len,
                ..Cqe::default()
            };
            self.complete(id, cq, cqe, false);
        }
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
        let (queue, ram) = self.recv_queue(id);
        if let Err(error) = queue.ring.retire(ram, 1) {
            return self.break_qp(id, error);
        }
        queue.ring.prefetch(ram, 2, size_of::<RecvHeader>());
        let qp = &self.qps[id];
        let cq = qp.recv_cq;
        if let Some(srq) = qp.srq() {
            self.check_srq_limit(srq);
        }
        self.complete(id, cq, cqe, solicited);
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
    fn complete(&mut self, id: QpId, cq: CqId, mut cqe: Cqe, solicited: bool) {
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
