//! What `status` is told of QPs and CQs, on both layouts.

use std::time::{Duration, Instant};

use pvrdma_backend::Pace;
use pvrdma_device::{Ages, CqStatus, PeerQp, QpStatus, Queues};
use pvrdma_driver::abi::QpState;
use pvrdma_driver::{Connection, Qp, QpConfig, RecvWr, SendWr};
use pvrdma_testkit::world::World;

use crate::scene::{MOMENT, NOTHING, Scene, on_both_layouts};

const SECOND: Duration = Duration::from_secs(1);

/// Calls a function between slices.
struct Pauses<'a, F>(&'a World, F);

impl<F: FnMut()> Pace for Pauses<'_, F> {
    fn now(&self) -> Instant {
        self.0.now()
    }

    fn slice_ended(&mut self, _: Instant, is_last: bool) {
        if !is_last {
            self.1();
        }
    }
}

fn look(scene: &Scene, ages: &mut Ages) -> Option<Queues> {
    (scene.world.device(0)).inspect(ages, &mut Pauses(&scene.world, || ()))
}

fn qp(scene: &Scene, ages: &mut Ages, qp: Qp) -> QpStatus {
    let mut all = look(scene, ages).unwrap().qps.into_iter();
    all.find(|found| found.number == qp.number).unwrap()
}

fn cq(scene: &Scene, ages: &mut Ages) -> CqStatus {
    look(scene, ages).unwrap().cqs.remove(0)
}

#[track_caller]
fn expect_cause(cause: Option<String>, words: &str) {
    assert!(
        cause.as_ref().is_some_and(|cause| cause.contains(words)),
        "{cause:?}"
    );
}

#[test]
fn a_stalled_send_has_a_cause_and_ages_until_it_ends() -> pvrdma_driver::Result<()> {
    on_both_layouts(|scene| {
        let ages = &mut Ages::default();
        let sends = [false, true, true].map(|on| SendWr::send(NOTHING).signalled(on));
        scene.ours.guest.post_sends(scene.qp, sends)?;
        scene.post_receives(scene.qp, 2)?;
        scene.world.pass(MOMENT);
        (scene.world.device(0)).sample(ages, &mut Pauses(&scene.world, || ()));
        scene.world.pass(30 * SECOND);

        let stalled = qp(scene, ages, scene.qp);
        let peer = PeerQp {
            gid: scene.peer.gid.ip(),
            qp: scene.peer_qp.number,
        };
        assert_eq!(
            (&*stalled.kind, &*stalled.state, stalled.peer),
            ("rc", "rts", Some(peer))
        );
        assert_eq!(
            (stalled.sends, stalled.oldest_send_seconds),
            (3, Some(30.0))
        );
        expect_cause(stalled.likely_cause, "the peer has no receive posted");
        assert_eq!(cq(scene, ages).missing_cqes, 4);

        for (receives, left) in [(1, (2, Some(0.0))), (2, (0, None))] {
            let receives = vec![RecvWr::new(NOTHING); receives];
            scene.peer.guest.post_recvs(scene.peer_qp, receives)?;
            scene.drain()?;
            let moved = qp(scene, ages, scene.qp);
            assert_eq!((moved.sends, moved.oldest_send_seconds), left);
        }
        let idle = qp(scene, ages, scene.qp);
        assert!(idle.receives == 2 && idle.oldest_receive_seconds > Some(30.0));
        assert_eq!(idle.likely_cause, None);
        Ok(())
    })
}

#[test]
fn a_state_that_keeps_work_from_being_done_is_named() -> pvrdma_driver::Result<()> {
    on_both_layouts(|scene| {
        let (ages, connection) = (&mut Ages::default(), Connection::to(scene.peer.gid, 9));
        let unready = scene.lone_qp(&connection, 1)?;
        let empty = qp(scene, ages, unready);
        assert_eq!((empty.likely_cause, empty.peer), (None, None));
        scene.post_receives(unready, 1)?;
        expect_cause(qp(scene, ages, unready).likely_cause, "it is in INIT");

        scene.world.pass(SECOND);
        scene.ours.guest.set_qp_state(unready, QpState::RESET)?;
        (scene.ours.guest).apply(unready, &connection.transitions()[..1])?;
        scene.post_receives(unready, 1)?;
        assert_eq!(qp(scene, ages, unready).oldest_receive_seconds, Some(0.0));
        scene.ours.guest.set_qp_state(unready, QpState::ERR)?;
        expect_cause(qp(scene, ages, unready).likely_cause, "it is in ERR");

        scene.world.device(0).freeze();
        assert!(look(scene, ages).is_none());
        scene.world.device(0).thaw();
        Ok(())
    })
}

#[test]
fn a_cq_is_stalled_while_it_is_spun_on_or_left_unpolled() -> pvrdma_driver::Result<()> {
    on_both_layouts(|scene| {
        let ages = &mut Ages::default();
        scene.spin(2047)?;
        let quiet = cq(scene, ages);
        assert_eq!(
            (quiet.empty_polls, quiet.warnings, quiet.likely_cause),
            (2047, 0, None)
        );
        scene.spin(11)?;
        let spun = cq(scene, ages);
        assert_eq!((spun.empty_polls, spun.warnings), (2058, 1));
        expect_cause(spun.likely_cause, "spins on it, and nothing is posted");
        scene.post_receives(scene.qp, 2)?;
        expect_cause(cq(scene, ages).likely_cause, "the peer has not sent");

        (scene.peer.guest).post_send(scene.peer_qp, SendWr::send(NOTHING))?;
        scene.world.pass(MOMENT);
        let filled = cq(scene, ages);
        assert_eq!(
            (
                filled.missing_cqes,
                filled.unpolled_cqes,
                filled.likely_cause
            ),
            (1, 1, None)
        );
        scene.world.pass(SECOND);
        expect_cause(cq(scene, ages).likely_cause, "completions are not polled");
        scene.drain()?;
        assert_eq!(cq(scene, ages).likely_cause, None);
        Ok(())
    })
}

#[test]
fn the_guest_is_served_in_the_course_of_an_inspection() -> pvrdma_driver::Result<()> {
    on_both_layouts(|scene| {
        let (world, ours) = (&scene.world, &mut scene.ours);
        let config = QpConfig::rc(ours.cq).depth(1);
        let qps = (0..1000).map(|_| ours.guest.create_qp(ours.pd, &config));
        let mut qps = qps.collect::<Result<Vec<_>, _>>()?;
        // A command needs the device's lock.
        let destroy_one = || ours.guest.destroy_qp(qps.pop().unwrap()).unwrap();
        let queues =
            (world.device(0)).inspect(&mut Ages::default(), &mut Pauses(world, destroy_one));
        assert!(qps.len() < 960, "{} are left", qps.len());
        assert_eq!(queues.unwrap().qps.len(), qps.len() + 1);
        Ok(())
    })
}
