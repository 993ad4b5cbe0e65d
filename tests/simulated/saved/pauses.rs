//! How long peers wait for a guest that is paused or on its way back, and what a snapshot may do.

use std::time::Duration;

use anyhow::Result;
use pvrdma_device::{Resumed, Tuning};
use pvrdma_driver::abi::Status;
use pvrdma_driver::abi::command::MrKind;
use pvrdma_driver::{Placement, RecvWr, SendWr};

use super::{scene, successes};
use crate::scene::{MOMENT, NOTHING};

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn a_paused_peer_is_awaited_up_to_the_limit() -> Result<()> {
    let (mut scene, limit) = (scene()?, Tuning::default().pause_limit);
    scene
        .peer
        .guest
        .post_recvs(scene.peer_qp, [RecvWr::new(NOTHING); 2])?;
    for (pause, status) in [
        (limit, Status::SUCCESS),
        (limit + SECOND, Status::RETRIES_EXCEEDED),
    ] {
        scene.peer.guest.pause()?;
        scene
            .ours
            .guest
            .post_send(scene.qp, SendWr::send(NOTHING))?;
        scene.world.pass(pause);
        scene.peer.guest.resume()?;
        scene.world.pass(SECOND);
        assert_eq!(scene.drain()?, [status]);
    }
    Ok(())
}

#[test]
fn a_guests_own_pause_does_not_use_up_its_retries() -> Result<()> {
    let mut scene = scene()?;
    scene
        .peer
        .guest
        .post_recv(scene.peer_qp, RecvWr::new(NOTHING))?;
    scene.peer.guest.set_link(false)?;
    scene
        .ours
        .guest
        .post_send(scene.qp, SendWr::send(NOTHING))?;
    scene.world.pass(MOMENT);
    scene.ours.guest.pause()?;
    scene.world.pass(5 * SECOND);
    scene.ours.guest.resume()?;
    scene.world.pass(MOMENT);
    scene.peer.guest.set_link(true)?;
    scene.world.pass(SECOND);
    assert_eq!(scene.drain()?, [Status::SUCCESS]);
    Ok(())
}

#[test]
fn a_restored_guest_waits_as_long_for_a_peer_that_is_not_back_yet() -> Result<()> {
    let limit = Tuning::default().pause_limit;
    for (absence, status) in [
        (limit - SECOND, Status::SUCCESS),
        (limit + SECOND, Status::RETRIES_EXCEEDED),
    ] {
        let mut scene = scene()?;
        scene
            .peer
            .guest
            .post_recv(scene.peer_qp, RecvWr::new(NOTHING))?;
        let root = scene.world.unplug(1);
        scene.world.restart(0);
        scene
            .ours
            .guest
            .post_send(scene.qp, SendWr::send(NOTHING))?;
        scene.world.pass(absence);
        scene.world.replug(1, root);
        scene.world.pass(SECOND);
        assert_eq!(scene.drain()?, [status]);
    }
    Ok(())
}

#[test]
fn work_on_its_own_keys_does_not_end_that_wait() -> Result<()> {
    let mut scene = scene()?;
    (scene.peer.guest).post_recv(scene.peer_qp, RecvWr::new(NOTHING))?;
    let window = (scene.ours.guest).create_window(scene.ours.pd, MrKind::WINDOW_2)?;
    let root = scene.world.unplug(1);
    scene.world.restart(0);
    let requests = [
        SendWr::local_invalidate(window.0.rkey),
        SendWr::send(NOTHING),
    ];
    scene.ours.guest.post_sends(scene.qp, requests)?;
    scene.world.pass(2 * SECOND);
    scene.world.replug(1, root);
    scene.world.pass(SECOND);
    assert_eq!(scene.drain()?, [Status::SUCCESS; 2]);
    Ok(())
}

