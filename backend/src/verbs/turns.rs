//! A QP's turn: what the host has completed, then receives, then sends.

use std::time::Duration;

use pvrdma_device::{Objects, Progress, QpId, SrqId, Turn};
use pvrdma_ring::abi::{EventType, QpState, QpType, Status};

use super::queues::{HostQp, Phase};
use super::slots::RECEIVE_BIT;
use super::{SharedByQueues, Verbs, host_failed};

/// How long a flushing host may be silent before its work is flushed without it.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
/// Between the turns of a QP that the host is resetting or failing.
const CHANGE_POLL: Duration = Duration::from_millis(1);
const COMPLETION_COST: u64 = Turn::WQE_COST / 4;

impl HostQp {
    /// What moves it to ERR with no lock held. The result can be run more than once.
    pub(super) fn stopping(&mut self) -> impl FnOnce() + Send + use<> {
        if self.phase == Phase::Live {
            self.phase = Phase::Stopping;
        }
        let (qp, stop) = (self.qp.clone(), self.stop.clone());
        move || _ = stop.get_or_init(|| qp.move_to(QpState::ERR).is_ok())
    }

    #[inline]
    fn poll(
        &mut self,
        shared: &mut SharedByQueues,
        objects: &mut Objects,
        id: QpId,
        turn: &mut Turn,
    ) {
        while turn.budget > 0
            && (self.arrivals.is_some() || !self.sender.is_empty() || !self.receiver.is_empty())
        {
            let count = match shared.completions.poll(&self.cq.cq) {
                Ok(0) => return,
                Ok(count) => count,
                Err(error) => return host_failed(objects, id, "poll", &error),
            };
            for index in 0..count {
                let cqe = shared.completions.get(index);
                if cqe.wr_id & RECEIVE_BIT == 0 {
                    // A failed datagram leaves an adapter's QP in SQE, as it does the guest's. One
                    // that has gone further flushes its receives, and so takes the guest's along.
                    // rxe knows no SQE.
                    if cqe.status != Status::SUCCESS
                        && self.phase == Phase::Live
                        && self.qp.made_from.kind == QpType::UD
                        && shared.addresses.adapter.is_rxe()
                    {
                        objects.fail_qp(id, None);
                    }
                    self.sender
                        .complete(&mut shared.memory.windows, objects, id, &cqe);
                } else if let Some(arrivals) = &mut self.arrivals {
                    arrivals.complete(shared, objects, (id, &self.qp), &cqe, turn);
                } else {
                    (self.receiver).complete(shared, objects, id, cqe);
                }
            }
            turn.spend(count as u64 * COMPLETION_COST);
            if let Phase::Flushing(deadline) = &mut self.phase {
                *deadline = turn.now + FLUSH_TIMEOUT;
            }
        }
    }

    /// Keeps a receive from waiting for ever on a QP that failed before it came, which rxe does not
    /// report. It has no firmware, so the query is quick.
    fn check_health(&mut self, objects: &mut Objects, id: QpId) {
        if !self.receiver.is_empty()
            && std::mem::take(&mut self.may_have_failed)
            && self.qp.state().is_ok_and(|state| state == QpState::ERR)
        {
            objects.fail_qp(id, None);
        }
    }

    /// What the host holds is flushed by the host, and only then the rest by the device, to keep order.
    fn flush(
        &mut self,
        shared: &mut SharedByQueues,
        objects: &mut Objects,
        id: QpId,
        turn: &mut Turn,
    ) -> Progress {
        if self.phase == Phase::Live {
            shared.background.run(self.stopping());
        }
        if self.phase == Phase::Stopping {
            self.phase = match self.stop.get() {
                None => return Progress::Stalled(turn.now + CHANGE_POLL),
                Some(true) => Phase::Flushing(turn.now + FLUSH_TIMEOUT),
                // The device is gone, and will complete nothing.
                Some(false) => Phase::Flushing(turn.now),
            };
        }
        if let Phase::Flushing(deadline) = self.phase {
            let is_done =
                self.sender.is_empty() && self.receiver.is_empty() && !self.may_hold_shared_receive;
            if turn.budget == 0 || (!is_done && turn.now < deadline) {
                return Progress::Stalled(deadline);
            }
            self.sender
                .abandon(&mut shared.memory.windows, objects, id, QpState::ERR);
            self.receiver.abandon(objects, id, QpState::ERR);
            (self.phase, self.may_hold_shared_receive) = (Phase::Flushed, false);
        }
        Progress::Idle
    }
}

