//! Finishing a request: its slot goes back to the guest first, then its CQE appears.

use pvrdma_ring::Layout;
use pvrdma_ring::abi::{Cqe, CqeOpcode, EventType, PORT, QpType, RecvHeader, SendHeader, Status};

use super::Objects;
use crate::work::completion_opcode;

/// The sends that one QP has finished in the current turn.
#[derive(Default)]
pub(super) struct Batch {
    sends: u32,
    /// The id, opcode, status and length of those that get a CQE.
    cqes: Vec<(u64, CqeOpcode, Status, u32)>,
}

impl Objects {
    /// Retires the oldest send that was taken, which `header` is a copy of.
    #[inline]
    pub fn complete_send(&mut self, handle: u32, header: &SendHeader, status: Status, bytes: u32) {
        self.complete_send_in_batch(handle, header, status, bytes);
        self.publish_batch(handle);
    }

    /// Like [`Self::complete_send`], but the guest sees nothing before [`Self::publish_batch`].
    ///
    /// The guest reads the lines that the head and the next CQE go to, so each store to them
    /// stalls the copy that follows it.
    #[inline(always)]
    pub(crate) fn complete_send_in_batch(
        &mut self,
        handle: u32,
        header: &SendHeader,
        status: Status,
        bytes: u32,
    ) {
        self.batch.sends += 1;
        if status != Status::SUCCESS || self.qps[handle].signals(header.send_flags) {
            let opcode = completion_opcode(header.opcode);
            self.batch.cqes.push((header.wr_id, opcode, status, bytes));
        }
    }

    #[inline]
    pub(crate) fn publish_batch(&mut self, handle: u32) {
        let (qp, sends) = (&mut self.qps[handle], std::mem::take(&mut self.batch.sends));
        let cq = qp.send_cq;
        if sends > 0
            && let Err(error) = qp.send.retire(&self.ram, sends)
        {
            self.break_qp(handle, error);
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
            self.complete(handle, cq, cqe, false);
        }
        self.batch.cqes.clear();
    }

    /// Retires a receive that was taken. The QP and port fields of `cqe` are filled in here.
    #[inline]
    pub fn complete_receive(&mut self, handle: u32, cqe: Cqe, solicited: bool) {
        let (queue, ram) = self.recv_queue(handle);
        if let Err(error) = queue.ring.retire(ram, 1) {
            return self.break_qp(handle, error);
        }
        queue.ring.prefetch(ram, 2, size_of::<RecvHeader>());
        self.complete(handle, self.qps[handle].recv_cq, cqe, solicited);
    }

    pub fn complete_receive_in_error(&mut self, handle: u32, wr_id: u64, status: Status) {
        let cqe = Cqe {
            wr_id,
            opcode: CqeOpcode::RECV,
            status,
            ..Cqe::default()
        };
        self.complete_receive(handle, cqe, false);
    }

    /// Ends a receive that a message could not use, and with it the QP. But anybody can send a
    /// datagram, so one that is too long costs only that receive.
    #[cold]
    pub fn fail_receive(&mut self, handle: u32, wr_id: u64, status: Status) {
        if status != Status::LOCAL_LENGTH || self.qps[handle].kind == QpType::RC {
            self.fail_qp(handle, None);
        }
        self.complete_receive_in_error(handle, wr_id, status);
    }

    #[inline(always)]
    fn complete(&mut self, handle: u32, cq: u32, mut cqe: Cqe, solicited: bool) {
        let qp = &self.qps[handle];
        cqe.qp_handle = handle;
        cqe.qp_number = match qp.send.ring().layout() {
            Layout::Stock => 0,
            Layout::Fast => qp.number,
        };
        cqe.port_num = PORT;
        if !self.push_cqe(cq, cqe, solicited) {
            self.fail_qp(handle, Some(EventType::QP_FATAL));
        }
    }
}
