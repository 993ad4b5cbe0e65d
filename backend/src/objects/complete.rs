//! Finishing a request: its slot goes back to the guest first, then its CQE appears.

use pvrdma_ring::Layout;
use pvrdma_ring::abi::{Cqe, CqeOpcode, EventType, PORT, SendHeader, Status};

use super::Objects;
use crate::work::completion_opcode;

impl Objects {
    /// Retires the oldest send that was taken, which `header` is a copy of.
    #[inline]
    pub fn complete_send(&mut self, handle: u32, header: &SendHeader, status: Status, bytes: u32) {
        let qp = &mut self.qps[handle];
        if let Err(error) = qp.send.retire(&self.ram, 1) {
            return self.break_qp(handle, error);
        }
        if status != Status::SUCCESS || qp.signals(header.send_flags) {
            let cqe = Cqe {
                wr_id: header.wr_id,
                opcode: completion_opcode(header.opcode),
                status,
                byte_len: bytes,
                ..Cqe::default()
            };
            let cq = qp.send_cq;
            self.complete(handle, cq, cqe, false);
        }
    }

    /// Retires a receive that was taken. The QP and port fields of `cqe` are filled in here.
    #[inline]
    pub fn complete_receive(&mut self, handle: u32, cqe: Cqe, solicited: bool) {
        let (queue, ram) = self.recv_queue(handle);
        if let Err(error) = queue.ring.retire(ram, 1) {
            return self.break_qp(handle, error);
        }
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

    #[inline]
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
