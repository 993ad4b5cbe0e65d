//! Delivering management datagrams to a guest's QP1.
//!
//! A lost connection request costs its sender seconds, and the daemon can outrun any guest's
//! connection manager. So these datagrams wait for a receive, and they do so at the receiver, where
//! they hold up nothing else that their sender has to say.

use std::collections::{HashMap, VecDeque};

use pvrdma_ring::Layout;
use pvrdma_ring::abi::{
    AddressVector, Cqe, CqeFlags, CqeOpcode, DatagramOperands, GRH_SIZE, SendHeader, Status,
};

use crate::Objects;
use crate::link::Datagram;
use crate::local::network_header;
use crate::objects::Direction;
use crate::work::{Checked, RecvWork, SendWork};

/// So many of a sender's datagrams may wait even when others have filled the backlog.
const SENDER_SHARE: usize = 64;

/// The datagrams that wait for one guest. Their senders are served in turn.
#[derive(Default)]
pub(crate) struct Backlog {
    by_sender: HashMap<u64, VecDeque<Datagram>>,
    turns: VecDeque<u64>,
    len: usize,
}

impl Backlog {
    /// False if there is no room.
    pub fn push(&mut self, sender: u64, datagram: Datagram) -> bool {
        let own = self.by_sender.get(&sender).map_or(0, VecDeque::len);
        let most = match own < SENDER_SHARE {
            true => 2 * Datagram::BACKLOG,
            false => Datagram::BACKLOG,
        };
        if self.len >= most {
            return false;
        }
        if own == 0 {
            self.turns.push_back(sender);
        }
        self.by_sender
            .entry(sender)
            .or_default()
            .push_back(datagram);
        self.len += 1;
        true
    }

    pub fn pop(&mut self) -> Option<Datagram> {
        let sender = self.turns.pop_front()?;
        let own = self.by_sender.get_mut(&sender)?;
        let datagram = own.pop_front();
        if own.is_empty() {
            self.by_sender.remove(&sender);
        } else {
            self.turns.push_back(sender);
        }
        self.len -= 1;
        datagram
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

/// Delivers the datagram that `pop` gives, of which there must be one. False if it has to wait.
pub(crate) fn receive(
    objects: &mut Objects,
    (qp, receive): (u32, &mut RecvWork),
    last_look: bool,
    pop: impl FnOnce(&mut Objects) -> Option<Datagram>,
) -> bool {
    if !objects.qps[qp].can_receive() || !objects.is_link_up {
        return pop(objects).is_some();
    }
    if last_look {
        objects.await_receives(qp);
    }
    let checked = match objects.take_receive(qp, receive) {
        Ok(Some(checked)) => checked,
        Ok(None) => return false,
        Err(error) => {
            objects.break_qp(qp, error);
            return false;
        }
    };
    let datagram = checked.and(pop(objects).ok_or(Status::GENERAL));
    match datagram.and_then(|datagram| fill(objects, qp, receive, &datagram)) {
        Ok(cqe) => {
            let payload = u64::from(cqe.byte_len) - GRH_SIZE as u64;
            objects.counters.count_received(payload);
            objects.complete_receive(qp, cqe, true);
        }
        Err(status) => objects.fail_receive(qp, receive.wr_id, status),
    }
    true
}

fn fill(objects: &Objects, qp: u32, receive: &RecvWork, datagram: &Datagram) -> Checked<Cqe> {
    let address = AddressVector {
        dgid: datagram.destination,
        class_and_flow: u32::from(datagram.traffic_class) << 20 | datagram.flow_label & 0xf_ffff,
        hop_limit: datagram.hop_limit,
        ..AddressVector::default()
    };
    let (kind, payload) = (objects.gid_type, &datagram.payload[..]);
    let header = network_header(kind, datagram.source, &address, payload.len() as u16);
    let mut bytes = [&header, payload].concat();
    if bytes.len() as u64 > receive.sges.bytes() {
        return Err(Status::LOCAL_LENGTH);
    }
    let buffer = (objects.recv_pd(qp), receive.sges.as_slice());
    (objects.copy(buffer, &mut bytes, Direction::ToGuest)).ok_or(Status::LOCAL_PROTECTION)?;
    let mut cqe = Cqe {
        wr_id: receive.wr_id,
        opcode: CqeOpcode::RECV,
        byte_len: bytes.len() as u32,
        src_qp: datagram.source_qp,
        wc_flags: CqeFlags::GRH,
        ..Cqe::default()
    };
    // The stock driver would take the flag, and leave the VLAN's id undefined.
    if objects.qps[qp].send.ring().layout() == Layout::Fast
        && let Some(vlan) = arrival_vlan(objects, datagram)
    {
        cqe.wc_flags |= CqeFlags::VLAN;
        cqe.vlan_id = vlan;
    }
    Ok(cqe)
}

/// The kernel answers a request only if it has the destination GID on the VLAN of its arrival.
/// That is the sender's VLAN if the guest has the GID there, and otherwise a router's choice.
fn arrival_vlan(objects: &Objects, datagram: &Datagram) -> Option<u16> {
    let entries = objects.gids.iter().flatten();
    let matching = entries.filter(|entry| entry.gid == datagram.destination);
    matching
        .min_by_key(|entry| entry.vlan != datagram.vlan)?
        .vlan
}

/// The oldest send of `qp`, which is in `work`, as a datagram. None if it is lost on the way.
pub(crate) fn outgoing(objects: &Objects, qp: u32, work: &SendWork) -> Checked<Option<Datagram>> {
    let qp = &objects.qps[qp];
    let DatagramOperands { address, .. } = work.header.operands.get();
    // Anything longer would be cut short by the receive that a connection manager posts.
    let fits = work.bytes() <= Datagram::MAX_BYTES as u64;
    let Some(source) = objects.gids[usize::from(address.gid_index)].filter(|_| fits) else {
        return Ok(None);
    };
    let mut payload = vec![0; work.bytes() as usize];
    if work.inline_bytes.is_some() {
        let slot = qp.send.ring().slot(&objects.ram, qp.send.position());
        slot.and_then(|slot| slot.read_payload(size_of::<SendHeader>(), &mut payload))
            .map_err(|_| Status::LOCAL_LENGTH)?;
    } else {
        let buffer = (qp.pd, work.sges.as_slice());
        (objects.copy(buffer, &mut payload, Direction::FromGuest))
            .ok_or(Status::LOCAL_PROTECTION)?;
    }
    if objects.ram.is_lost() {
        return Err(Status::LOCAL_PROTECTION);
    }
    Ok(Some(Datagram {
        source: source.gid,
        destination: address.dgid,
        destination_mac: address.dmac,
        vlan: source.vlan,
        source_qp: qp.number,
        traffic_class: (address.class_and_flow >> 20) as u8,
        flow_label: address.class_and_flow & 0xf_ffff,
        hop_limit: address.hop_limit,
        payload,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_neither_shuts_out_another_sender_nor_goes_before_it() {
        let mut backlog = Backlog::default();
        let mut push = |sender: u32, count| {
            let datagram = Datagram {
                source_qp: sender,
                ..Datagram::default()
            };
            (0..count)
                .filter(|_| backlog.push(sender.into(), datagram.clone()))
                .count()
        };
        assert_eq!(push(1, 100_000), Datagram::BACKLOG);
        assert_eq!(push(2, 100), SENDER_SHARE);
        let senders = [(); 4].map(|()| backlog.pop().unwrap().source_qp);
        assert_eq!(senders, [1, 2, 1, 2]);
        while backlog.pop().is_some() {}
        assert!(backlog.is_empty() && backlog.by_sender.is_empty());
    }
}
