//! Arming a CQ, and being woken.

use std::collections::HashSet;

use anyhow::Result;
use pvrdma_driver::abi::{QpState, Status};
use pvrdma_driver::{Cq, Payload, Qp, RecvWr, SendWr};

use crate::end::{End, join, pair, usual};

cases! {
    one_notification_for_each_arming,
    solicited_only_ignores_other_messages,
    solicited_only_wakes_on_an_error,
    arming_widens_but_never_narrows,
    send_and_receive_cqs_each_wake_their_waiter,
    no_wake_up_is_lost_between_poll_and_arm,
    many_cqs_fire_at_once,
}

/// Sends an empty message, and waits until both ends have its completion.
fn message(a: &mut End, b: &mut End, (qa, qb): (Qp, Qp), solicited: bool) -> Result<()> {
    let send = SendWr::send(Payload::EMPTY);
    b.post_recvs(qb, &[RecvWr::new(Payload::EMPTY)])?;
    a.run(
        qa,
        if solicited { send.solicited() } else { send },
        Status::SUCCESS,
    );
    b.succeeds(0);
    Ok(())
}

/// Like [`message`], but asleep until the receiver's CQ fires.
#[track_caller]
fn waking_message(a: &mut End, b: &mut End, qps: (Qp, Qp), solicited: bool) -> Result<()> {
    message(a, b, qps, solicited)?;
    assert_eq!(b.expect_notification(), b.cq);
    Ok(())
}

fn one_notification_for_each_arming(a: &mut End, b: &mut End) -> Result<()> {
    let (qps, cq) = (pair(a, b)?, b.cq);
    for _ in 0..2 {
        message(a, b, qps, true)?;
        b.expect_no_notification();
        b.arm(cq, false)?;
        b.arm(cq, false)?;
        b.expect_no_notification();
        waking_message(a, b, qps, false)?;
    }
    Ok(())
}

fn solicited_only_ignores_other_messages(a: &mut End, b: &mut End) -> Result<()> {
    let (qps, sender_cq, cq) = (pair(a, b)?, a.cq, b.cq);
    a.arm(sender_cq, true)?;
    b.arm(cq, true)?;
    message(a, b, qps, false)?;
    b.expect_no_notification();
    waking_message(a, b, qps, true)?;
    a.expect_no_notification();
    Ok(())
}

fn solicited_only_wakes_on_an_error(a: &mut End, b: &mut End) -> Result<()> {
    let ((qa, _), cq) = (pair(a, b)?, a.cq);
    a.post_recvs(qa, &[RecvWr::new(Payload::EMPTY)])?;
    a.arm(cq, true)?;
    a.set_state(qa, QpState::ERR)?;
    assert_eq!(a.expect_notification(), cq);
    a.expect(0, Status::FLUSHED);
    Ok(())
}

fn arming_widens_but_never_narrows(a: &mut End, b: &mut End) -> Result<()> {
    let (qps, cq) = (pair(a, b)?, b.cq);
    for solicited_first in [true, false] {
        b.arm(cq, solicited_first)?;
        b.arm(cq, !solicited_first)?;
        waking_message(a, b, qps, false)?;
    }
    Ok(())
}

fn send_and_receive_cqs_each_wake_their_waiter(a: &mut End, b: &mut End) -> Result<()> {
    let (sends, receives) = (a.cq, a.create_cq(16)?);
    let (qa, qb) = (a.qp(|config| config.receiving_on(receives))?, b.qp(usual)?);
    join((a, qa), (b, qb), usual)?;
    for _ in 0..50 {
        a.arm(sends, false)?;
        a.arm(receives, false)?;
        a.post_recvs(qa, &[RecvWr::new(Payload::EMPTY).id(1)])?;
        b.post_recvs(qb, &[RecvWr::new(Payload::EMPTY)])?;
        a.post(qa, SendWr::send(Payload::EMPTY).id(2))?;
        b.post(qb, SendWr::send(Payload::EMPTY))?;
        let fired = HashSet::from([a.expect_notification(), a.expect_notification()]);
        assert_eq!(fired, HashSet::from([sends, receives]));
        // A notification promises that the completion is there already.
        assert_eq!(a.poll(receives)?.map(|cqe| cqe.wr_id), Some(1));
        assert_eq!(a.poll(sends)?.map(|cqe| cqe.wr_id), Some(2));
        b.expect_all(&[(0, Status::SUCCESS); 2]);
    }
    Ok(())
}

fn no_wake_up_is_lost_between_poll_and_arm(a: &mut End, b: &mut End) -> Result<()> {
    let ((qa, _), cq) = (pair(a, b)?, a.cq);
    let write = SendWr::write(a.area(8)?.sge(0, 8), b.area(8)?.remote(0));
    for round in 0..2000 {
        a.post(qa, write.id(round))?;
        // Slides the arming across the moment of completion.
        (0..round % 500).for_each(|_| std::hint::spin_loop());
        let cqe = loop {
            a.arm(cq, false)?;
            match a.poll(cq)? {
                Some(cqe) => break cqe,
                None => assert_eq!(a.expect_notification(), cq),
            }
        };
        assert_eq!((cqe.wr_id, cqe.status), (round, Status::SUCCESS));
        // Left-over notifications would make up for a lost one.
        while a.next_notification(Default::default())?.is_some() {}
    }
    Ok(())
}

/// More notifications than the guest has event buffers for.
fn many_cqs_fire_at_once(a: &mut End, _: &mut End) -> Result<()> {
    let mut armed = HashSet::<Cq>::new();
    for _ in 0..300 {
        let cq = a.create_cq(1)?;
        let qp = a.qp(|config| config.depth(1).receiving_on(cq))?;
        let [init, ..] = a.route(a.address(), qp).transitions();
        a.modify_qp(qp, &init)?;
        a.post_recvs(qp, &[RecvWr::new(Payload::EMPTY)])?;
        a.arm(cq, false)?;
        a.set_state(qp, QpState::ERR)?;
        armed.insert(cq);
    }
    while !armed.is_empty() {
        assert!(armed.remove(&a.expect_notification()));
    }
    Ok(())
}
