//! QP1. User space cannot have the host's, so its datagrams go from daemon to daemon instead.

use pvrdma_ring::abi::{DatagramOperands, GSI_QPN, QpState, Status};

use super::Common;
use super::sends::settle;
use crate::objects::GSI_HANDLE;
use crate::work::Checked;
use crate::{Objects, Progress, Turn, gsi};

pub(super) fn advance(common: &mut Common, objects: &mut Objects, turn: &mut Turn) -> Progress {
    let budget = turn.budget;
    while turn.budget > 0 && send_next(common, objects) {
        turn.spend(Turn::WQE_COST);
    }
    while turn.budget > 0 && receive_next(common, objects, turn.last_look) {
        turn.spend(Turn::WQE_COST);
    }
    match objects.qps[GSI_HANDLE].state() {
        QpState::SQE | QpState::ERR => drop(objects.flush(GSI_HANDLE, turn)),
        QpState::SQD => objects.finish_draining(GSI_HANDLE),
        _ => {}
    }
    match turn.budget < budget {
        true => Progress::Busy,
        false => Progress::Idle,
    }
}

fn send_next(common: &mut Common, objects: &mut Objects) -> bool {
    let qp = &mut objects.qps[GSI_HANDLE];
    if qp.state() != QpState::RTS {
        return false;
    }
    let checked = match qp.send.peek(&objects.ram) {
        Ok(Some(slot)) => common.send.load(slot, qp),
        Ok(None) => return false,
        Err(error) => {
            objects.break_qp(GSI_HANDLE, error);
            return false;
        }
    };
    match checked.and_then(|()| transmit(common, objects)) {
        Ok(true) => {
            let bytes = common.send.bytes();
            objects.counters.messages_sent += 1;
            objects.counters.bytes_sent += bytes;
            objects.qps[GSI_HANDLE].send.take();
            objects.complete_send(
                GSI_HANDLE,
                &common.send.header,
                Status::SUCCESS,
                bytes as u32,
            );
        }
        dropped => {
            let status = dropped.err().unwrap_or(Status::SUCCESS);
            settle(objects, GSI_HANDLE, &common.send.header, status);
        }
    }
    true
}

/// False if the datagram was dropped.
fn transmit(common: &mut Common, objects: &Objects) -> Checked<bool> {
    let operands: DatagramOperands = common.send.header.operands.get();
    let datagram = gsi::outgoing(objects, GSI_HANDLE, &common.send)?;
    let datagram = datagram.filter(|_| operands.remote_qpn == GSI_QPN);
    Ok(datagram.is_some_and(|datagram| common.addresses.member.send_datagram(datagram)))
}

/// Datagrams wait in the directory until there is a receive for them.
fn receive_next(common: &mut Common, objects: &mut Objects, last_look: bool) -> bool {
    let (member, receive) = (&common.addresses.member, (GSI_HANDLE, &mut common.receive));
    member.has_datagram() && gsi::receive(objects, receive, last_look, |_| member.take_datagram())
}
