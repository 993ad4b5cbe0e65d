//! A process with many QPs: its send bitmap, and the order in which they are served.

use std::time::Duration;

use pvrdma_device::{Activity, Tuning};
use pvrdma_driver::abi::PAGE_SIZE;
use pvrdma_driver::abi::command::{Command, CreateContext, Handle};
use pvrdma_driver::{Error, Layout, Node, Placement, Qp, Remote, Result, SendWr};
use pvrdma_ring::SendBitmap;

use crate::scene::{MOMENT, NOTHING, Scene};

const NOWHERE: Remote = Remote {
    address: 0,
    rkey: 0,
};

fn empty_write() -> SendWr<'static> {
    SendWr::write(NOTHING, NOWHERE)
}

fn connect(scene: &mut Scene, count: usize) -> Result<Vec<Qp>> {
    let connect = |_| Ok((scene.ours.pair_with(&mut scene.peer, |it| it.depth(4))?).0);
    (0..count).map(connect).collect()
}

fn completed_ids(node: &mut Node) -> Result<Vec<u64>> {
    let mut ids = Vec::new();
    (node.guest).poll_each(node.cq, usize::MAX, |cqe| ids.push(cqe.wr_id))?;
    Ok(ids)
}

#[test]
fn a_busy_process_rings_once_however_seldom_it_uses_each_qp() -> Result<()> {
    let mut scene = Scene::new(Layout::Stamped, Tuning::default())?;
    let qps = connect(&mut scene, 100)?;
    for (id, &qp) in (0..300).zip(qps.iter().cycle()) {
        scene.ours.guest.post_send(qp, empty_write().id(id))?;
        scene.world.pass(Duration::from_micros(50));
        assert_eq!(completed_ids(&mut scene.ours)?, [id]);
    }
    scene.world.pass(MOMENT);
    let device = scene.world.device(0);
    assert_eq!(device.status().counters.wakeups, 1);
    assert_eq!(device.run(scene.world.now(), 1), Activity::Asleep(None));
    Ok(())
}

#[test]
fn a_post_is_served_though_the_qp_that_rang_first_is_gone() -> Result<()> {
    let mut scene = Scene::new(Layout::Stamped, Tuning::default())?;
    let qps = connect(&mut scene, 2)?;
    for (id, &qp) in (0..).zip(&qps) {
        scene.ours.guest.post_send(qp, empty_write().id(id))?;
    }
    scene.ours.guest.destroy_qp(qps[0])?;
    scene.world.pass(MOMENT);
    assert_eq!(completed_ids(&mut scene.ours)?, [1]);
    Ok(())
}

#[test]
fn a_process_can_neither_mark_nor_hide_the_posts_of_another() -> Result<()> {
    let mut scene = Scene::new(Layout::Stamped, Tuning::default())?;
    let (qp, context, cq) = (scene.qp, scene.ours.context, scene.ours.cq);
    let guest = &mut scene.ours.guest;
    let other = guest.create_context()?;
    let pages = [context, other].map(|it| guest.send_bitmap(it).unwrap());
    (scene.ours.pd, scene.ours.cq) = (guest.create_pd(other)?, guest.create_cq(other, 16)?);
    let other_qp = connect(&mut scene, 1)?[0];
    let ram = scene.ours.guest.ram().clone();

    // The first process takes its own mark back, so only a forged one could have the post seen.
    let wake_word = ram.read::<u32>(pages[0])?;
    ram.write(pages[0], &[0u8; PAGE_SIZE as usize])?;
    scene.ours.guest.post_send(qp, empty_write())?;
    ram.write(pages[0], &[0u8; PAGE_SIZE as usize])?;
    SendBitmap::at(&ram, pages[1])?.mark(qp.handle);
    scene.ours.guest.post_send(other_qp, empty_write().id(7))?;
    scene.world.pass(MOMENT);
    assert_eq!(completed_ids(&mut scene.ours)?, [7]);
    assert_eq!(scene.ours.guest.poll(cq)?, None);

    ram.write(pages[0], &wake_word)?;
    scene
        .ours
        .guest
        .post_send(qp, empty_write().unsignalled())?;
    ram.write(pages[1], &[0xffu8; PAGE_SIZE as usize])?;
    scene.world.pass(MOMENT);
    assert!(scene.ours.guest.poll(cq)?.is_some());
    Ok(())
}

#[test]
fn a_bitmap_outside_guest_ram_is_refused() -> Result<()> {
    let mut scene = Scene::new(Layout::Stamped, Tuning::default())?;
    for uar_pfn in [1, u64::MAX] {
        let request = CreateContext { uar_pfn };
        let answer = (scene.ours.guest).command::<Handle>(Command::CREATE_UC, &request);
        assert!(matches!(answer, Err(Error::Refused { .. })), "{answer:?}");
    }
    assert_eq!(scene.world.device(0).status().objects.contexts, 1);
    Ok(())
}

#[test]
fn a_short_message_passes_the_long_ones_and_each_of_those_gets_its_share() -> Result<()> {
    const MIB: usize = 1 << 20;
    const SLICE: u64 = 32 << 10;
    let mut scene = Scene::new(Layout::Stamped, Tuning::default())?;
    let streams = connect(&mut scene, 8)?;
    let (_, from) = scene.ours.registered(MIB, Placement::Adjacent)?;
    let (_, into) = scene.peer.registered(MIB, Placement::Adjacent)?;
    let write = SendWr::write(from.sge(0, MIB), into.remote(0));
    for (id, &qp) in (0..).zip(&streams) {
        scene.ours.guest.post_sends(qp, [write.id(id); 4])?;
    }
    let (device, now) = (scene.world.device(0), scene.world.now());
    let mut long_ones = Vec::new();
    for _ in 0..2 {
        device.run(now, SLICE);
    }
    assert_eq!(device.run(now, SLICE), Activity::Streaming);
    while long_ones.len() < streams.len() {
        scene.ours.guest.post_send(scene.qp, empty_write().id(99))?;
        assert_eq!(device.run(now, 2 * MIB as u64), Activity::Worked);
        let ids = completed_ids(&mut scene.ours)?;
        assert!(ids.first() == Some(&99) && ids.len() <= 2, "{ids:?}");
        long_ones.extend_from_slice(&ids[1..]);
    }
    long_ones.sort_unstable();
    assert_eq!(long_ones, Vec::from_iter(0..8));
    Ok(())
}
