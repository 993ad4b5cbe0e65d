//! Resetting and destroying host QPs.
//!
//! Providers drop the completions of a QP that is reset or destroyed, and an SRQ would lose those
//! slots for good. So such a QP is drained first, in the way that verbs prescribes: it goes to the
//! error state, and its SRQ's completions are collected once the host reports the last WQE.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use pvrdma_device::{Error, HostWork, Objects, QpId, Result, SrqId};
use pvrdma_ring::abi::QpState;

use super::queues::{HostQp, Phase, has_choice};
use super::{Verbs, host};

/// Some adapters never report the last WQE.
const LAST_WQE_TIMEOUT: Duration = Duration::from_millis(100);

/// A host QP, and what disconnects when its last WQE is reported.
pub(super) struct Drain(Arc<host::Qp>, Receiver<()>);

/// The outcomes of a reset's two steps.
struct Drained;
struct Reset(io::Result<()>);

fn run_drains(mut drains: Vec<Drain>) {
    drains.retain(|Drain(qp, _)| qp.move_to(QpState::ERR).is_ok());
    let deadline = Instant::now() + LAST_WQE_TIMEOUT;
    for Drain(_, last_wqe) in drains {
        // Either way the wait is over.
        let _ = last_wqe.recv_timeout(deadline.saturating_duration_since(Instant::now()));
    }
}

impl HostQp {
    /// Whoever still aims at the QP keeps it in being, but it must be done with the guest's memory.
    pub(super) fn stop_if_shared(&self) {
        if Arc::strong_count(&self.qp) > 1
            && let Err(error) = self.qp.move_to(QpState::RESET)
        {
            log::warn!("cannot stop host QP {}: {error}", self.qp.number);
        }
    }
}

impl Verbs {
    fn plan_drain(&mut self, objects: &Objects, id: QpId) -> Option<Drain> {
        let host = self.qps.get(id)?;
        (host.may_hold_shared_receive && !objects.is_frozen()).then(|| {
            let (sender, last_wqe) = channel();
            self.awaited_last_wqes.insert(host.qp.number, sender);
            Drain(host.qp.clone(), last_wqe)
        })
    }

    fn collect_shared_receives(&mut self, objects: &mut Objects, srq: Option<SrqId>) {
        if let Some(srq) = srq.filter(|_| !objects.is_frozen()) {
            self.poll_srq(objects, srq, &mut super::unlimited_turn(Instant::now()));
        }
    }

    pub(super) fn destroy_qp(&mut self, objects: &mut Objects, id: QpId) {
        self.collect_shared_receives(objects, objects.qps()[id].srq());
        let drain = self.plan_drain(objects, id);
        self.drains.extend(drain);
        self.set_on_adapter(objects, id, false);
        let host = self.withdraw_qp(objects, id);
        self.destroyed.extend(host);
        self.forget_obstacle(objects, id);
    }

    /// Takes a host QP out of use.
    pub(super) fn withdraw_qp(&mut self, objects: &Objects, id: QpId) -> Option<HostQp> {
        let mut host = self.qps.remove(id)?;
        host.windows = self.shared.memory.windows.withdraw_of_qp(objects, id);
        let (number, addresses) = (host.qp.number, &self.shared.addresses);
        addresses.local.member.remove_qp(number);
        drop(addresses.neighbours.write().remove(&number));
        self.by_number.remove(&number);
        if let Some(srq) = host.srq.and_then(|srq| self.srqs.get_mut(srq)) {
            srq.users.remove(&id);
            // This QP may have been the one that the SRQ's next doorbell was to wake.
            if let Some(&other) = srq.users.first() {
                objects.wake_qp(other);
            }
        }
        Some(*host)
    }

    /// Drains come first, all at once, then the destruction of QPs, and then the rest.
    pub(super) fn next_host_work(&mut self, objects: &mut Objects) -> Option<HostWork> {
        if !self.drains.is_empty() {
            let drains = std::mem::take(&mut self.drains);
            return Some(Box::new(move || run_drains(drains)));
        } else if self.destroyed.is_empty() {
            return self.commands.take();
        }
        let destroyed = std::mem::take(&mut self.destroyed);
        for host in &destroyed {
            self.awaited_last_wqes.remove(&host.qp.number);
            self.collect_shared_receives(objects, host.srq);
        }
        Some(Box::new(move || {
            destroyed.into_iter().for_each(|host| host.stop_if_shared());
        }))
    }

    pub(super) fn reset_qp(&mut self, objects: &mut Objects, id: QpId) -> Result<()> {
        // Programs reset new QPs to be safe, and irdma could not use one after that.
        if objects.qps()[id].state() == QpState::RESET {
            return Ok(());
        }
        self.commands.changing = Some(id);
        if let Some(Reset(result)) = self.commands.take_outcome() {
            let finished = result.and_then(|()| self.finish_reset(objects, id));
            return finished.map_err(|error| Error::host("reset the QP", error));
        }
        if self.commands.take_outcome::<Drained>().is_none()
            && let Some(drain) = self.plan_drain(objects, id)
        {
            return Err(self.commands.defer(move || {
                run_drains(vec![drain]);
                Drained
            }));
        }
        let (qp, stop) = (self.qps[id].qp.clone(), self.qps[id].stop.clone());
        self.collect_shared_receives(objects, self.qps[id].srq);
        Err(self.commands.defer(move || {
            // A move to ERR that is still queued must not befall the next connection.
            stop.get_or_init(|| true);
            Reset(qp.move_to(QpState::RESET))
        }))
    }

    fn finish_reset(&mut self, objects: &mut Objects, id: QpId) -> io::Result<()> {
        // What the host has said of the old connection must not befall the next.
        self.take_async_events(objects);
        let host = &mut self.qps[id];
        self.awaited_last_wqes.remove(&host.qp.number);
        while self.shared.completions.poll(&host.cq.cq)? > 0 {}
        let windows = &mut self.shared.memory.windows;
        host.sender.abandon(windows, objects, id, QpState::RESET);
        self.commands.discard(windows.withdraw_of_qp(objects, id));
        host.receiver.abandon(objects, id, QpState::RESET);
        (self.shared.addresses.local.member).set_partner(host.qp.number, None);
        (self.commands).discard(std::mem::take(&mut host.sender.route));
        (host.phase, host.may_hold_shared_receive) = (Phase::Live, false);
        host.stop = Arc::default();
        (host.was_stopped, host.was_reset) = (false, true);
        self.set_on_adapter(objects, id, !has_choice(&objects.qps()[id]));
        Ok(())
    }
}
