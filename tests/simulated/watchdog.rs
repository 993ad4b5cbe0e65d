//! The watchdog's exact counts, on both layouts.

use std::time::Duration;

use pvrdma_device::Tuning;
use pvrdma_driver::abi::{QpState, QpType, Status};
use pvrdma_driver::{
    Connection, Layout, Node, Placement, QpConfig, RecvWr, Result, SendWr, numbered_gid,
};

use crate::scene::{LONG_WHILE, MOMENT, NOTHING, Scene, on_both_layouts};

const HOUR: Duration = Duration::from_secs(3600);
const QUIET_TIME: Duration = Duration::from_millis(100);

#[test]
fn poll_2047_is_silent_and_poll_2048_warns() -> Result<()> {
    on_both_layouts(|scene| {
        assert_eq!(scene.spin(2047)?, [""; 0]);
        let cq = scene.ours.cq.handle;
        let line = format!(
            "CQ {cq}: 2048 consecutive empty polls, 0 missing CQEs; likely cause: nothing is posted"
        );
        assert_eq!(scene.spin(1)?, [line]);
        Ok(())
    })
}

#[test]
fn a_warning_and_a_completion_each_restart_the_count() -> Result<()> {
    on_both_layouts(|scene| {
        scene.post_receives(scene.qp, 1)?;
        assert_eq!(scene.diagnosis()?, "1 missing CQEs");
        scene.world.pass(LONG_WHILE);
        assert_eq!(scene.spin(2047)?, [""; 0]);
        scene.peer_sends(1)?;
        assert_eq!(scene.spin(2047)?, [""; 0]);
        assert_eq!(scene.spin(1)?.len(), 1);
        Ok(())
    })
}

#[test]
fn five_receives_posted_and_two_completed_leave_three_missing() -> Result<()> {
    on_both_layouts(|scene| {
        scene.post_receives(scene.qp, 5)?;
        scene.peer_sends(2)?;
        assert_eq!(scene.diagnosis()?, "3 missing CQEs");
        Ok(())
    })
}

#[test]
fn unsignalled_sends_owe_nothing() -> Result<()> {
    on_both_layouts(|scene| {
        let sends = [false, true, false, false, true].map(|on| SendWr::send(NOTHING).signalled(on));
        scene.ours.guest.post_sends(scene.qp, sends)?;
        let cause = format!(
            "likely cause: QP {} cannot send: the peer has no receive posted",
            scene.qp.number
        );
        assert_eq!(scene.diagnosis()?, format!("2 missing CQEs; {cause}"));
        scene
            .peer
            .guest
            .post_recvs(scene.peer_qp, [RecvWr::new(NOTHING); 3])?;
        assert_eq!(scene.drain()?, [Status::SUCCESS]);
        assert_eq!(scene.diagnosis()?, format!("1 missing CQEs; {cause}"));
        Ok(())
    })
}

#[test]
fn flushes_resets_and_destruction_keep_the_count_true() -> Result<()> {
    on_both_layouts(|scene| {
        let (reset, _) = scene.ours.pair_with(&mut scene.peer, |config| config)?;
        let (destroyed, _) = scene.ours.pair_with(&mut scene.peer, |config| config)?;
        for (qp, count) in [(scene.qp, 1), (reset, 2), (destroyed, 4)] {
            scene.post_receives(qp, count)?;
        }
        assert_eq!(scene.diagnosis()?, "7 missing CQEs");
        scene.ours.guest.set_qp_state(scene.qp, QpState::ERR)?;
        assert_eq!(scene.drain()?, [Status::FLUSHED]);
        assert_eq!(scene.diagnosis()?, "6 missing CQEs");
        scene.ours.guest.set_qp_state(reset, QpState::RESET)?;
        scene.world.pass(HOUR);
        assert_eq!(scene.diagnosis()?, "4 missing CQEs");
        scene.ours.guest.destroy_qp(destroyed)?;
        assert_eq!(
            scene.diagnosis()?,
            "0 missing CQEs; likely cause: nothing is posted"
        );
        Ok(())
    })
}

#[test]
fn the_receives_of_an_srq_are_reported_apart_and_once() -> Result<()> {
    on_both_layouts(|scene| {
        let Node { guest, pd, cq, .. } = &mut scene.ours;
        let srq = guest.create_srq(*pd, 8, 1)?;
        for _ in 0..2 {
            let qp = guest.create_qp(*pd, &QpConfig::rc(*cq).sharing(srq))?;
            guest.connect_qp(qp, &Connection::to(scene.peer.gid, 9))?;
        }
        guest.post_srq_recvs(srq, [RecvWr::new(NOTHING); 6])?;
        assert_eq!(
            scene.diagnosis()?,
            "0 missing CQEs, 6 receives waiting in SRQs"
        );
        Ok(())
    })
}

