//! Work requests that are valid, or nearly so.

use pvrdma_driver::abi::{Access, FlushFlags, GSI_QKEY, MULTICAST_QPN, Opcode, Sge};
use pvrdma_driver::{FULL_ACCESS, Payload, RecvWr, Remote, SendWr};

use super::actor::{Actor, FAST_ZONE, LONG_MR};
use crate::commands::GROUP;
use crate::input::Input;
use crate::stage::Stage;

/// Around those from which copies are shared, streamed and cut into slices.
const LONG_LENGTHS: [usize; 4] = [20_000, 64 << 10, 70_001, 300_000];

/// Some bytes of one of the actor's regions, often at its end or just past it.
fn sge(input: &mut Input<'_>, actor: &Actor, len: usize) -> Option<Sge> {
    let (mr, size) = match &actor.fast {
        _ if len > FAST_ZONE.len() => (actor.long?, LONG_MR),
        Some(fast) if input.one_in(8) => (fast.mr, FAST_ZONE.len()),
        _ if !actor.windows.is_empty() && input.one_in(3) => {
            let (window, len) = input.pick(&actor.windows);
            (window.0, len)
        }
        _ => input
            .pick_if_any(&actor.grants)
            .map(|grant| (grant.mr, grant.len))?,
    };
    let last = size.saturating_sub(len);
    let (within, end) = (
        input.below(last + 1) & !7,
        last + usize::from(input.one_in(4)),
    );
    let mut sge = mr.sge(input.pick(&[within, within, 0, end]), len);
    input.rarely_spoil(&mut sge);
    Some(sge)
}

fn sges(input: &mut Input<'_>, actor: &Actor, lengths: &[usize]) -> Option<Vec<Sge>> {
    let count = input.pick(&[1, 1, 1, 2, 0]);
    let is_long = actor.long.is_some() && input.one_in(2);
    let lengths = if is_long { &LONG_LENGTHS } else { lengths };
    (0..count)
        .map(|_| {
            let len = input.pick(lengths);
            sge(input, actor, len)
        })
        .collect()
}

fn offer(actor: &mut Actor, sges: &[Sge]) {
    actor.offered.extend(sges.iter().map(|sge| sge.lkey >> 8));
}

pub fn post_receive(input: &mut Input<'_>, actor: &mut Actor) -> Option<()> {
    let sges = sges(input, actor, &[6000, 6000, 300, 0])?;
    offer(actor, &sges);
    let mut receive = RecvWr::new(&sges[..]);
    if input.one_in(16) {
        // Slots keep the SGEs of earlier receives, which were offered too.
        receive.header.num_sge = input.instead_of(1);
    }
    let guest = &mut actor.node.guest;
    match input.pick_if_any(&actor.srqs) {
        Some(srq) if input.one_in(3) => guest.post_srq_recvs(srq, [receive]).ok(),
        _ => guest
            .post_recv(input.pick_if_any(&actor.qps)?.0, receive)
            .ok(),
    }
}

fn bind(input: &mut Input<'_>, actor: &mut Actor) -> Option<SendWr<'static>> {
    let (grant, index) = (
        input.pick_if_any(&actor.grants)?,
        input.below(actor.windows.len()),
    );
    let (window, len) = &mut actor.windows[index];
    let start = input.below(grant.len);
    *len = input.pick(&[grant.len - start, grant.len - start, grant.len, 0]);
    let access = input.pick(&[
        FULL_ACCESS,
        FULL_ACCESS | Access::ZERO_BASED,
        Access::REMOTE_READ,
    ]);
    let operands = window.aim_at(grant.mr, start as u64..(start + *len) as u64, access);
    window.0.lkey = window.0.rkey;
    Some(SendWr::bind(operands))
}

pub fn post_send(
    input: &mut Input<'_>,
    stage: &Stage,
    actor: &mut Actor,
    peer: &Actor,
) -> Option<()> {
    let (qp, kind) = input.pick_if_any(&actor.qps)?;
    let sges = sges(input, actor, &[8, 8, 200, 5000, 0])?;
    let len = sges.iter().map(|sge| sge.length as usize).sum();
    let target = match input.below(16) {
        1 => stage.mr.sge(0, len),
        2 => sge(input, actor, len)?,
        _ => sge(input, peer, len)?,
    };
    let remote = Remote {
        address: target.addr,
        rkey: target.lkey,
    };
    let payload = match input.one_in(8) {
        true => Payload::Inline(input.bytes(20)),
        false => Payload::List(&sges),
    };
    let mut request = match input.below(19) {
        0..=4 if !kind.is_connected() => {
            SendWr::send(payload).to(actor.node.pd.address_of(GROUP), MULTICAST_QPN, GSI_QKEY)
        }
        _ if !kind.is_connected() => {
            let (gid, to) = match input.below(8) {
                1 => (stage.bystander.gid, stage.qp),
                2 => (actor.node.gid, qp),
                _ => (peer.node.gid, input.pick_if_any(&peer.qps)?.0),
            };
            SendWr::send(payload).to(actor.node.pd.address_of(gid), to.number, GSI_QKEY)
        }
        0..=2 => SendWr::write(payload, remote),
        3 | 4 => SendWr::read(payload, remote),
        5 => SendWr::fetch_add(*sges.first()?, remote, 1),
        6 => SendWr::compare_swap(*sges.first()?, remote, input.any(), 1),
        7 if input.one_in(2) => SendWr::send(payload).invalidating(peer.fast.as_ref()?.mr.rkey),
        7 => SendWr::local_invalidate(actor.fast.as_ref()?.mr.rkey),
        8 | 9 if actor.fast.is_some() => {
            let (fast, buffer) = (actor.fast.as_mut()?, &actor.memory.buffer);
            SendWr::fast_register(
                actor
                    .node
                    .guest
                    .map_fast_mr(fast, buffer, FAST_ZONE, FULL_ACCESS)
                    .ok()?,
            )
        }
        14 => SendWr::atomic_write(remote, input.any()),
        15 => SendWr::flush(
            remote,
            target.length,
            input.any::<FlushFlags>() & FlushFlags::all(),
        ),
        16 | 17 if !actor.windows.is_empty() => bind(input, actor)?,
        18 if input.one_in(2) => {
            SendWr::send(payload).invalidating(input.pick_if_any(&peer.windows)?.0.0.rkey)
        }
        18 => SendWr::local_invalidate(input.pick_if_any(&actor.windows)?.0.0.rkey),
        _ => SendWr::send(payload),
    };
    request = match input.below(8) {
        1 => request.with_immediate(1),
        2 => request.solicited(),
        3 => request.unsignalled(),
        _ => request,
    };
    let before = request.header;
    input.rarely_spoil(&mut request.header);
    let opcode = request.header.opcode;
    if request.header != before {
        // It may now reach the SGEs of an earlier request, or another page directory.
        actor.has_scribbled = true;
    } else if matches!(
        opcode,
        Opcode::READ | Opcode::FETCH_ADD | Opcode::COMPARE_SWAP
    ) {
        offer(actor, &sges);
        actor.has_scribbled |= matches!(payload, Payload::Inline(_));
    }
    let count = if input.one_in(16) { 40 } else { 1 };
    let requests = std::iter::repeat_n(request, count);
    actor.node.guest.post_sends(qp, requests).ok()
}
