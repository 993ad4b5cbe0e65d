//! The QP state machine, and what becomes of posted work along the way.

use anyhow::Result;
use pvrdma_driver::abi::{EventType, Mtu, QpAttrMask, QpAttributes, QpState, Status};
use pvrdma_driver::{Connection, Payload, RecvWr, SendWr, Transition, transition_to};

use crate::end::{End, expect_delivery, join, pair, usual};
use crate::expect_errno;

cases! {
    query_shows_what_was_set,
    states_cannot_be_skipped,
    required_attributes_are_required,
    foreign_attributes_are_refused,
    failed_modify_changes_nothing,
    every_state_leads_to_error_and_reset,
    rtr_receives_and_reports_establishment,
    error_flushes_both_queues_in_order,
    posts_in_error_are_flushed,
    reset_discards_work_in_silence,
    qp_is_reusable_after_an_error,
    destroy_leaves_other_completions_whole,
    drained_queue_holds_sends_but_receives [Drain],
}

fn query_shows_what_was_set(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = (a.qp(usual)?, b.qp(usual)?);
    a.expect_state(qa, QpState::RESET);
    let wanted = Connection {
        mtu: Mtu::BYTES_512,
        timeout: 17,
        retry_count: 5,
        rnr_retry: 3,
        min_rnr_timer: 9,
        max_rd_atomic: 4,
        ..a.route(b.address(), qb)
    };
    for transition in wanted.transitions() {
        a.modify_qp(qa, &transition)?;
        a.expect_state(qa, transition.attributes.qp_state);
    }
    let found = a.query_qp(qa)?;
    assert_eq!(
        (found.path.dgid, found.dest_qp_num),
        (b.address(), qb.number)
    );
    assert_eq!(
        (found.path_mtu, found.qp_access_flags),
        (wanted.mtu, wanted.access)
    );
    assert_eq!((found.timeout, found.retry_cnt), (17, 5));
    assert_eq!((found.rnr_retry, found.min_rnr_timer), (3, 9));
    assert_eq!((found.max_rd_atomic, found.max_dest_rd_atomic), (4, 4));
    assert!(found.sizes.max_send_wr >= 128 && found.sizes.max_recv_wr >= 128);
    Ok(())
}

/// Before each step from RESET to RTS, expects the refusal of whatever `wrong` makes of the steps
/// and the number of the next.
#[track_caller]
fn refuses(
    a: &mut End,
    b: &mut End,
    wrong: impl Fn(&[Transition; 3], usize) -> Vec<Transition>,
) -> Result<()> {
    let (qa, qb) = (a.qp(usual)?, b.qp(usual)?);
    let steps = a.route(b.address(), qb).transitions();
    for (next, step) in steps.iter().enumerate() {
        let before = a.query_qp(qa)?;
        for attempt in wrong(&steps, next) {
            let outcome = a.modify_qp(qa, &attempt);
            assert!(outcome.is_err(), "accepted {attempt:?}");
            // A host's own device chooses its errno, which varies with the kernel.
            if a.as_guest().is_some() {
                expect_errno(outcome, libc::EINVAL);
            }
            assert_eq!(a.query_qp(qa)?, before);
        }
        a.modify_qp(qa, step)?;
    }
    b.connect(qb, b.route(a.address(), qa))?;
    expect_delivery((a, qa), (b, qb))
}

fn states_cannot_be_skipped(a: &mut End, b: &mut End) -> Result<()> {
    let unreachable = [QpState::SQD, QpState::SQE].map(transition_to);
    refuses(a, b, |steps, next| {
        [&steps[next + 1..], &unreachable].concat()
    })
}

fn required_attributes_are_required(a: &mut End, b: &mut End) -> Result<()> {
    refuses(a, b, |steps, next| {
        let step = steps[next];
        let without = |bit| Transition {
            mask: step.mask - bit,
            ..step
        };
        (step.mask - QpAttrMask::STATE)
            .iter()
            .map(without)
            .collect()
    })
}

fn foreign_attributes_are_refused(a: &mut End, b: &mut End) -> Result<()> {
    refuses(a, b, |steps, next| {
        let step = steps[next];
        let misplaced = [
            QpAttrMask::SQ_PSN,
            QpAttrMask::TIMEOUT,
            QpAttrMask::DEST_QPN,
        ][next];
        let with = |bit| Transition {
            mask: step.mask | bit,
            ..step
        };
        vec![with(QpAttrMask::QKEY), with(misplaced)]
    })
}

fn failed_modify_changes_nothing(a: &mut End, b: &mut End) -> Result<()> {
    let spoilers: [&[fn(&mut QpAttributes)]; 3] = [
        &[|to| to.port_num = 2, |to| to.qp_state = QpState(7)],
        &[|to| to.path_mtu = Mtu(6), |to| to.path.sgid_index = 200],
        &[|to| to.timeout = 32, |to| to.max_rd_atomic = 255],
    ];
    refuses(a, b, |steps, next| {
        let spoil = |spoiler: &fn(&mut QpAttributes)| {
            let mut step = steps[next];
            spoiler(&mut step.attributes);
            step
        };
        spoilers[next].iter().map(spoil).collect()
    })
}

fn every_state_leads_to_error_and_reset(a: &mut End, _: &mut End) -> Result<()> {
    let qp = a.qp(usual)?;
    let steps = a.route(a.address(), qp).transitions();
    for count in 1..=steps.len() {
        for way in [&[QpState::RESET][..], &[QpState::ERR, QpState::RESET]] {
            a.apply(qp, &steps[..count])?;
            for &state in way {
                a.set_state(qp, state)?;
                a.expect_state(qp, state);
            }
        }
    }
    a.apply(qp, &steps)?;
    a.set_state(qp, QpState::ERR)?;
    expect_errno(a.set_state(qp, QpState::RTS), libc::EINVAL);
    Ok(())
}