impl Verbs {
    #[inline]
    pub(super) fn serve_host_qp(
        &mut self,
        objects: &mut Objects,
        id: QpId,
        turn: &mut Turn,
    ) -> Progress {
        let (budget, shared) = (turn.budget, &mut self.shared);
        let Some(host) = self.qps.get_mut(id) else {
            return Progress::Idle;
        };
        if std::mem::take(&mut host.was_stopped) {
            objects.fail_qp(id, Some(EventType::QP_FATAL));
        }
        let mut srq = host.srq.and_then(|srq| self.srqs.get_mut(srq));
        if turn.before_sleep {
            let armed = host.cq.arm();
            if let Err(error) = armed.and(srq.as_mut().map_or(Ok(()), |srq| srq.cq.arm())) {
                host_failed(objects, id, "arm a CQ", &error);
            }
            if host.arrivals.is_none() {
                objects.await_receives(id);
            }
        }
        let is_changing = self.commands.changing == Some(id);
        // Datagrams need no receive of the guest's, so a flood of them could use up every turn.
        let polls_last = host.arrivals.is_some();
        if !is_changing && !polls_last {
            host.poll(shared, objects, id, turn);
        }
        let state = objects.qps()[id].state();
        host.may_have_failed |= host.receiver.is_empty();
        let receives =
            srq.is_some() || !(is_changing || matches!(state, QpState::RESET | QpState::ERR));
        let receiver = srq.map_or(&mut host.receiver, |srq| &mut srq.receiver);
        let mut receiver = Some(receiver).filter(|_| receives);
        if let Some(receiver) = &mut receiver {
            receiver.forward(shared, objects, (id, &host.qp), turn);
        }
        let mut progress = Progress::Stalled(turn.now + CHANGE_POLL);
        if !is_changing {
            progress = (host.sender).forward(shared, objects, (id, &host.qp), receiver, turn);
            if polls_last {
                host.poll(shared, objects, id, turn);
            }
            if turn.before_sleep && shared.addresses.adapter.is_rxe() {
                host.check_health(objects, id);
            }
        }
        if let Some(srq) = host.srq {
            self.poll_srq(objects, srq, turn);
        }
        if objects.qps()[id].state() == QpState::ERR && !is_changing {
            progress = self.qps[id].flush(&mut self.shared, objects, id, turn);
        }
        // Any work can make way for more.
        if turn.budget < budget || turn.budget == 0 {
            Progress::Busy
        } else {
            progress
        }
    }

    pub(super) fn poll_srq(&mut self, objects: &mut Objects, id: SrqId, turn: &mut Turn) {
        let (shared, Some(srq)) = (&mut self.shared, self.srqs.get_mut(id)) else {
            return;
        };
        while turn.budget > 0 {
            // A CQ that fails says so by an event.
            let count = shared.completions.poll(&srq.cq.cq).unwrap_or(0);
            if count == 0 {
                return;
            }
            for index in 0..count {
                let cqe = shared.completions.get(index);
                let user = self.by_number.get(&cqe.qp_number).copied();
                match user.filter(|user| srq.users.contains(user)) {
                    Some(user) if objects.qps()[user].state() != QpState::RESET => {
                        (srq.receiver).complete(shared, objects, user, cqe);
                    }
                    _ => srq.receiver.discard(objects, id, cqe.wr_id),
                }
            }
            turn.spend(count as u64 * COMPLETION_COST);
        }
    }
}
