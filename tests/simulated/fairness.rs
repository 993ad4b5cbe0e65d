//! Senders that wait for one receiver are served in turn, and hold up nobody else.

use std::sync::Arc;
use std::time::Duration;

use pvrdma_device::Tuning;
use pvrdma_driver::abi::{GRH_SIZE, GSI_QKEY, GSI_QPN, QpState, QpType};
use pvrdma_driver::{
    Connection, Context, Layout, Node, Placement, Qp, QpConfig, RecvWr, Result, SendWr, Srq,
    datagram_transitions,
};
use pvrdma_testkit::world::World;

use crate::scene::{MOMENT, NOTHING};

const LAYOUTS: [Layout; 2] = [Layout::Stamped, Layout::Stock];

/// A server with an empty SRQ, and two guests whose QPs each have messages waiting for it.
struct Crowd {
    world: Arc<World>,
    server: Node,
    srq: Srq,
    clients: [Node; 2],
    /// A client's QP and the server's, in the order in which they began to wait.
    connections: Vec<(Qp, Qp)>,
}

impl Crowd {
    fn new(layout: Layout, count: usize) -> Result<Self> {
        let world = World::new(layout, Tuning::default());
        let (mut server, mut clients) = (world.boot()?, [world.boot()?, world.boot()?]);
        let (srq, mut connections) = (server.guest.create_srq(server.pd, 1024, 1)?, Vec::new());
        for index in 0..count {
            let client = &mut clients[index % 2];
            let from = client
                .guest
                .create_qp(client.pd, &QpConfig::rc(client.cq).depth(4))?;
            let config = QpConfig::rc(server.cq).depth(1).sharing(srq);
            let to = server.guest.create_qp(server.pd, &config)?;
            client
                .guest
                .connect_qp(from, &Connection::to(server.gid, to.number))?;
            server
                .guest
                .connect_qp(to, &Connection::to(client.gid, from.number))?;
            client.guest.post_sends(from, [SendWr::send(NOTHING); 4])?;
            world.pass(MOMENT);
            connections.push((from, to));
        }
        Ok(Self {
            world,
            server,
            srq,
            clients,
            connections,
        })
    }

    /// Posts receives, and returns the connections that have used them within `time`.
    fn serve(&mut self, receives: usize, time: Duration) -> Result<Vec<usize>> {
        let (guest, mut served) = (&mut self.server.guest, Vec::new());
        guest.post_srq_recvs(self.srq, vec![RecvWr::new(NOTHING); receives])?;
        self.world.pass(time);
        while let Some(cqe) = guest.poll(self.server.cq)? {
            let mut connections = self.connections.iter();
            served.extend(connections.position(|(_, to)| to.handle == cqe.qp_handle));
        }
        Ok(served)
    }
}

#[test]
fn qps_of_an_srq_are_served_in_turn() -> Result<()> {
    for layout in LAYOUTS {
        let mut crowd = Crowd::new(layout, 100)?;
        for turn in 0..200 {
            assert_eq!(crowd.serve(1, MOMENT)?, [turn % 100]);
        }
        let mut several = crowd.serve(30, MOMENT)?;
        several.sort_unstable();
        assert_eq!(several, Vec::from_iter(0..30));
        assert_eq!(crowd.serve(1000, 2 * MOMENT)?.len(), 170);
    }
    Ok(())
}

#[test]
fn senders_that_have_given_up_lose_their_turns_together() -> Result<()> {
    for layout in LAYOUTS {
        let mut crowd = Crowd::new(layout, 50)?;
        for (index, &(from, _)) in crowd.connections[..49].iter().enumerate() {
            crowd.clients[index % 2]
                .guest
                .set_qp_state(from, QpState::RESET)?;
        }
        assert_eq!(crowd.serve(2, 300 * MOMENT)?, [49, 49]);
    }
    Ok(())
}

fn start_qp1(node: &mut Node) -> Result<Qp> {
    node.pd = node.guest.create_pd(Context::KERNEL)?;
    node.cq = node.guest.create_cq(Context::KERNEL, 64)?;
    let qp = node
        .guest
        .create_qp(node.pd, &QpConfig::new(QpType::GSI, node.cq))?;
    node.guest
        .apply(qp, &datagram_transitions(QpType::GSI, GSI_QKEY))?;
    Ok(qp)
}

#[test]
fn a_slow_connection_manager_delays_no_other() -> Result<()> {
    for layout in LAYOUTS {
        let world = World::new(layout, Tuning::default());
        let (mut server, mut slow, mut quick) = (world.boot()?, world.boot()?, world.boot()?);
        let sender = start_qp1(&mut server)?;
        let receivers = [start_qp1(&mut slow)?, start_qp1(&mut quick)?];
        let addresses = [slow.gid; 5].into_iter().chain([quick.gid]);
        let answers = addresses
            .map(|gid| SendWr::send(NOTHING).to(server.pd.address_of(gid), GSI_QPN, GSI_QKEY));
        server.guest.post_sends(sender, answers)?;
        for (node, qp, count) in [(&mut quick, receivers[1], 1), (&mut slow, receivers[0], 5)] {
            let (_, mr) = node.registered(GRH_SIZE, Placement::Adjacent)?;
            for _ in 0..count {
                node.guest.post_recv(qp, RecvWr::new(mr.sge(0, GRH_SIZE)))?;
                world.pass(MOMENT);
                assert!(node.guest.poll(node.cq)?.is_some());
                world.pass(Duration::from_secs(2));
            }
        }
    }
    Ok(())
}
