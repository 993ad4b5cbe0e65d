//! Completing the work of a QP in an error state as flushed.

use pvrdma_ring::Result;
use pvrdma_ring::abi::{EventType, QpState, RecvHeader, SendHeader, Status};

use super::{Objects, Receives};
use crate::work::RecvWork;
use crate::{Progress, Turn};

impl Objects {
    /// Flushes what has not been taken yet: sends in SQE, and receives too in ERR.
    pub fn flush(&mut self, handle: u32, turn: &mut Turn) -> Progress {
        // A broken ring has nothing to flush, and must not keep the other from it.
        let _ = self.flush_sends(handle, turn);
        if self.qps[handle].state() == QpState::ERR {
            let _ = self.flush_receives(handle, turn);
        }
        if turn.budget == 0 {
            Progress::Busy
        } else {
            Progress::Idle
        }
    }

    fn flush_sends(&mut self, handle: u32, turn: &mut Turn) -> Result<()> {
        while turn.budget > 0
            && let Some(slot) = self.qps[handle].send.peek(&self.ram)?
        {
            let header: SendHeader = slot.read(0)?;
            self.qps[handle].send.take();
            self.complete_send(handle, &header, Status::FLUSHED, 0);
            turn.spend(Turn::WQE_COST);
        }
        Ok(())
    }

    fn flush_receives(&mut self, handle: u32, turn: &mut Turn) -> Result<()> {
        if let Some(&RecvWork { wr_id, .. }) = self.qps[handle].held_receive.take() {
            self.complete_receive_in_error(handle, wr_id, Status::FLUSHED);
        }
        let qp = &mut self.qps[handle];
        if let Receives::Shared(_) = qp.receives {
            if !std::mem::replace(&mut qp.last_wqe_reached, true) {
                self.raise(EventType::LAST_WQE_REACHED, handle);
            }
            return Ok(());
        }
        while turn.budget > 0 {
            let (queue, ram) = self.recv_queue(handle);
            if turn.last_look {
                queue.ask_for_doorbell(ram)?;
            }
            let Some(slot) = queue.ring.peek(ram)? else {
                break;
            };
            let header: RecvHeader = slot.read(0)?;
            queue.ring.take();
            self.complete_receive_in_error(handle, header.wr_id, Status::FLUSHED);
            turn.spend(Turn::WQE_COST);
        }
        Ok(())
    }
}
