//! The path between two hosts, on wires that deliver, reset and partition when a test says so.

mod faults;
mod forgery;
mod sharing;

use std::time::Duration;

use pvrdma_device::Tuning;
use pvrdma_driver::abi::{Cqe, Status};
use pvrdma_driver::{Connection, Layout, Node, Qp, QpConfig, Result};
use pvrdma_testkit::two_hosts::TwoHosts;
use pvrdma_testkit::world::World;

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

fn completions(node: &mut Node) -> Result<Vec<Cqe>> {
    let mut all = Vec::new();
    node.guest
        .poll_each(node.cq, usize::MAX, |cqe| all.push(cqe))?;
    Ok(all)
}

fn outcomes(node: &mut Node) -> Result<Vec<(u64, Status)>> {
    Ok(Vec::from_iter(
        completions(node)?.iter().map(|cqe| (cqe.wr_id, cqe.status)),
    ))
}
