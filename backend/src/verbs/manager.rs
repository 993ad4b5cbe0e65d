//! QP1. User space cannot have the host's, so its datagrams go from daemon to daemon instead.

use pvrdma_ring::abi::{
    AddressVector, Cqe, CqeFlags, CqeOpcode, DatagramOperands, GRH_SIZE, GSI_QPN, QpState,
    SendHeader, Status,
};

use super::Common;
use super::memory::{Direction, copy};
use super::sends::settle;
use crate::link::Datagram;
use crate::local::network_header;
use crate::work::Checked;
use crate::{Objects, Progress, Turn};

pub(super) fn advance(common: &mut Common, objects: &mut Objects, turn: &mut Turn) -> Progress {
    let budget = turn.budget;
    while turn.budget > 0 && send_next(common, objects) {
        turn.spend(Turn::WQE_COST);
    }
    while turn.budget > 0 && receive_next(common, objects, turn.last_look) {
        turn.spend(Turn::WQE_COST);
    }
    match objects.qps[GSI_QPN].state() {
        QpState::SQE | QpState::ERR => drop(objects.flush(GSI_QPN, turn)),
        QpState::SQD => objects.finish_draining(GSI_QPN),
        _ => {}
    }
    match turn.budget < budget {
        true => Progress::Busy,
        false => Progress::Idle,
    }
}

fn send_next(common: &mut Common, objects: &mut Objects) -> bool {
    let qp = &mut objects.qps[GSI_QPN];
    if qp.state() != QpState::RTS {
        return false;
    }
    let checked = match qp.send.peek(&objects.ram) {
        Ok(Some(slot)) => common.send.load(slot, qp),
        Ok(None) => return false,
        Err(error) => {
            objects.break_qp(GSI_QPN, error);
            return false;
        }
    };
    match checked.and_then(|()| transmit(common, objects)) {
        Ok(true) => {
            let bytes = common.send.bytes();
            objects.counters.messages_sent += 1;
            objects.counters.bytes_sent += bytes;
            objects.qps[GSI_QPN].send.take();
            objects.complete_send(GSI_QPN, &common.send.header, Status::SUCCESS, bytes as u32);
        }
        dropped => {
            let status = dropped.err().unwrap_or(Status::SUCCESS);
            settle(objects, GSI_QPN, &common.send.header, status);
        }
    }
    true
}

/// False if the datagram was dropped.
fn transmit(common: &mut Common, objects: &Objects) -> Checked<bool> {
    let (work, qp, member) = (
        &common.send,
        &objects.qps[GSI_QPN],
        &mut common.addresses.member,
    );
    let operands: DatagramOperands = work.header.operands.get();
    let address = operands.address;
    let is_managed = operands.remote_qpn == GSI_QPN && work.bytes() <= Datagram::MAX_BYTES as u64;
    let source = objects.gid(address.gid_index);
    let Some(source) = source.filter(|&gid| is_managed && member.owns(gid)) else {
        return Ok(false);
    };
    let mut payload = vec![0; work.bytes() as usize];
    if work.inline_bytes.is_some() {
        let slot = qp.send.ring().slot(&objects.ram, qp.send.position());
        slot.and_then(|slot| slot.read_payload(size_of::<SendHeader>(), &mut payload))
            .map_err(|_| Status::LOCAL_LENGTH)?;
    } else {
        let buffer = (qp.pd, work.sges.as_slice());
        copy(objects, buffer, &mut payload, Direction::FromGuest)
            .ok_or(Status::LOCAL_PROTECTION)?;
    }
    Ok(member.send_datagram(Datagram {
        source,
        destination: address.dgid,
        source_qp: GSI_QPN,
        traffic_class: (address.class_and_flow >> 20) as u8,
        flow_label: address.class_and_flow & 0xf_ffff,
        hop_limit: address.hop_limit,
        payload,
    }))
}

/// Datagrams wait in the directory until there is a receive for them.
fn receive_next(common: &mut Common, objects: &mut Objects, last_look: bool) -> bool {
    let member = &common.addresses.member;
    if !member.has_datagram() {
        return false;
    } else if !objects.qps[GSI_QPN].can_receive() {
        return member.take_datagram().is_some();
    }
    if last_look {
        objects.await_receives(GSI_QPN);
    }
    let checked = match objects.take_receive(GSI_QPN, &mut common.receive) {
        Ok(Some(checked)) => checked,
        Ok(None) => return false,
        Err(error) => {
            objects.break_qp(GSI_QPN, error);
            return false;
        }
    };
    let datagram = member.take_datagram().ok_or(Status::GENERAL);
    match checked
        .and(datagram)
        .and_then(|datagram| deliver(common, objects, &datagram))
    {
        Ok(cqe) => {
            objects.counters.messages_received += 1;
            objects.counters.bytes_received += u64::from(cqe.byte_len) - GRH_SIZE as u64;
            objects.complete_receive(GSI_QPN, cqe, true);
        }
        Err(status) => {
            objects.fail_qp(GSI_QPN, None);
            objects.complete_receive_in_error(GSI_QPN, common.receive.wr_id, status);
        }
    }
    true
}

fn deliver(common: &Common, objects: &Objects, datagram: &Datagram) -> Checked<Cqe> {
    let address = AddressVector {
        dgid: datagram.destination,
        class_and_flow: u32::from(datagram.traffic_class) << 20 | datagram.flow_label & 0xf_ffff,
        hop_limit: datagram.hop_limit,
        ..AddressVector::default()
    };
    let (payload, receive) = (&datagram.payload[..], &common.receive);
    let header = network_header(
        objects.gid_type,
        datagram.source,
        &address,
        payload.len() as u16,
    );
    let mut bytes = [&header, payload].concat();
    if bytes.len() as u64 > receive.sges.bytes() {
        return Err(Status::LOCAL_LENGTH);
    }
    let buffer = (objects.recv_pd(GSI_QPN), receive.sges.as_slice());
    copy(objects, buffer, &mut bytes, Direction::ToGuest).ok_or(Status::LOCAL_PROTECTION)?;
    Ok(Cqe {
        wr_id: receive.wr_id,
        opcode: CqeOpcode::RECV,
        byte_len: bytes.len() as u32,
        src_qp: datagram.source_qp,
        wc_flags: CqeFlags::GRH,
        ..Cqe::default()
    })
}
