//! Datagrams, on UD QPs and QP1. A sender never learns whether one arrived.

use std::time::{Duration, Instant};

use pvrdma_ring::Span;
use pvrdma_ring::abi::{CqeFlags, DatagramOperands, GRH_SIZE, GSI_QKEY, Gid, QpType, Status};

use super::copy::{Fault, copy};
use super::ends::Ends;
use super::header::{network_header, packet_type};
use super::requester::{Requester, Step};
use super::responder;
use super::routes::Routes;
use crate::objects::Stall;
use crate::work::{Checked, RecvWork};
use crate::{Objects, Progress, Turn};

const MAX_BYTES: u32 = 4096;
/// Every management datagram has this size.
const MAD_BYTES: u64 = 256;
/// A Q_Key with this bit stands for the sending QP's own.
const OWN_QKEY: u32 = 1 << 31;
/// A lost connection request costs its sender seconds, and we can outrun any guest's connection
/// manager, so QP1 senders wait this long for a receive.
const MANAGER_PATIENCE: Duration = Duration::from_secs(1);

enum Delivery {
    Delivered,
    Dropped,
    Wait(Instant),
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
    routes.look_up(operands.address.dgid);
    let source = objects.gid(operands.address.gid_index);
    let delivery = match source.filter(|&source| routes.owns(source)) {
        Some(source) => Ends::with(objects, routes.route(), |ends| {
            deliver(requester, ends, source, &operands, receive, turn)
        }),
        None => Some(Ok(Delivery::Dropped)),
    };
    Ok(match delivery.transpose()? {
        None => Step::Again,
        Some(Delivery::Wait(until)) => requester.stall(Stall::NoReceive, until),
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

/// The handle of the QP that accepts this datagram, and whether it is QP1.
fn find_responder(
    requester: &Requester,
    ends: &Ends<'_>,
    operands: &DatagramOperands,
) -> Option<(u32, bool)> {
    if !ends.is_reachable() || ends.remote().frozen {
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
        QpType::UD => qkey == qp.attributes.qkey,
        // Anything longer would fail the receive, and with it the guest's connection manager.
        QpType::GSI => qkey == GSI_QKEY && requester.work.bytes() <= MAD_BYTES,
        _ => false,
    };
    accepts.then_some((handle, qp.kind == QpType::GSI))
}

fn deliver(
    requester: &mut Requester,
    ends: &mut Ends<'_>,
    source: Gid,
    operands: &DatagramOperands,
    receive: &mut RecvWork,
    turn: &Turn,
) -> Checked<Delivery> {
    let Some((qp, is_manager)) = find_responder(requester, ends, operands) else {
        return Ok(Delivery::Dropped);
    };
    let waits = is_manager && !ends.remote().qps[qp].deaf;
    let waiter = (waits && turn.last_look).then(|| (ends.local.mailbox.clone(), requester.qp));
    let remote = ends.remote_mut();
    match responder::take_receive(remote, qp, receive, waiter) {
        Ok(true) => remote.qps[qp].deaf = false,
        Ok(false) if waits => {
            let until = requester.retries.backlogged(turn.now, MANAGER_PATIENCE);
            remote.qps[qp].deaf = until.is_none();
            return Ok(until.map_or(Delivery::Dropped, Delivery::Wait));
        }
        Ok(false) | Err(_) => return Ok(Delivery::Dropped),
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

    let src_qp = ends.local.qps[requester.qp].number;
    let remote = ends.remote_mut();
    match copied {
        Ok(()) => {
            let mut cqe = responder::completion(receive.wr_id, &work.header, src_qp, total);
            cqe.wc_flags |= CqeFlags::GRH;
            // The connection manager would take it for the service level of its answer.
            if !is_manager {
                cqe.sl = packet_type(&header);
            }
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
