//! Which work completes, and in what order its effects appear.

use std::sync::atomic::{Ordering, fence};
use std::time::Instant;

use anyhow::Result;
use pvrdma_driver::abi::Status;
use pvrdma_driver::{Payload, Placement, QpConfig, RecvWr, SendWr, TIMEOUT};

use super::operation::Operation;
use crate::end::{End, PAGE, pair, pair_with, usual};

cases! {
    completions_follow_the_order_of_posting,
    unsignalled_work_is_done_in_silence,
    one_signal_frees_a_whole_queue,
    signal_all_overrides_the_flag,
    fence_waits_for_a_read,
    write_lands_before_a_later_send_arrives,
    send_completes_before_its_answer_arrives [LocalOrdering],
    last_byte_lands_last [Device, LocalOrdering],
}

fn completions_follow_the_order_of_posting(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = pair(a, b)?;
    let (local, remote) = (a.area(64 * PAGE)?, b.area(64 * PAGE)?);
    // A long request first, which the short ones must not overtake.
    let mut requests = vec![SendWr::read(local.sge(0, local.len), remote.remote(0))];
    for (id, operation) in (1..).zip(Operation::ALL) {
        requests.push(operation.request(local.sge(0, 8), remote.remote(0)).id(id));
        b.receive(qb, remote, id)?;
    }
    a.post_sends(qa, &requests)?;
    a.succeeds(0);
    for (id, operation) in (1..).zip(Operation::ALL) {
        assert_eq!(a.succeeds(id).opcode, operation.completes_as());
    }
    for (id, opcode) in (1..).zip(Operation::ALL.into_iter().filter_map(Operation::arrives_as)) {
        assert_eq!(b.succeeds(id).opcode, opcode);
    }
    Ok(())
}

fn unsignalled_work_is_done_in_silence(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = pair(a, b)?;
    let ((from, bytes), into) = (a.source(100)?, b.area(200)?);
    b.receive(qb, into, 1)?;
    let write = SendWr::write(from.sge(0, 100), into.remote(100));
    let send = SendWr::send(from.sge(0, 100));
    a.post_sends(qa, &[write.unsignalled(), send.unsignalled()])?;
    b.succeeds(1);
    b.expect_bytes(into, &[(0, &bytes), (100, &bytes)]);
    a.expect_no_completion();
    Ok(())
}

fn one_signal_frees_a_whole_queue(a: &mut End, b: &mut End) -> Result<()> {
    const DEPTH: usize = 64;
    let (qa, _) = pair_with(a, b, |config| config.depth(DEPTH as u32), usual)?;
    let ((from, bytes), into) = (a.source(5 * DEPTH)?, b.area(5 * DEPTH)?);
    for n in 0..from.len {
        let last = n % DEPTH == DEPTH - 1;
        let write = SendWr::write(from.sge(n, 1), into.remote(n));
        a.post(qa, write.id(n as u64).signalled(last))?;
        if last {
            a.succeeds(n as u64);
        }
    }
    b.expect_bytes(into, &[(0, &bytes)]);
    a.expect_no_completion();
    Ok(())
}

fn signal_all_overrides_the_flag(a: &mut End, b: &mut End) -> Result<()> {
    let signal_all = |config| QpConfig {
        signal_all: true,
        ..config
    };
    let (qa, _) = pair_with(a, b, signal_all, usual)?;
    let write = SendWr::write(a.area(8)?.sge(0, 8), b.area(8)?.remote(0));
    a.run(qa, write.unsignalled(), Status::SUCCESS);
    Ok(())
}

fn fence_waits_for_a_read(a: &mut End, b: &mut End) -> Result<()> {
    const SIZE: usize = 64 * PAGE;
    let (qa, _) = pair(a, b)?;
    let ((origin, bytes), relay, copy) = (b.source(SIZE)?, a.area(SIZE)?, b.area(SIZE)?);
    let read = SendWr::read(relay.sge(0, SIZE), origin.remote(0));
    let write = SendWr::write(relay.sge(0, SIZE), copy.remote(0));
    a.post_sends(qa, &[read.unsignalled(), write.fenced()])?;
    a.succeeds(0);
    b.expect_bytes(copy, &[(0, &bytes)]);
    Ok(())
}

fn write_lands_before_a_later_send_arrives(a: &mut End, b: &mut End) -> Result<()> {
    const SIZE: usize = 256 * PAGE;
    let (qa, qb) = pair(a, b)?;
    let ((from, bytes), into) = (a.source(SIZE)?, b.area(SIZE)?);
    b.post_recvs(qb, &[RecvWr::new(Payload::EMPTY)])?;
    let write = SendWr::write(from.sge(0, SIZE), into.remote(0));
    a.post_sends(qa, &[write, SendWr::send(Payload::EMPTY)])?;
    b.succeeds(0);
    b.expect_bytes(into, &[(0, &bytes)]);
    Ok(())
}

fn send_completes_before_its_answer_arrives(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = pair(a, b)?;
    let (receive, send) = (RecvWr::new(Payload::EMPTY), SendWr::send(Payload::EMPTY));
    for _ in 0..500 {
        a.post_recvs(qa, &[receive.id(2)])?;
        b.post_recvs(qb, &[receive])?;
        a.post(qa, send.id(1))?;
        b.succeeds(0);
        b.run(qb, send, Status::SUCCESS);
        a.succeeds(1);
        a.succeeds(2);
    }
    Ok(())
}

/// Adjacent pages make one long copy, which gives the watcher time to catch a wrong order.
fn last_byte_lands_last(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, _) = pair(a, b)?;
    let (sender, watcher) = (a.node(), b.node());
    for size in [PAGE + 1, 8 * PAGE, 64 * PAGE - 1] {
        let (from, from_mr) = sender.registered(size, Placement::Adjacent)?;
        let (into, into_mr) = watcher.registered(size, Placement::Adjacent)?;
        let write = SendWr::write(from_mr.sge(0, size), into_mr.remote(0));
        let span = watcher.guest.ram().span(into.physical(0), size as u64)?;
        let byte_at = |offset| {
            let mut byte = [0];
            span.read_payload(offset, &mut byte).map(|()| byte[0])
        };
        for round in 1..=100 {
            sender.guest.write(&from, 0, &vec![round; size])?;
            sender.guest.post_send(qa, write)?;
            let start = Instant::now();
            while byte_at(size - 1)? != round {
                assert!(start.elapsed() < TIMEOUT, "the write never landed");
            }
            fence(Ordering::Acquire);
            for offset in [size - 2, size - PAGE, size / 2, 0] {
                assert_eq!(byte_at(offset)?, round, "byte {offset} of {size} is late");
            }
            let status = sender.guest.wait_completion(sender.cq)?.status;
            assert_eq!(status, Status::SUCCESS);
        }
    }
    Ok(())
}
