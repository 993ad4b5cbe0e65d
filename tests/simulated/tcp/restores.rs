//! Guests that come back from saved state while their peers are on another host.

use std::time::Duration;

use pvrdma_device::{Lane, Resumed};
use pvrdma_driver::abi::Status;
use pvrdma_driver::{
    Connection, Context, FULL_ACCESS, Layout, Node, Payload, Placement, Qp, RecvWr, Result, SendWr,
};
use pvrdma_testkit::two_hosts::TwoHosts;

use super::{MOMENT, completions, connect, connect_unreliably, outcomes, two_guests};

/// Takes a snapshot with a send posted, lets that leave, and goes back to the snapshot.
fn send_and_go_back(hosts: &mut TwoHosts, node: &mut Node, qp: Qp) -> Result<()> {
    let guest = &mut node.guest;
    guest.pause()?;
    guest.post_send(qp, SendWr::send(Payload::EMPTY))?;
    let (snapshot, root) = (guest.memory().snapshot()?, guest.saved_pages()[0]);
    guest.resume()?;
    hosts.pass(MOMENT);
    guest.pause()?;
    guest.memory().revert(&snapshot)?;
    let resumed = hosts.world.device(0).resume(root, hosts.world.now());
    assert!(matches!(resumed, Resumed::Restored), "{resumed:?}");
    Ok(())
}

#[test]
fn a_snapshot_that_loses_a_reply_is_not_told_that_its_message_has_arrived() -> Result<()> {
    let (mut hosts, mut a, mut b) = two_guests(Layout::Stamped)?;
    let (qa, qb) = connect(&mut a, &mut b, |it| Connection { timeout: 14, ..it })?;
    b.guest.post_recvs(qb, [RecvWr::new(Payload::EMPTY); 2])?;
    send_and_go_back(&mut hosts, &mut a, qa)?;
    hosts.is_deaf[0] = true;
    hosts.pass(MOMENT);
    hosts.reset();
    hosts.is_deaf[0] = false;
    hosts.pass(Duration::from_secs(1));
    assert_eq!(outcomes(&mut a)?, [(0, Status::RETRIES_EXCEEDED)]);
    assert_eq!(completions(&mut b)?.len(), 1);
    Ok(())
}

#[test]
fn what_was_sent_before_a_snapshot_came_back_cannot_pass_for_its_message() -> Result<()> {
    const LONG: usize = 40_000;
    let (mut hosts, mut a, mut b) = two_guests(Layout::Stamped)?;
    let (qa, qb) = connect(&mut a, &mut b, |it| Connection { timeout: 14, ..it })?;
    let (source, from) = a.registered(LONG, Placement::Adjacent)?;
    let (target, to) = b.registered(LONG, Placement::Adjacent)?;
    b.guest.post_recv(qb, RecvWr::new(to.sge(0, LONG)))?;
    let guest = &mut a.guest;
    guest.pause()?;
    guest.write(&source, 0, b"restored")?;
    guest.post_send(qa, SendWr::send(from.sge(0, LONG)))?;
    let (snapshot, root) = (guest.memory().snapshot()?, guest.saved_pages()[0]);
    // This stands for another message, posted after the snapshot.
    guest.write(&source, 0, b"replaced")?;
    guest.resume()?;
    hosts.stalled_lane = Some(Lane::Bulk);
    hosts.pass(MOMENT);
    guest.pause()?;
    guest.memory().revert(&snapshot)?;
    hosts.world.device(0).resume(root, hosts.world.now());
    hosts.pass(MOMENT);

    (hosts.stalled_lane, hosts.is_deaf[0]) = (None, true);
    hosts.pass(MOMENT);
    hosts.reset();
    hosts.is_deaf[0] = false;
    hosts.pass(Duration::from_secs(1));
    assert_eq!(outcomes(&mut a)?, [(0, Status::SUCCESS)]);
    assert_eq!(b.guest.read(&target, 0, 8)?, b"restored");
    Ok(())
}

#[test]
fn a_snapshot_replays_nothing_on_an_unreliable_connection() -> Result<()> {
    let (mut hosts, mut a, mut b) = two_guests(Layout::Stamped)?;
    let (qa, qb) = connect_unreliably(&mut a, &mut b)?;
    b.guest.post_recvs(qb, [RecvWr::new(Payload::EMPTY); 2])?;
    send_and_go_back(&mut hosts, &mut a, qa)?;
    hosts.pass(MOMENT);
    assert_eq!(outcomes(&mut a)?, [(0, Status::SUCCESS)]);
    assert_eq!(completions(&mut b)?.len(), 1);
    Ok(())
}

#[test]
fn a_registration_behind_a_send_that_was_turned_away_runs_once() -> Result<()> {
    let (mut hosts, mut a, mut b) = two_guests(Layout::Stamped)?;
    a.pd = a.guest.create_pd(Context::KERNEL)?;
    a.cq = a.guest.create_cq(Context::KERNEL, 64)?;
    let (qa, qb) = connect(&mut a, &mut b, |it| it)?;
    let buffer = a.guest.alloc(8, Placement::Adjacent)?;
    let mut fast = a.guest.create_fast_mr(a.pd, 1)?;
    let operands = a.guest.map_fast_mr(&mut fast, &buffer, 0..8, FULL_ACCESS)?;
    let register = SendWr::fast_register(operands).id(1);
    (a.guest).post_sends(qa, [SendWr::send(Payload::EMPTY), register])?;
    hosts.pass(MOMENT);
    hosts.world.restart(0);
    b.guest.post_recv(qb, RecvWr::new(Payload::EMPTY))?;
    hosts.pass(MOMENT);
    assert_eq!(outcomes(&mut a)?, [0, 1].map(|id| (id, Status::SUCCESS)));
    Ok(())
}
