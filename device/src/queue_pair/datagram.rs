//! Both halves of a datagram QP, be it UD or QP1.

use pvrdma_ring::Layout;
use pvrdma_ring::abi::extension::Features;
use pvrdma_ring::abi::{
    CqeFlags, DatagramOperands, GRH_SIZE, GSI_QKEY, MULTICAST_QPN, QpType, SendHeader,
};

use super::copy::Payload;
use super::header::{network_header, packet_type};
use super::message::{Envelope, Reply, Request, Service};
use super::responder::{BAD_PAYLOAD, Outcome, Unfilled, receive_cqe};
use crate::address::Destination;
use crate::objects::{Objects, Qp, QpId, RecvWork};

/// A Q_Key with this bit stands for the sending QP's own.
const OWN_QKEY: u32 = 1 << 31;

impl Objects {
    /// The destination's QP number, and the envelope. None if the datagram may not leave.
    #[inline]
    pub(super) fn address_datagram(&self, qp: &Qp, header: &SendHeader) -> Option<(u32, Envelope)> {
        let DatagramOperands {
            remote_qpn,
            remote_qkey,
            address,
        } = header.operands.get();
        let source = self.gids[usize::from(address.gid_index)]?;
        let envelope = Envelope {
            qkey: match remote_qkey {
                _ if qp.kind == QpType::GSI => GSI_QKEY,
                qkey if qkey & OWN_QKEY != 0 => qp.attributes.qkey,
                qkey => qkey,
            },
            source: source.gid,
            vlan: source.vlan,
            destination: Destination {
                gid: address.dgid,
                mac: address.dmac,
            },
            class_and_flow: address.class_and_flow,
            hop_limit: address.hop_limit,
        };
        let to = remote_qpn & 0xff_ffff;
        let may_leave = match to {
            // The backend checks each member of the group against the guest's reach.
            MULTICAST_QPN if address.dgid.is_multicast() => {
                self.limits.features.contains(Features::MULTICAST)
            }
            _ => self.reach.contains(address.dgid),
        };
        may_leave.then_some((to, envelope))
    }

    pub(super) fn receive_datagram(
        &mut self,
        request: &Request,
        envelope: &Envelope,
        payload: Payload<'_>,
    ) -> Outcome<Reply> {
        if !self.is_link_up || self.is_frozen {
            return Err(Reply::LOST);
        } else if request.to == MULTICAST_QPN {
            return self.receive_multicast(request, envelope, payload);
        }
        let id = self.receiving_qp(request.to).ok_or(Reply::LOST)?;
        self.receive_on(id, request, envelope, payload)
    }

    /// Delivers a datagram that an adapter has received for QP `id`. False if it is dropped.
    pub fn receive_from_adapter(&mut self, id: QpId, request: &Request, payload: &[u8]) -> bool {
        let Service::Datagram(envelope) = &request.service else {
            return false;
        };
        (self.is_link_up && self.qps[id].can_receive())
            && (self.receive_on(id, request, envelope, Payload::Bytes(payload))).is_ok()
    }

    /// Gives a copy to each attached QP. It is done if any took it.
    fn receive_multicast(
        &mut self,
        request: &Request,
        envelope: &Envelope,
        payload: Payload<'_>,
    ) -> Outcome<Reply> {
        let (group, mut outcome) = (envelope.destination.gid, Err(Reply::LOST));
        for index in 0..self.groups.members(group).len() {
            let id = self.groups.members(group)[index];
            if self.qps[id].can_receive() {
                match self.receive_on(id, request, envelope, payload) {
                    Ok(reply) => outcome = Ok(reply),
                    Err(BAD_PAYLOAD) => return Err(BAD_PAYLOAD),
                    Err(_) => {}
                }
            }
        }
        outcome
    }

    #[inline]
    fn receive_on(
        &mut self,
        id: QpId,
        request: &Request,
        envelope: &Envelope,
        payload: Payload<'_>,
    ) -> Outcome<Reply> {
        let kind = self.qps[id].kind;
        let qkey = match kind {
            QpType::UD => self.qps[id].attributes.qkey,
            QpType::GSI => GSI_QKEY,
            _ => return Err(Reply::LOST),
        };
        let mut receive = RecvWork::default();
        if envelope.qkey != qkey {
            return Err(Reply::LOST);
        } else if !self.take_receive(id, &mut receive) {
            return Err(Reply::NotReady(0));
        }
        let header = network_header(self.gid_type, envelope, request.total as u16);
        let filled = match receive.fault {
            Some(status) => Err(Unfilled::BadReceive(status)),
            None => self.fill(id, &receive, &header, request, payload),
        };
        match filled {
            Ok(()) => {}
            Err(Unfilled::BadRequest(reply)) => {
                self.hold_receive(id, &receive);
                return Err(reply);
            }
            Err(Unfilled::BadReceive(status)) => {
                self.fail_receive(id, receive.wr_id, status);
                return Err(Reply::LOST);
            }
        }
        let byte_len = GRH_SIZE as u32 + request.total;
        let mut cqe = receive_cqe(receive.wr_id, request.op, request.from, byte_len);
        cqe.wc_flags |= CqeFlags::GRH;
        // The connection manager would take the packet type for the service level of its answer.
        // The stock driver would take the VLAN flag, and leave the VLAN's id undefined.
        if kind == QpType::UD {
            cqe.sl = packet_type(&header);
        } else if self.qps[id].send.ring().layout() == Layout::Stamped
            && let Some(vlan) = self.arrival_vlan(envelope)
        {
            (cqe.wc_flags, cqe.vlan_id) = (cqe.wc_flags | CqeFlags::VLAN, vlan);
        }
        self.count_received(request.total);
        self.complete_receive(id, cqe, request.is_solicited);
        Ok(Reply::Done)
    }

    /// The kernel answers a request only if it has the destination GID on the VLAN of its arrival.
    /// That is the sender's VLAN if the guest has the GID there, and otherwise a router's choice.
    fn arrival_vlan(&self, envelope: &Envelope) -> Option<u16> {
        let entries = self.gids.iter().flatten();
        let matching = entries.filter(|entry| entry.gid == envelope.destination.gid);
        matching
            .min_by_key(|entry| entry.vlan != envelope.vlan)?
            .vlan
    }
}