#[test]
fn a_snapshot_whose_peer_has_moved_on_fails_and_replays_nothing() -> Result<()> {
    let mut scene = scene()?;
    let (_, result) = scene.ours.registered(8, Placement::Adjacent)?;
    let (counter, word) = scene.peer.registered(8, Placement::Adjacent)?;
    let (world, guest) = (&scene.world, &mut scene.ours.guest);
    guest.pause()?;
    guest.post_send(
        scene.qp,
        SendWr::fetch_add(result.sge(0, 8), word.remote(0), 1).id(1),
    )?;
    let (snapshot, root) = (guest.memory().snapshot()?, guest.saved_pages()[0]);
    guest.resume()?;
    world.pass(MOMENT);

    for _ in 0..2 {
        world.device(0).freeze();
        guest.memory().revert(&snapshot)?;
        assert!(matches!(
            world.device(0).resume(root, world.now()),
            Resumed::Restored
        ));
        world.pass(SECOND);
        assert_eq!(scene.peer.guest.read(&counter, 0, 8)?, 1_u64.to_le_bytes());
    }
    assert_eq!(scene.drain()?, [Status::RETRIES_EXCEEDED]);

    // Its objects are as good as ever.
    let (qp, _) = scene.ours.pair_with(&mut scene.peer, |config| config)?;
    scene
        .ours
        .guest
        .post_send(qp, SendWr::write(result.sge(0, 8), word.remote(0)).id(2))?;
    scene.world.pass(MOMENT);
    assert_eq!(successes(&mut scene.ours), [2]);
    Ok(())
}

#[test]
fn the_paused_device_that_a_guest_has_left_fails_nobody_while_the_new_one_is_away() -> Result<()> {
    let mut scene = scene()?;
    (scene.ours.guest).post_recvs(scene.qp, [RecvWr::new(NOTHING); 2])?;
    let mut target = scene.world.boot()?;
    scene.world.unplug(2);
    scene.ours.guest.pause()?;
    let (snapshot, root) = (
        scene.ours.guest.memory().snapshot()?,
        scene.ours.guest.saved_pages()[0],
    );
    target.guest.memory().revert(&snapshot)?;
    scene.world.replug(2, root);
    (scene.peer.guest).post_send(scene.peer_qp, SendWr::send(NOTHING).id(1))?;
    scene.world.pass(MOMENT);

    scene.world.unplug(2);
    (scene.peer.guest).post_send(scene.peer_qp, SendWr::send(NOTHING).id(2))?;
    scene.world.pass(2 * SECOND);
    scene.world.replug(2, root);
    scene.world.pass(SECOND);
    assert_eq!(successes(&mut scene.peer), [1, 2]);
    Ok(())
}

#[test]
fn the_device_that_a_guest_has_left_can_neither_send_nor_receive_for_it() -> Result<()> {
    let mut scene = scene()?;
    let (word, ours) = scene.ours.registered(8, Placement::Adjacent)?;
    let (source, theirs) = scene.peer.registered(8, Placement::Adjacent)?;
    scene.peer.guest.write(&source, 0, b"followed")?;
    let mut target = scene.world.boot()?;
    scene.world.unplug(2);
    scene.ours.guest.pause()?;
    target
        .guest
        .memory()
        .revert(&scene.ours.guest.memory().snapshot()?)?;
    let resumed = scene.world.replug(2, scene.ours.guest.saved_pages()[0]);
    assert!(matches!(resumed, Resumed::Restored), "{resumed:?}");

    scene.ours.guest.resume()?;
    scene
        .ours
        .guest
        .post_send(scene.qp, SendWr::write(ours.sge(0, 8), theirs.remote(0)))?;
    scene.world.pass(SECOND);
    assert_eq!(scene.drain()?, [Status::RETRIES_EXCEEDED]);
    scene.peer.guest.post_send(
        scene.peer_qp,
        SendWr::write(theirs.sge(0, 8), ours.remote(0)).id(1),
    )?;
    scene.world.pass(MOMENT);
    assert_eq!(successes(&mut scene.peer), [1]);
    assert_eq!(target.guest.read(&word, 0, 8)?, b"followed");
    assert_eq!(scene.ours.guest.read(&word, 0, 8)?, [0; 8]);
    Ok(())
}
