//! What the host reports by itself: CQs that fired, and async events.

use pvrdma_device::{Objects, QpId, SrqId};
use pvrdma_ring::abi::{EventType, PORT, QpState};

use super::Verbs;
use super::host::Event;
use super::queues::SRQ_TOKEN;

impl Verbs {
    /// An event may be late, and name a queue that is gone or another that has its handle now.
    pub(super) fn take_cq_events(&mut self, busy: &mut dyn FnMut(QpId)) {
        while let Some(token) = self.channel.next_event() {
            if let Some(qp) = self.qp_of(token) {
                self.qps[qp].cq.is_armed = false;
                busy(qp);
            } else if let Some(srq) = self.srq_of(token) {
                self.srqs[srq].cq.is_armed = false;
                self.srqs[srq].users.first().copied().map(&mut *busy);
            }
        }
    }

    fn qp_of(&self, token: usize) -> Option<QpId> {
        self.qps.find(token as u32).ok()
    }

    fn srq_of(&self, token: usize) -> Option<SrqId> {
        self.srqs.find((token ^ SRQ_TOKEN) as u32).ok()
    }

    pub(super) fn take_async_events(&mut self, objects: &mut Objects) {
        while let Some(event) = self.shared.addresses.context.next_event() {
            let adapter = &self.shared.addresses.adapter;
            match event {
                Event::Qp { kind, number } => self.pass_on(objects, kind, number),
                Event::Cq { token } | Event::Srq { token } => self.lose_queue(objects, token),
                Event::Port { kind, port } if port == adapter.port => {
                    let state = match kind {
                        EventType::PORT_ACTIVE => "up",
                        _ => "down",
                    };
                    log::warn!(target: objects.name(), "{} port {port} is {state}", adapter.device);
                    if !self.may_do_without() {
                        objects.raise(kind, PORT.into());
                    }
                }
                Event::DeviceFatal => self.is_lost = true,
                Event::Port { .. } | Event::Other => {}
            }
        }
    }

    fn pass_on(&mut self, objects: &mut Objects, kind: EventType, number: u32) {
        if kind == EventType::LAST_WQE_REACHED && self.awaited_last_wqes.remove(&number).is_some() {
            return;
        }
        let found = self.by_number.get(&number).copied();
        let Some(id) = found.filter(|&id| objects.qps()[id].is_on_adapter()) else {
            return;
        };
        match (kind, self.qps.get_mut(id)) {
            // The guest gets its own, after the QP's last completion.
            (EventType::LAST_WQE_REACHED, Some(qp)) => {
                if std::mem::take(&mut qp.may_hold_shared_receive) {
                    objects.fail_qp(id, qp.was_stopped.then_some(EventType::QP_FATAL));
                    objects.wake_qp(id);
                }
            }
            _ if objects.qps()[id].state() == QpState::RESET => {}
            (EventType::COMMUNICATION_ESTABLISHED, _) => objects.raise(kind, id.handle()),
            // A flush may have shown the error already, and the event is still due.
            _ => {
                objects.fail_qp(id, None);
                objects.raise(kind, id.handle());
            }
        }
    }

    fn lose_queue(&mut self, objects: &mut Objects, token: usize) {
        if let Some(qp) = self.qp_of(token) {
            objects.fail_qp(qp, Some(EventType::QP_FATAL));
        } else if let Some(srq) = self.srq_of(token) {
            objects.raise(EventType::SRQ_ERROR, srq.handle());
            for &user in &self.srqs[srq].users {
                objects.fail_qp(user, Some(EventType::QP_FATAL));
            }
        }
    }
}
