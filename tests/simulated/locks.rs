//! What a device's lock is held for, and what not.

use pvrdma_device::Tuning;
use pvrdma_driver::abi::{Access, Status};
use pvrdma_driver::{Context, Layout, Placement, Remote, Result, SendWr};
use pvrdma_testkit::world::World;

use crate::scene::{MOMENT, NOTHING};

#[test]
fn requests_that_need_no_responder_leave_the_peer_unlocked() -> Result<()> {
    let world = World::new(Layout::Stamped, Tuning::default());
    let (mut node, mut peer) = (world.boot()?, world.boot()?);
    node.pd = node.guest.create_pd(Context::KERNEL)?;
    node.cq = node.guest.create_cq(Context::KERNEL, 16)?;
    let (qp, _) = node.pair_with(&mut peer, |config| config)?;
    let local = SendWr::local_invalidate(node.guest.create_fast_mr(node.pd, 1)?.mr.rkey);
    let remote = SendWr::write(
        NOTHING,
        Remote {
            address: 0,
            rkey: 0,
        },
    );
    node.guest.post_sends(qp, [local, local, local, remote])?;

    let mut completions = || {
        let mut statuses = Vec::new();
        (node.guest)
            .poll_each(node.cq, 16, |cqe| statuses.push(cqe.status))
            .map(|_| statuses)
    };
    let (device, now) = (world.device(0), world.now());
    (world.device(1)).with_memory(|_| (0..10).for_each(|_| _ = device.run(now, 1 << 20)));
    assert_eq!(completions()?, [Status::SUCCESS; 3]);
    world.pass(MOMENT);
    assert_eq!(completions()?, [Status::SUCCESS]);
    Ok(())
}

#[test]
fn a_destroy_frees_the_lock_while_it_looks_for_dependents() -> Result<()> {
    let world = World::new(Layout::Stamped, Tuning::default());
    let mut node = world.boot()?;
    let (guest, context) = (&mut node.guest, node.context);
    let page = guest.alloc(1, Placement::Adjacent)?;
    let [empty, last] = [guest.create_pd(context)?, guest.create_pd(context)?];
    for pd in [node.pd; 7000].into_iter().chain([last]) {
        guest.register(pd, &page, Access::empty())?;
    }
    for (pd, steps, mrs_left) in [
        (empty, 1..=1, 7001),
        (last, 4..=4, 7000),
        (node.pd, 100..=120, 0),
    ] {
        let before = world.steps();
        guest.destroy_pd(pd)?;
        assert!(
            steps.contains(&(world.steps() - before)),
            "{}",
            world.steps() - before
        );
        assert_eq!(world.device(0).status().objects.mrs, mrs_left);
    }
    Ok(())
}
