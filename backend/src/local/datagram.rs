//! Datagrams, on UD QPs and QP1. A sender never learns whether one arrived.

use pvrdma_ring::Span;
use pvrdma_ring::abi::{CqeFlags, DatagramOperands, GRH_SIZE, GSI_QKEY, Gid, QpType, Status};

use super::copy::{Fault, copy};
use super::ends::Ends;
use super::header::{network_header, packet_type};
use super::requester::{Requester, Step};
use super::responder;
use super::routes::Routes;
use crate::work::{Checked, RecvWork};
use crate::{Objects, Progress, Turn, gsi};

const MAX_BYTES: u32 = 4096;
/// A Q_Key with this bit stands for the sending QP's own.
const OWN_QKEY: u32 = 1 << 31;

enum Delivery {
    Delivered,
    Dropped,
}

pub(super) fn send(
    requester: &mut Requester,
    objects: &mut Objects,
    routes: &mut Routes,
    receive: &mut RecvWork,
    turn: &mut Turn,
) -> Progress {
    loop {
        if let Some(progress) = requester.load(objects, turn) {
            return progress;
        }
        let step = attempt(requester, objects, routes, receive, turn);
        if let Some(progress) = requester.settle(objects, step, turn) {
            return progress;
        }
    }
}

fn attempt(
    requester: &mut Requester,
    objects: &mut Objects,
    routes: &mut Routes,
    receive: &mut RecvWork,
    turn: &mut Turn,
) -> Checked<Step> {
    requester.check(objects, MAX_BYTES)?;
    let operands: DatagramOperands = requester.work.header.operands.get();
    routes.look_up((&operands.address).into());
    let source = objects.gid(operands.address.gid_index);
    let delivery = match source.filter(|&source| routes.may_send_as(source)) {
        Some(source) => Ends::with(objects, routes.route(), |ends| {
            match find_responder(requester, ends, &operands) {
                Some((qp, QpType::GSI)) => leave_for_gsi(requester, ends, routes, qp),
                Some((qp, _)) => deliver(requester, ends, (source, qp), &operands, receive),
                None => Ok(Delivery::Dropped),
            }
        }),
        None => Some(Ok(Delivery::Dropped)),
    };
    Ok(match delivery.transpose()? {
        None => Step::Again,
        Some(Delivery::Delivered) => {
            turn.spend(requester.work.bytes());
            Step::Complete
        }
        Some(Delivery::Dropped) => {
            objects.counters.dropped_datagrams += 1;
            Step::Complete
        }
    })
}

/// The handle of the QP that accepts this datagram, and its type.
fn find_responder(
    requester: &Requester,
    ends: &Ends<'_>,
    operands: &DatagramOperands,
) -> Option<(u32, QpType)> {
    if !ends.is_reachable() {
        return None;
    }
    let sender = &ends.local.qps[requester.qp];
    let qkey = match operands.remote_qkey {
        _ if sender.kind == QpType::GSI => GSI_QKEY,
        qkey if qkey & OWN_QKEY != 0 => sender.attributes.qkey,
        qkey => qkey,
    };
    let (handle, qp) = responder::find(ends.remote(), operands.remote_qpn & 0xff_ffff)?;
    let accepts = match qp.kind {
        QpType::UD => qkey == qp.attributes.qkey && !ends.remote().frozen,
        QpType::GSI => qkey == GSI_QKEY,
        _ => false,
    };
    accepts.then_some((handle, qp.kind))
}

/// The receiver's own worker takes it from there.
fn leave_for_gsi(
    requester: &Requester,
    ends: &mut Ends<'_>,
    routes: &Routes,
    qp: u32,
) -> Checked<Delivery> {
    let datagram = gsi::outgoing(ends.local, requester.qp, &requester.work)?;
    let remote = ends.remote_mut();
    let was_empty = remote.gsi_backlog.is_empty();
    if !datagram.is_some_and(|datagram| remote.gsi_backlog.push(routes.id().into(), datagram)) {
        return Ok(Delivery::Dropped);
    }
    if was_empty {
        remote.mailbox.post(qp);
    }
    Ok(Delivery::Delivered)
}

fn deliver(
    requester: &Requester,
    ends: &mut Ends<'_>,
    (source, qp): (Gid, u32),
    operands: &DatagramOperands,
    receive: &mut RecvWork,
) -> Checked<Delivery> {
    let remote = ends.remote_mut();
    if responder::take_receive(remote, qp, receive) != Ok(true) {
        return Ok(Delivery::Dropped);
    }
    let work = &requester.work;
    let total = GRH_SIZE as u64 + work.bytes();
    if responder::check_room(remote, qp, receive, total).is_err() {
        return Ok(Delivery::Dropped);
    }
    let mut header = network_header(
        remote.gid_type,
        source,
        &operands.address,
        work.bytes() as u16,
    );
    let target = responder::buffer(ends.remote(), qp, receive);
    let copied = copy(
        Span::from(&mut header[..]).into(),
        target.at(0),
        GRH_SIZE as u64,
        false,
    )
    .and_then(|()| {
        copy(
            requester.cursor(ends.local),
            target.at(GRH_SIZE as u64),
            work.bytes(),
            true,
        )
    });

    let copied = match ends.local.ram.is_lost() {
        true => Err(Fault::Source),
        false => copied,
    };

    let src_qp = ends.local.qps[requester.qp].number;
    let remote = ends.remote_mut();
    match copied {
        Ok(()) if remote.ram.is_lost() => {
            remote.qps[qp].held_receive.hold(receive);
            Ok(Delivery::Dropped)
        }
        Ok(()) => {
            let mut cqe = responder::completion(receive.wr_id, &work.header, src_qp, total);
            cqe.wc_flags |= CqeFlags::GRH;
            cqe.sl = packet_type(&header);
            remote.counters.count_received(work.bytes());
            remote.complete_receive(qp, cqe, work.is_solicited());
            Ok(Delivery::Delivered)
        }
        Err(Fault::Source) => {
            remote.qps[qp].held_receive.hold(receive);
            Err(Status::LOCAL_PROTECTION)
        }
        Err(Fault::Target) => {
            responder::fail_receive(remote, qp, receive, Status::LOCAL_PROTECTION);
            Ok(Delivery::Dropped)
        }
    }
}
