//! A QP's turn: receives first, then sends, then whatever the host has completed.

use std::time::{Duration, Instant};

use pvrdma_ring::abi::{EventType, QpState};

use super::queues::{HostQp, Phase};
use super::slots::RECEIVE_BIT;
use super::{Common, Verbs, host_failed};
use crate::{Objects, Progress, Turn};

/// How long a flushing host may be silent before its work is flushed without it.
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);
const COMPLETION_COST: u64 = Turn::WQE_COST / 4;

impl HostQp {
    pub(super) fn start_flushing(&mut self, now: Instant) {
        if self.phase == Phase::Live {
            self.phase = Phase::Flushing(match self.qp.move_to(QpState::ERR) {
                Ok(()) => now + FLUSH_PATIENCE,
                // The device is gone, and will complete nothing.
                Err(_) => now,
            });
        }
    }

    #[inline]
    fn poll(&mut self, common: &mut Common, objects: &mut Objects, handle: u32, turn: &mut Turn) {
        while turn.budget > 0 && !(self.sender.is_empty() && self.receiver.is_empty()) {
            let count = match common.completions.poll(&self.cq.cq) {
                Ok(0) => return,
                Ok(count) => count,
                Err(error) => return host_failed(objects, handle, "poll", &error),
            };
            for index in 0..count {
                let cqe = common.completions.get(index);
                if cqe.wr_id & RECEIVE_BIT == 0 {
                    self.sender.complete(objects, handle, cqe.wr_id, cqe.status);
                } else {
                    (self.receiver).complete(common, objects, (handle, &self.qp), cqe);
                }
            }
            turn.spend(count as u64 * COMPLETION_COST);
            if let Phase::Flushing(deadline) = &mut self.phase {
                *deadline = turn.now + FLUSH_PATIENCE;
            }
        }
    }

    /// Keeps a receive from waiting for ever on a QP that failed before it came.
    fn check_health(&mut self, objects: &mut Objects, handle: u32) {
        if !self.receiver.is_empty()
            && std::mem::take(&mut self.may_have_failed)
            && self.qp.state().is_ok_and(|state| state == QpState::ERR)
        {
            objects.fail_qp(handle, None);
        }
    }

    /// What the host holds is flushed by the host, and only then the rest by us, to keep order.
    fn flush(&mut self, objects: &mut Objects, handle: u32, turn: &mut Turn) -> Progress {
        self.start_flushing(turn.now);
        if let Phase::Flushing(deadline) = self.phase {
            let is_done =
                self.sender.is_empty() && self.receiver.is_empty() && !self.may_hold_shared_receive;
            if turn.budget == 0 || (!is_done && turn.now < deadline) {
                return Progress::Stalled(deadline);
            }
            self.sender.abandon(objects, handle, QpState::ERR);
            self.receiver.abandon(objects, handle, QpState::ERR);
            (self.phase, self.may_hold_shared_receive) = (Phase::Flushed, false);
        }
        objects.flush(handle, turn)
    }
}

impl Verbs {
    #[inline]
    pub(super) fn serve(
        &mut self,
        objects: &mut Objects,
        handle: u32,
        turn: &mut Turn,
    ) -> Progress {
        let (budget, common) = (turn.budget, &mut self.common);
        let Some(host) = self.qps.get_mut(handle) else {
            return Progress::Idle;
        };
        if std::mem::take(&mut host.was_stopped) {
            objects.fail_qp(handle, Some(EventType::QP_FATAL));
        }
        let state = objects.qps[handle].state();
        let mut srq = host.srq.and_then(|srq| self.srqs.get_mut(srq));
        let receives = srq.is_some() || !matches!(state, QpState::RESET | QpState::ERR);
        if turn.last_look {
            let armed = host.cq.arm();
            if let Err(error) = armed.and(srq.as_mut().map_or(Ok(()), |srq| srq.cq.arm())) {
                host_failed(objects, handle, "arm a CQ", &error);
            }
            objects.await_receives(handle);
        }
        host.may_have_failed |= host.receiver.is_empty();
        if receives {
            let receiver = srq.map_or(&mut host.receiver, |srq| &mut srq.receiver);
            receiver.forward(common, objects, (handle, &host.qp), turn);
        }
        let mut progress = (host.sender).forward(common, objects, (handle, &host.qp), turn);
        host.poll(common, objects, handle, turn);
        if turn.last_look && common.addresses.adapter.fails_in_silence {
            host.check_health(objects, handle);
        }
        if let Some(srq) = host.srq {
            self.poll_srq(objects, srq, turn);
        }
        match (objects.qps[handle].state(), self.qps.get_mut(handle)) {
            (QpState::ERR, Some(host)) => progress = host.flush(objects, handle, turn),
            (QpState::SQE, _) => progress = objects.flush(handle, turn),
            (QpState::SQD, Some(host)) if host.sender.is_empty() => objects.finish_draining(handle),
            _ => {}
        }
        // Any work can make way for more.
        if turn.budget < budget || turn.budget == 0 {
            Progress::Busy
        } else {
            progress
        }
    }

    pub(super) fn poll_srq(&mut self, objects: &mut Objects, handle: u32, turn: &mut Turn) {
        let (common, Some(srq)) = (&mut self.common, self.srqs.get_mut(handle)) else {
            return;
        };
        while turn.budget > 0 {
            // A CQ that fails says so by an event.
            let count = common.completions.poll(&srq.cq.cq).unwrap_or(0);
            if count == 0 {
                return;
            }
            for index in 0..count {
                let cqe = common.completions.get(index);
                let user = self.handles.get(&cqe.qp_number).copied();
                match user.filter(|user| srq.users.contains(user)) {
                    Some(user) if objects.qps[user].state() != QpState::RESET => {
                        (srq.receiver).complete(common, objects, (user, &self.qps[user].qp), cqe);
                    }
                    _ => srq.receiver.discard(objects, handle, cqe.wr_id),
                }
            }
            turn.spend(count as u64 * COMPLETION_COST);
        }
    }
}
