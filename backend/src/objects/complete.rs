//! Finishing a request: its slot goes back to the guest first, then its CQE appears.

use pvrdma_ring::Layout;
use pvrdma_ring::abi::{Cqe, CqeOpcode, EventType, PORT, RecvHeader, SendHeader, Status};

use super::Objects;
use crate::work::completion_opcode;

impl Objects {
    /// Retires the oldest send that was taken, which `header` is a copy of.
    #[inline]
    pub fn complete_send(&mut self, handle: u32, header: &SendHeader, status: Status, bytes: u32) {
        self.complete_send_in_batch(handle, header, status, bytes);
        self.publish_batch();
    }

    /// Like [`Self::complete_send`], but the CQE waits for [`Self::publish_batch`].
    ///
    /// The guest polls the line that the next CQE goes to, so each one published by itself
    /// stalls the copy that follows it.
    #[inline(always)]
    pub(crate) fn complete_send_in_batch(
        &mut self,
        handle: u32,
        header: &SendHeader,
        status: Status,
        bytes: u32,
    ) {
        let qp = &mut self.qps[handle];
        if let Err(error) = qp.send.retire(&self.ram, 1) {
            return self.break_qp(handle, error);
        }
        if status != Status::SUCCESS || qp.signals(header.send_flags) {
            self.batch.push(Cqe {
                wr_id: header.wr_id,
                qp_handle: handle,
                opcode: completion_opcode(header.opcode),
                status,
                byte_len: bytes,
                ..Cqe::default()
            });
        }
    }

    #[inline]
    pub(crate) fn publish_batch(&mut self) {
        for index in 0..self.batch.len() {
            let cqe = self.batch[index];
            self.complete(cqe.qp_handle, self.qps[cqe.qp_handle].send_cq, cqe, false);
        }
        self.batch.clear();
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
