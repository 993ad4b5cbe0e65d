//! When the device sleeps, wakes and gives up.

use std::time::Duration;

use pvrdma_device::{Activity, Tuning};
use pvrdma_driver::abi::{Sge, Status};
use pvrdma_driver::{Connection, Layout, QpConfig, RecvWr, Result, SendWr, numbered_gid};
use pvrdma_testkit::world::World;

const NOTHING: &[Sge] = &[];
const MICROSECOND: Duration = Duration::from_micros(1);

#[test]
fn a_busy_queue_needs_one_doorbell_and_an_idle_device_no_timer() -> Result<()> {
    let world = World::new(Layout::Stamped, Tuning::default());
    let (mut sender, mut receiver) = (world.boot()?, world.boot()?);
    let (from, to) = sender.pair_with(&mut receiver, |config| config)?;
    for _ in 0..1000 {
        receiver.guest.post_recv(to, RecvWr::new(NOTHING))?;
        sender
            .guest
            .post_send(from, SendWr::send(NOTHING).unsignalled())?;
        world.pass(50 * MICROSECOND);
        assert!(receiver.guest.poll(receiver.cq)?.is_some());
    }
    world.pass(Tuning::default().linger);
    for (index, doorbells) in [1, 0].into_iter().enumerate() {
        let device = world.device(index);
        assert_eq!(device.status().counters.wakeups, doorbells);
        assert_eq!(device.run(world.now(), 1), Activity::Asleep(None));
    }
    Ok(())
}

#[test]
fn a_receive_wakes_its_sender_without_waiting_for_the_timer() -> Result<()> {
    for layout in [Layout::Stamped, Layout::Stock] {
        let world = World::new(layout, Tuning::default());
        let (mut sender, mut receiver) = (world.boot()?, world.boot()?);
        let (from, to) = sender.pair_with(&mut receiver, |config| config)?;
        sender.guest.post_send(from, SendWr::send(NOTHING))?;
        world.pass(Duration::from_millis(1234));
        assert_eq!(sender.guest.poll(sender.cq)?, None);
        receiver.guest.post_recv(to, RecvWr::new(NOTHING))?;
        world.pass(Duration::ZERO);
        let status = sender.guest.poll(sender.cq)?.map(|cqe| cqe.status);
        assert_eq!(status, Some(Status::SUCCESS));
    }
    Ok(())
}

#[test]
fn an_absent_peer_is_given_exactly_the_timeouts_of_the_qp() -> Result<()> {
    let world = World::new(Layout::Stamped, Tuning::default());
    let mut node = world.boot()?;
    let qp = node.guest.create_qp(node.pd, &QpConfig::rc(node.cq))?;
    let nowhere = Connection {
        timeout: 14,
        retry_count: 2,
        ..Connection::to(numbered_gid(8), 9)
    };
    node.guest.connect_qp(qp, &nowhere)?;
    node.guest.post_send(qp, SendWr::send(NOTHING))?;
    world.pass(3 * Duration::from_nanos(4096 << 14) - MICROSECOND);
    assert_eq!(node.guest.poll(node.cq)?, None);
    world.pass(MICROSECOND);
    let status = node.guest.poll(node.cq)?.map(|cqe| cqe.status);
    assert_eq!(status, Some(Status::RETRIES_EXCEEDED));
    Ok(())
}