#[test]
fn an_unowned_address_and_an_unready_qp_are_named() -> Result<()> {
    on_both_layouts(|scene| {
        let nowhere = Connection {
            timeout: 25,
            ..Connection::to(numbered_gid(8), 9)
        };
        let unready = scene.lone_qp(&nowhere, 1)?;
        scene.post_receives(unready, 1)?;
        let cause = format!("QP {} is not ready (it is in INIT)", unready.number);
        assert_eq!(
            scene.diagnosis()?,
            format!("1 missing CQEs; likely cause: {cause}")
        );

        let lost = scene.lone_qp(&nowhere, 3)?;
        let (_, mr) = scene.ours.registered(64, Placement::Adjacent)?;
        scene
            .ours
            .guest
            .post_send(lost, SendWr::send(mr.sge(0, 64)))?;
        let cause = format!(
            "QP {} cannot send: nobody owns the destination address 198.18.0.9",
            lost.number
        );
        assert_eq!(
            scene.diagnosis()?,
            format!("2 missing CQEs; likely cause: {cause}")
        );
        Ok(())
    })
}

#[test]
fn repeats_are_limited_and_counted() -> Result<()> {
    on_both_layouts(|scene| {
        let lines = [(); 4].map(|()| scene.spin(2048).unwrap().len());
        assert_eq!(lines, [1, 0, 0, 0]);
        assert!(
            scene
                .diagnosis()?
                .ends_with("(3 more warnings for this CQ were not logged)")
        );
        assert_eq!(scene.world.device(0).status().counters.watchdog_warnings, 5);
        Ok(())
    })
}

#[test]
fn a_server_that_waits_for_clients_gets_ever_fewer_lines_until_it_has_a_fault() -> Result<()> {
    on_both_layouts(|scene| {
        scene.post_receives(scene.qp, 1)?;
        let (start, mut lines) = (scene.world.now(), Vec::new());
        for _ in 0..900 {
            let time = (scene.world.now() - start).as_secs();
            lines.extend(scene.spin(2048)?.iter().map(|_| time));
            scene.world.pass(Duration::from_secs(9));
        }
        assert_eq!(lines, [0, 10, 30, 110, 430, 1710, 5310, 8910]);
        assert_eq!(
            scene.world.device(0).status().counters.watchdog_warnings,
            900
        );

        scene
            .ours
            .guest
            .post_send(scene.qp, SendWr::send(NOTHING))?;
        for _ in 0..2 {
            assert!(
                scene
                    .diagnosis()?
                    .contains("the peer has no receive posted")
            );
        }
        Ok(())
    })
}

#[test]
fn the_fast_path_needs_100_ms_without_a_completion() -> Result<()> {
    let mut scene = Scene::new(Layout::Stamped, Tuning::default())?;
    scene.post_receives(scene.qp, 20)?;
    for _ in 0..20 {
        scene.poll_in_vain(5000)?;
        scene.world.pass(QUIET_TIME - 2 * MOMENT);
        scene.peer_sends(1)?;
    }
    scene.world.pass(LONG_WHILE);
    assert_eq!(scene.world.warnings(0), [""; 0]);
    // One doorbell served all that spinning.
    assert_eq!(scene.world.device(0).status().counters.wakeups, 1);

    scene.poll_in_vain(2048)?;
    scene.world.pass(QUIET_TIME - MOMENT);
    assert_eq!(scene.world.warnings(0), [""; 0]);
    scene.world.pass(MOMENT);
    assert_eq!(scene.world.warnings(0).len(), 1);
    Ok(())
}

#[test]
fn the_threshold_can_be_changed_or_turned_off() -> Result<()> {
    for layout in [Layout::Stamped, Layout::Stock] {
        let scene = |empty_poll_warn| {
            Scene::new(
                layout,
                Tuning {
                    empty_poll_warn,
                    ..Tuning::default()
                },
            )
        };
        assert_eq!(scene(0)?.spin(10_000)?, [""; 0]);
        let mut eager = scene(5)?;
        assert_eq!([eager.spin(4)?.len(), eager.spin(1)?.len()], [0, 1]);
    }
    Ok(())
}

#[test]
fn resized_queues_are_still_watched_and_counted() -> Result<()> {
    let mut scene = Scene::new(Layout::Stamped, Tuning::default())?;
    let (guest, pd, cq) = (&mut scene.ours.guest, scene.ours.pd, scene.ours.cq);
    let (srq, config) = (guest.create_srq(pd, 4, 1)?, QpConfig::new(QpType::UC, cq));
    let qp = guest.create_qp(pd, &config.sharing(srq))?;
    guest.apply(
        qp,
        &Connection::to(scene.peer.gid, 2).unreliable_transitions(),
    )?;
    guest.post_srq_recvs(srq, [RecvWr::new(NOTHING); 3])?;
    scene.post_receives(scene.qp, 2)?;
    assert_eq!(scene.spin(2047)?, [""; 0]);

    scene.ours.guest.resize_cq(cq, 16)?;
    scene.ours.guest.resize_srq(srq, 64)?;
    let line = format!(
        "CQ {}: 2048 consecutive empty polls, 2 missing CQEs, 3 receives waiting in SRQs",
        cq.handle
    );
    assert_eq!(scene.spin(1)?, [line]);
    Ok(())
}