fn rtr_receives_and_reports_establishment(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb, into) = (a.qp(usual)?, b.qp(usual)?, b.area(8)?);
    let [init, rtr, _] = b.route(a.address(), qa).transitions();
    b.modify_qp(qb, &init)?;
    b.receive(qb, into, 1)?;
    b.receive(qb, into, 2)?;
    b.modify_qp(qb, &rtr)?;
    a.connect(qa, a.route(b.address(), qb))?;
    for id in [1, 2] {
        a.run(qa, SendWr::send(Payload::EMPTY), Status::SUCCESS);
        b.succeeds(id);
    }
    b.expect_event(EventType::COMMUNICATION_ESTABLISHED, qb.handle);
    b.expect_no_event();
    Ok(())
}

fn error_flushes_both_queues_in_order(a: &mut End, b: &mut End) -> Result<()> {
    let receives = a.create_cq(16)?;
    let (qa, qb) = (a.qp(|config| config.receiving_on(receives))?, b.qp(usual)?);
    join((a, qa), (b, qb), usual)?;
    for id in 0..5 {
        // The peer posts no receive, so the sends stay pending.
        a.post(
            qa,
            SendWr::send(Payload::EMPTY).id(id).signalled(id % 2 == 0),
        )?;
        a.post_recvs(qa, &[RecvWr::new(Payload::EMPTY).id(10 + id)])?;
    }
    a.set_state(qa, QpState::ERR)?;
    for id in 0..5 {
        a.expect(id, Status::FLUSHED);
        a.expect_on(receives, 10 + id, Status::FLUSHED);
    }
    a.expect_no_completion();
    Ok(())
}

fn posts_in_error_are_flushed(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, _) = pair(a, b)?;
    a.set_state(qa, QpState::ERR)?;
    for _ in 0..3 {
        a.run(qa, SendWr::send(Payload::EMPTY).id(1), Status::FLUSHED);
        a.post_recvs(qa, &[RecvWr::new(Payload::EMPTY).id(2)])?;
        a.expect(2, Status::FLUSHED);
        a.expect_no_completion();
    }
    Ok(())
}

fn reset_discards_work_in_silence(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = pair(a, b)?;
    expect_delivery((a, qa), (b, qb))?;
    let stale = a.area(100)?;
    a.receive(qa, stale, 1)?;
    a.post(qa, SendWr::send(stale.sge(0, 8)).id(2))?;
    a.set_state(qa, QpState::RESET)?;
    b.set_state(qb, QpState::RESET)?;
    a.expect_no_completion();
    join((a, qa), (b, qb), usual)?;
    expect_delivery((a, qa), (b, qb))?;
    expect_delivery((b, qb), (a, qa))?;
    a.expect_untouched(stale);
    Ok(())
}

fn qp_is_reusable_after_an_error(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = pair(a, b)?;
    let beyond = SendWr::write(a.area(8)?.sge(0, 8), b.area(8)?.remote(1));
    for _ in 0..3 {
        a.run(qa, beyond, Status::REMOTE_ACCESS);
        a.set_state(qa, QpState::RESET)?;
        b.set_state(qb, QpState::RESET)?;
        join((a, qa), (b, qb), usual)?;
        expect_delivery((a, qa), (b, qb))?;
    }
    Ok(())
}

fn destroy_leaves_other_completions_whole(a: &mut End, b: &mut End) -> Result<()> {
    let (doomed, kept) = (pair(a, b)?, pair(a, b)?);
    for id in 0..4 {
        for (qa, qb) in [doomed, kept] {
            b.post_recvs(qb, &[RecvWr::new(Payload::EMPTY).id(id)])?;
            a.run(qa, SendWr::send(Payload::EMPTY), Status::SUCCESS);
        }
    }
    b.post_recvs(doomed.1, &[RecvWr::new(Payload::EMPTY)])?;
    b.destroy_qp(doomed.1)?;
    let mut survivors = Vec::new();
    while survivors.len() < 4 {
        // Whether the destroyed QP's earlier completions remain is up to the provider.
        let cqe = b.next_completion(b.cq);
        if cqe.qp_number == kept.1.number {
            survivors.push((cqe.wr_id, cqe.status));
        }
    }
    assert_eq!(survivors, [0, 1, 2, 3].map(|id| (id, Status::SUCCESS)));
    b.expect_no_completion();
    Ok(())
}

fn drained_queue_holds_sends_but_receives(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = pair(a, b)?;
    let mut drain = transition_to(QpState::SQD);
    drain.mask |= QpAttrMask::SQD_NOTIFY;
    drain.attributes.en_sqd_async_notify = 1;
    a.modify_qp(qa, &drain)?;
    a.expect_event(EventType::SQ_DRAINED, qa.handle);
    a.expect_state(qa, QpState::SQD);

    let ((from, bytes), into) = (a.source(8)?, b.area(8)?);
    a.post(qa, SendWr::write(from.sge(0, 8), into.remote(0)).id(1))?;
    expect_delivery((b, qb), (a, qa))?;
    a.expect_no_completion();
    b.expect_untouched(into);

    a.set_state(qa, QpState::RTS)?;
    a.succeeds(1);
    b.expect_bytes(into, &[(0, &bytes)]);
    Ok(())
}
