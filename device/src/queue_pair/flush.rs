//! What a QP does with its work in SQD, SQE and ERR, whatever its backend.

use pvrdma_ring::Result;
use pvrdma_ring::abi::{EventType, QpState, RecvHeader, Status};

use super::work::SentRequest;
use super::{Progress, Turn};
use crate::objects::{Objects, QpId};

impl Objects {
    /// The QP's backend has completed all that it had taken. What is still in the rings is flushed:
    /// sends in SQE, and receives too in ERR.
    #[cold]
    pub(crate) fn drain_or_flush(&mut self, id: QpId, turn: &mut Turn) -> Progress {
        self.await_copies();
        let state = self.qps[id].state();
        // A broken ring has nothing to flush, and must not keep the other from it.
        if state == QpState::SQD {
            self.finish_draining(id);
        } else {
            let _ = self.flush_sends(id, turn);
            self.publish_sends(id);
        }
        if state == QpState::ERR {
            let _ = self.flush_receives(id, turn);
        }
        // This also saves a QP that failed while the device was frozen.
        self.save_status(id);
        match turn.budget {
            0 => Progress::Busy,
            _ => Progress::Idle,
        }
    }

    fn flush_sends(&mut self, id: QpId, turn: &mut Turn) -> Result<()> {
        while turn.budget > 0
            && let Some(slot) = self.qps[id].send.peek(&self.ram)?
        {
            let sent = SentRequest::new(&slot.read(0)?, 0);
            self.qps[id].send.take();
            self.complete_send(id, sent, Status::FLUSHED);
            turn.spend(Turn::WQE_COST);
        }
        Ok(())
    }

    fn flush_receives(&mut self, id: QpId, turn: &mut Turn) -> Result<()> {
        if let Some(wr_id) = self.qps[id].responder.take_held().map(|held| held.wr_id) {
            self.fail_receive(id, wr_id, Status::FLUSHED);
        }
        let qp = &mut self.qps[id];
        if qp.srq().is_some() {
            if !std::mem::replace(&mut qp.responder.has_reached_last_wqe, true) {
                self.raise(EventType::LAST_WQE_REACHED, id.handle());
            }
            return Ok(());
        }
        while turn.budget > 0 {
            let (queue, ram) = self.recv_queue(id);
            if turn.before_sleep {
                queue.ask_for_doorbell(ram)?;
            }
            let Some(slot) = queue.ring.peek(ram)? else {
                break;
            };
            let header: RecvHeader = slot.read(0)?;
            queue.ring.take();
            self.fail_receive(id, header.wr_id, Status::FLUSHED);
            turn.spend(Turn::WQE_COST);
        }
        Ok(())
    }
}
