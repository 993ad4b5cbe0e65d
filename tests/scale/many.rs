//! No limit on connections or guests shows before the stated ones.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use pvrdma_driver::abi::{CqeOpcode, Status};
use pvrdma_driver::{Node, Placement, Qp, RecvWr, SendWr, pattern};
use pvrdma_testkit::holdings::Holdings;

use crate::host::{self, AtRest, scaled};

const SIZE: usize = 64;

/// Sends different bytes over each connection, all at once, and compares them on arrival.
fn exchange(
    sender: &mut Node,
    receiver: &mut Node,
    connections: &[(Qp, Qp)],
    seed: u64,
) -> Result<()> {
    let bytes = pattern(seed, SIZE * connections.len());
    let (source, from) = sender.registered(bytes.len(), Placement::Adjacent)?;
    let (target, into) = receiver.registered(bytes.len(), Placement::Adjacent)?;
    sender.guest.write(&source, 0, &bytes)?;
    for (index, &(sending, receiving)) in connections.iter().enumerate() {
        receiver
            .guest
            .post_recv(receiving, RecvWr::new(into.sge(index * SIZE, SIZE)))?;
        sender
            .guest
            .post_send(sending, SendWr::send(from.sge(index * SIZE, SIZE)))?;
    }
    for (node, opcode) in [
        (&mut *sender, CqeOpcode::SEND),
        (&mut *receiver, CqeOpcode::RECV),
    ] {
        for _ in connections {
            let cqe = node.guest.wait_completion(node.cq)?;
            assert_eq!((cqe.status, cqe.opcode), (Status::SUCCESS, opcode));
        }
    }
    assert!(receiver.guest.read(&target, 0, bytes.len())? == bytes);
    sender.guest.deregister(from)?;
    receiver.guest.deregister(into)?;
    sender.guest.free(source);
    receiver.guest.free(target);
    Ok(())
}

#[test]
fn thousands_of_qps_each_carry_traffic_with_no_more_threads_or_descriptors() -> Result<()> {
    let count = scaled(30_000, 3000);
    let daemon = host::daemon(2, 2)?;
    let at_rest = AtRest::of(&daemon)?;
    let (mut a, mut b) = (daemon.node(0)?, daemon.node(1)?);
    let mut connections = vec![a.pair_with(&mut b, |config| config.depth(1))?];
    exchange(&mut a, &mut b, &connections, 0)?;
    let with_one = Holdings::of(&daemon)?;

    while connections.len() < count {
        connections.push(a.pair_with(&mut b, |config| config.depth(1))?);
        if connections.len() % 10 == 0 {
            a.guest.create_cq(a.context, 1)?;
        }
    }
    for (seed, group) in (1..).zip(connections.chunks(scaled(3000, 100))) {
        exchange(&mut a, &mut b, group, seed)?;
    }
    assert_eq!(daemon.status(1)?.objects.qps, count as u64);
    let with_all = Holdings::of(&daemon)?;
    assert_eq!(
        (with_all.threads, with_all.descriptors),
        (with_one.threads, with_one.descriptors)
    );

    drop((a, b));
    at_rest.assert_restored(&daemon);
    Ok(())
}

#[test]
fn sixty_four_guests_talk_all_to_all_while_others_join_and_leave() -> Result<()> {
    const RESIDENTS: usize = 64;
    let daemon = host::daemon(RESIDENTS + 2, 3)?;
    let at_rest = AtRest::of(&daemon)?;
    let finished = AtomicBool::new(false);
    let come_and_go = || -> Result<u64> {
        let mut visits = 0;
        while visits < 2 || !finished.load(Relaxed) {
            let (mut a, mut b) = (daemon.node(RESIDENTS)?, daemon.node(RESIDENTS + 1)?);
            let connection = a.pair_with(&mut b, |config| config)?;
            exchange(&mut a, &mut b, &[connection], visits)?;
            visits += 1;
            // Visits without a break would take most of an emulated host's one processor.
            std::thread::sleep(scaled(Duration::ZERO, Duration::from_secs(3)));
        }
        Ok(visits)
    };
    let all_to_all = || -> Result<()> {
        let mut nodes = (0..RESIDENTS)
            .map(|index| daemon.node(index))
            .collect::<Result<Vec<_>>>()?;
        for first in 0..RESIDENTS {
            for second in 0..first {
                let [a, b] = nodes.get_disjoint_mut([first, second])?;
                let (ours, theirs) = a.pair_with(b, |config| config.depth(1))?;
                let seed = 2 * (first * RESIDENTS + second) as u64;
                exchange(a, b, &[(ours, theirs)], seed)?;
                exchange(b, a, &[(theirs, ours)], seed + 1)?;
            }
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let visitors = scope.spawn(come_and_go);
        let residents = scope.spawn(all_to_all).join();
        finished.store(true, Relaxed);
        residents.unwrap().and(visitors.join().unwrap())
    })?;
    at_rest.assert_restored(&daemon);
    Ok(())
}
