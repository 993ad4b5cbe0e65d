//! The local backend: one copy, from the sender's pages straight into the receiver's.
//!
//! The sender's worker does all of a request, holding both devices' locks, one request at a time
//! and in order. So fences hold by themselves, and a send's completion is visible before its
//! receiver can be served again.

mod connected;
mod copy;
mod datagram;
mod ends;
mod express;
mod header;
mod pace;
mod requester;
mod responder;
mod retry;
mod routes;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use pvrdma_ring::abi::{Mtu, PortState, QpAttrMask, QpAttributes, QpState, QpType};

pub(crate) use self::header::{network_header, packet_type};
use self::requester::Requester;
pub(crate) use self::retry::Retries;
use self::routes::{Network, Routes};
use crate::work::RecvWork;
use crate::{
    AddressChange, Attachment, Backend, Clash, Fabric, Limits, Object, Objects, PortStatus,
    Progress, Result, Turn, gsi,
};

const MTU: Mtu = Mtu::BYTES_4096;

/// The guests of one daemon, by network.
#[derive(Default)]
pub struct LocalFabric {
    networks: Mutex<HashMap<Arc<str>, Arc<Network>>>,
}

impl Fabric for LocalFabric {
    fn attach(&self, attachment: Attachment) -> Box<dyn Backend> {
        let mut networks = self.networks.lock();
        // Those whose devices have all been removed.
        networks.retain(|_, network| Arc::strong_count(network) > 1);
        let network = networks.entry(attachment.network.clone()).or_default();
        Box::new(Local {
            routes: Routes::new(network.clone(), attachment.name, attachment.device),
            requesters: Vec::new(),
            receive: RecvWork::default(),
        })
    }
}

struct Local {
    routes: Routes,
    /// By QP handle. Made on a QP's first send.
    requesters: Vec<Option<Box<Requester>>>,
    /// Room for the peer's receive WQE.
    receive: RecvWork,
}

impl Local {
    fn forget_requester(&mut self, qp: u32) {
        if let Some(requester) = self.requesters.get_mut(qp as usize) {
            *requester = None;
        }
    }

    #[inline]
    fn is_resting(&mut self, qp: u32, turn: &Turn) -> bool {
        let requester = self
            .requesters
            .get_mut(qp as usize)
            .and_then(Option::as_mut);
        requester.is_some_and(|requester| requester.pace.is_resting(turn.now))
    }

    fn is_mid_message(&self, qp: u32) -> bool {
        matches!(self.requesters.get(qp as usize), Some(Some(requester)) if requester.done > 0)
    }

    #[inline(never)]
    fn send(&mut self, objects: &mut Objects, qp: u32, turn: &mut Turn) -> Progress {
        if self.requesters.len() <= qp as usize {
            self.requesters.resize_with(qp as usize + 1, || None);
        }
        let requester = self.requesters[qp as usize].get_or_insert_with(|| Requester::new(qp));
        let (routes, receive) = (&mut self.routes, &mut self.receive);
        let progress = match objects.qps[qp].kind {
            QpType::RC => connected::send(requester, objects, routes, receive, turn),
            _ => datagram::send(requester, objects, routes, receive, turn),
        };
        objects.publish_batch(qp);
        progress
    }
}

impl Backend for Local {
    fn limits(&self) -> Limits {
        Limits::DEVICE
    }

    fn port(&self) -> PortStatus {
        PortStatus {
            state: PortState::ACTIVE,
            mtu: MTU,
        }
    }

    fn change_address(&mut self, change: AddressChange) {
        self.routes.change(change);
    }

    fn clashes(&self) -> Vec<Clash> {
        self.routes.clashes()
    }

    fn create(&mut self, _objects: &mut Objects, _object: Object) -> Result<()> {
        // The device's own keys and QP numbers serve, and there is no host object to make.
        Ok(())
    }

    fn destroy(&mut self, _objects: &mut Objects, object: Object) {
        if let Object::Qp(qp) = object {
            self.forget_requester(qp);
        }
    }

    fn modify_qp(
        &mut self,
        objects: &mut Objects,
        qp: u32,
        _mask: QpAttrMask,
        attributes: &QpAttributes,
    ) -> Result<()> {
        if attributes.qp_state == QpState::RESET || objects.qps[qp].state() == QpState::SQE {
            self.forget_requester(qp);
        }
        Ok(())
    }

    fn advance(&mut self, objects: &mut Objects, handle: u32, turn: &mut Turn) -> Progress {
        if !objects.gsi_backlog.is_empty() && handle == objects.gsi_handle() {
            return self.advance_gsi(objects, handle, turn);
        }
        self.advance_sends(objects, handle, turn)
    }
}

impl Local {
    /// Sends go first, so that a flood of requests cannot keep their answers from leaving.
    #[cold]
    fn advance_gsi(&mut self, objects: &mut Objects, handle: u32, turn: &mut Turn) -> Progress {
        let mut progress = self.advance_sends(objects, handle, turn);
        let pop = |objects: &mut Objects| objects.gsi_backlog.pop();
        while turn.budget > 0
            && !objects.gsi_backlog.is_empty()
            && gsi::receive(objects, (handle, &mut self.receive), turn.last_look, pop)
        {
            turn.spend(Turn::WQE_COST);
            progress = Progress::Busy;
        }
        match turn.budget {
            0 => Progress::Busy,
            _ => progress,
        }
    }

    #[inline]
    fn advance_sends(&mut self, objects: &mut Objects, handle: u32, turn: &mut Turn) -> Progress {
        let qp = &mut objects.qps[handle];
        match qp.state() {
            QpState::RTS if self.is_resting(handle, turn) => Progress::Busy,
            QpState::RTS => match qp.send.peek(&objects.ram) {
                Ok(None) => Progress::Idle,
                _ => {
                    qp.send.prefetch(&objects.ram, 0, pace::HOT_BYTES);
                    self.send(objects, handle, turn)
                }
            },
            QpState::SQD if self.is_mid_message(handle) => self.send(objects, handle, turn),
            QpState::SQD => {
                objects.finish_draining(handle);
                Progress::Idle
            }
            QpState::SQE | QpState::ERR => objects.flush(handle, turn),
            _ => Progress::Idle,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Weak;

    use super::*;
    use crate::{Mailbox, Shared};

    #[test]
    fn a_network_is_forgotten_once_its_last_device_has_gone() {
        let fabric = LocalFabric::default();
        let attach = |network: &str| {
            fabric.attach(Attachment {
                name: "guest".into(),
                network: network.into(),
                device: Weak::<Shared<Box<Objects>>>::new(),
                mailbox: Arc::new(Mailbox::new(|| {})),
            })
        };
        let _stays = attach("half-left");
        drop([attach("half-left"), attach("left")]);
        let _newcomer = attach("new");

        let mut names: Vec<_> = fabric.networks.lock().keys().cloned().collect();
        names.sort();
        assert_eq!(names, ["half-left".into(), "new".into()]);
    }
}
