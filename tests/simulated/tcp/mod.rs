//! The path between two hosts, on wires that deliver, reset and partition when a test says so.

mod faults;
mod forgery;
mod restores;
mod sharing;

use std::time::Duration;

use pvrdma_device::Tuning;
use pvrdma_driver::abi::{QpType, Status};
use pvrdma_driver::{Connection, Layout, Node, Qp, QpConfig, Result};
use pvrdma_testkit::two_hosts::TwoHosts;
use pvrdma_testkit::world::World;

use crate::scene::completions;

/// Long enough for many round trips, and too short for any timer.
const MOMENT: Duration = Duration::from_millis(1);

fn two_guests(layout: Layout) -> Result<(TwoHosts, Node, Node)> {
    let hosts = TwoHosts::new(World::new(layout, Tuning::default()));
    let (a, b) = (hosts.boot(0, "red")?, hosts.boot(1, "red")?);
    Ok((hosts, a, b))
}

fn connect(
    a: &mut Node,
    b: &mut Node,
    adjust: impl Fn(Connection) -> Connection,
) -> Result<(Qp, Qp)> {
    let create = |node: &mut Node| {
        node.guest
            .create_qp(node.pd, &QpConfig::rc(node.cq).depth(256))
    };
    let (qa, qb) = (create(a)?, create(b)?);
    a.guest
        .connect_qp(qa, &adjust(Connection::to(b.gid, qb.number)))?;
    b.guest
        .connect_qp(qb, &adjust(Connection::to(a.gid, qa.number)))?;
    Ok((qa, qb))
}

fn connect_unreliably(a: &mut Node, b: &mut Node) -> Result<(Qp, Qp)> {
    let create =
        |node: &mut Node| (node.guest).create_qp(node.pd, &QpConfig::new(QpType::UC, node.cq));
    let (qa, qb) = (create(a)?, create(b)?);
    (a.guest).apply(
        qa,
        &Connection::to(b.gid, qb.number).unreliable_transitions(),
    )?;
    (b.guest).apply(
        qb,
        &Connection::to(a.gid, qa.number).unreliable_transitions(),
    )?;
    Ok((qa, qb))
}

fn outcomes(node: &mut Node) -> Result<Vec<(u64, Status)>> {
    Ok(Vec::from_iter(
        completions(node)?.iter().map(|cqe| (cqe.wr_id, cqe.status)),
    ))
}
