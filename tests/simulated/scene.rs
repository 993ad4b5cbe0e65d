//! Two connected guests, and the steps that tests of stalls take.

use std::sync::Arc;
use std::time::Duration;

use pvrdma_device::Tuning;
use pvrdma_driver::abi::{Cqe, Sge, Status};
use pvrdma_driver::{Connection, Layout, Node, Qp, QpConfig, RecvWr, Result, SendWr};
use pvrdma_testkit::world::World;

pub const MOMENT: Duration = Duration::from_millis(1);
/// Longer than the watchdog keeps quiet about one CQ.
pub const LONG_WHILE: Duration = Duration::from_secs(6);

/// A guest under watch, connected to a peer.
pub struct Scene {
    pub world: Arc<World>,
    pub ours: Node,
    pub peer: Node,
    pub qp: Qp,
    pub peer_qp: Qp,
}

pub const NOTHING: &[Sge] = &[];

impl Scene {
    pub fn new(layout: Layout, tuning: Tuning) -> Result<Self> {
        let world = World::new(layout, tuning);
        let (mut ours, mut peer) = (world.boot()?, world.boot()?);
        let (qp, peer_qp) = ours.pair_with(&mut peer, |config| config)?;
        Ok(Self {
            world,
            ours,
            peer,
            qp,
            peer_qp,
        })
    }

    pub fn post_receives(&mut self, qp: Qp, count: usize) -> Result<()> {
        self.ours
            .guest
            .post_recvs(qp, vec![RecvWr::new(NOTHING); count])
    }

    /// Takes all completions, as a poll for many does.
    pub fn drain(&mut self) -> Result<Vec<Status>> {
        self.world.pass(MOMENT);
        let mut statuses = Vec::new();
        self.ours
            .guest
            .poll_each(self.ours.cq, 100, |cqe| statuses.push(cqe.status))?;
        Ok(statuses)
    }

    pub fn peer_sends(&mut self, count: usize) -> Result<()> {
        self.peer
            .guest
            .post_sends(self.peer_qp, vec![SendWr::send(NOTHING); count])?;
        assert_eq!(self.drain()?, vec![Status::SUCCESS; count]);
        Ok(())
    }

    pub fn poll_in_vain(&mut self, polls: u32) -> Result<()> {
        for _ in 0..polls {
            assert_eq!(self.ours.guest.poll(self.ours.cq)?, None);
        }
        Ok(())
    }

    /// The lines that follow within a second of these polls.
    pub fn spin(&mut self, polls: u32) -> Result<Vec<String>> {
        self.poll_in_vain(polls)?;
        self.world.pass(Duration::from_secs(1));
        Ok(self.world.warnings(0))
    }

    /// What follows the count of polls in the one line that 2048 of them earn.
    pub fn diagnosis(&mut self) -> Result<String> {
        self.world.pass(LONG_WHILE);
        let lines = self.spin(2048)?;
        let start = format!("CQ {}: 2048 consecutive empty polls, ", self.ours.cq.handle);
        assert_eq!(lines.len(), 1, "{lines:?}");
        Ok(lines[0].strip_prefix(&start).expect(&lines[0]).into())
    }

    pub fn lone_qp(&mut self, connection: &Connection, transitions: usize) -> Result<Qp> {
        let qp = self
            .ours
            .guest
            .create_qp(self.ours.pd, &QpConfig::rc(self.ours.cq))?;
        self.ours
            .guest
            .apply(qp, &connection.transitions()[..transitions])?;
        Ok(qp)
    }
}

/// Takes all that the node's own CQ has.
pub fn completions(node: &mut Node) -> Result<Vec<Cqe>> {
    let mut all = Vec::new();
    node.guest
        .poll_each(node.cq, usize::MAX, |cqe| all.push(cqe))?;
    Ok(all)
}

pub fn on_both_layouts(case: impl Fn(&mut Scene) -> Result<()>) -> Result<()> {
    [Layout::Stamped, Layout::Stock]
        .into_iter()
        .try_for_each(|layout| {
            println!("{layout:?}");
            case(&mut Scene::new(layout, Tuning::default())?)
        })
}
