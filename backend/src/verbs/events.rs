//! What the host reports by itself: CQs that fired, and async events.

use pvrdma_ring::abi::{EventType, PORT, QpState};

use super::Verbs;
use super::host::Event;
use super::queues::SRQ_TOKEN;
use crate::Objects;

impl Verbs {
    /// An event may be late, and name a queue that is gone or another that has its handle now.
    pub(super) fn take_cq_events(&mut self, watch: &mut dyn FnMut(u32)) {
        while let Some(token) = self.channel.next_event() {
            let handle = (token & !SRQ_TOKEN) as u32;
            if token & SRQ_TOKEN == 0 {
                if let Some(qp) = self.qps.get_mut(handle) {
                    qp.cq.is_armed = false;
                    watch(handle);
                }
            } else if let Some(srq) = self.srqs.get_mut(handle) {
                srq.cq.is_armed = false;
                srq.users.first().copied().map(&mut *watch);
            }
        }
    }

    pub(super) fn take_async_events(&mut self, objects: &mut Objects) {
        while let Some(event) = self.common.addresses.context.next_event() {
            let adapter = &self.common.addresses.adapter;
            match event {
                Event::Qp { kind, number } => self.pass_on(objects, kind, number),
                Event::Cq { token } | Event::Srq { token } => self.lose_queue(objects, token),
                Event::Port { kind, port } if port == adapter.port => {
                    let state = match kind {
                        EventType::PORT_ACTIVE => "up",
                        _ => "down",
                    };
                    log::warn!(target: &objects.name, "{} port {port} is {state}", adapter.device);
                    objects.raise(kind, PORT.into());
                }
                Event::DeviceFatal => self.is_lost = true,
                Event::Port { .. } | Event::Other => {}
            }
        }
    }

    fn pass_on(&mut self, objects: &mut Objects, kind: EventType, number: u32) {
        let Some(&handle) = self.handles.get(&number) else {
            return;
        };
        match (kind, self.qps.get_mut(handle)) {
            // The guest gets its own, after the QP's last completion.
            (EventType::LAST_WQE_REACHED, Some(qp)) => {
                if std::mem::take(&mut qp.may_hold_shared_receive) {
                    objects.fail_qp(handle, qp.was_stopped.then_some(EventType::QP_FATAL));
                    objects.mailbox.post(handle);
                }
            }
            _ if objects.qps[handle].state() == QpState::RESET => {}
            (EventType::COMMUNICATION_ESTABLISHED, _) => objects.raise(kind, handle),
            // A flush may have shown the error already, and the event is still due.
            _ => {
                objects.fail_qp(handle, None);
                objects.raise(kind, handle);
            }
        }
    }

    fn lose_queue(&mut self, objects: &mut Objects, token: usize) {
        let handle = (token & !SRQ_TOKEN) as u32;
        if token & SRQ_TOKEN == 0 {
            if self.qps.get(handle).is_some() {
                objects.fail_qp(handle, Some(EventType::QP_FATAL));
            }
        } else if let Some(srq) = self.srqs.get(handle) {
            objects.raise(EventType::SRQ_ERROR, handle);
            for &user in &srq.users {
                objects.fail_qp(user, Some(EventType::QP_FATAL));
            }
        }
    }
}
