//! A multicast to more members than one turn can serve, and as the sender's reach changes.

use pvrdma_device::{Policy, Tuning};
use pvrdma_driver::abi::{GRH_SIZE, Gid, MULTICAST_QPN, QpType};
use pvrdma_driver::{
    Layout, Node, Placement, Qp, QpConfig, RecvWr, Result, SendWr, datagram_transitions,
};
use pvrdma_testkit::world::World;

use crate::scene::{MOMENT, NOTHING};

const GROUP: Gid = Gid([0xff; 16]);
const QKEY: u32 = 7;

fn join(node: &mut Node) -> Result<Qp> {
    let qp = node.guest.create_qp(node.pd, &QpConfig::ud(node.cq))?;
    (node.guest).apply(qp, &datagram_transitions(QpType::UD, QKEY))?;
    node.guest.attach_to_group(qp, GROUP)?;
    let (_, mr) = node.registered(GRH_SIZE, Placement::Adjacent)?;
    (node.guest).post_recvs(qp, [RecvWr::new(mr.sge(0, GRH_SIZE)); 16])?;
    Ok(qp)
}

fn send(node: &mut Node, qp: Qp) -> Result<()> {
    let datagram = SendWr::send(NOTHING).to(node.pd.address_of(GROUP), MULTICAST_QPN, QKEY);
    node.guest.post_send(qp, datagram.unsignalled())
}

/// How many copies each has got since the last call.
fn copies(nodes: &mut [Node]) -> Result<Vec<usize>> {
    let count = |node: &mut Node| node.guest.poll_each(node.cq, 100, drop);
    nodes.iter_mut().map(count).collect()
}

fn members(world: &std::sync::Arc<World>) -> Result<(Vec<Node>, Qp)> {
    let mut nodes = (0..5).map(|_| world.boot()).collect::<Result<Vec<_>>>()?;
    let qps = nodes.iter_mut().map(join).collect::<Result<Vec<_>>>()?;
    world.pass(MOMENT);
    Ok((nodes, qps[0]))
}

#[test]
fn a_multicast_that_takes_several_turns_reaches_each_member_once() -> Result<()> {
    let world = World::new(Layout::Stamped, Tuning::default());
    let (mut nodes, qp) = members(&world)?;
    send(&mut nodes[0], qp)?;
    send(&mut nodes[0], qp)?;
    world.device(0).run(world.now(), 1);
    assert_eq!(copies(&mut nodes)?, [1, 0, 0, 0, 0]);
    for _ in 0..30 {
        world.device(0).run(world.now(), 1);
    }
    assert_eq!(copies(&mut nodes)?, [1, 2, 2, 2, 2]);
    Ok(())
}

#[test]
fn a_multicast_follows_the_senders_reach_and_the_members_resets() -> Result<()> {
    let world = World::new(Layout::Stamped, Tuning::default());
    let (mut nodes, qp) = members(&world)?;
    let round = |nodes: &mut [Node]| {
        send(&mut nodes[0], qp)?;
        world.pass(MOMENT);
        copies(nodes)
    };
    assert_eq!(round(&mut nodes)?, [1; 5]);
    let allowed = [nodes[1].gid, nodes[3].gid, GROUP];
    world.device(0).set_policy(Policy {
        reach: allowed.into_iter().map(|gid| gid.ip().into()).collect(),
        ..Policy::default()
    });
    assert_eq!(round(&mut nodes)?, [0, 1, 0, 1, 0]);
    nodes[3].guest.reset()?;
    nodes[3].reopen()?;
    assert_eq!(world.device(3).status().multicast_groups, 0);
    assert_eq!(round(&mut nodes)?, [0, 1, 0, 0, 0]);
    Ok(())
}

#[test]
fn a_crash_between_the_turns_of_a_multicast_repeats_no_copy() -> Result<()> {
    for stores in 0.. {
        let world = World::new(Layout::Stamped, Tuning::default());
        let (mut nodes, qp) = members(&world)?;
        send(&mut nodes[0], qp)?;
        world.turn(0, 1);
        world.crash_after(stores);
        world.turn(0, 1);
        if world.awaits_crash() {
            assert!(stores > 3, "only {stores} stores");
            break;
        }
        world.pass(MOMENT);
        let copies = copies(&mut nodes)?;
        assert_eq!(copies[0], 1, "after {stores} stores");
        assert!(copies.iter().all(|&count| count <= 1), "{copies:?}");
    }
    Ok(())
}
