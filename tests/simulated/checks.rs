//! Edges of the device's checks of keys, paths and states, where adapters differ or cannot pause.

use pvrdma_device::Tuning;
use pvrdma_driver::abi::{GRH_SIZE, QpType, Sge, Status};
use pvrdma_driver::{
    Connection, Context, Layout, Node, Placement, Qp, QpConfig, RecvWr, Result, SendWr,
    datagram_transitions,
};
use pvrdma_testkit::expect_errno;

use crate::scene::{MOMENT, NOTHING, Scene, on_both_layouts};

const QKEY: u32 = 0x1111;

fn datagram_qp(node: &mut Node) -> Result<Qp> {
    let qp = node.guest.create_qp(node.pd, &QpConfig::ud(node.cq))?;
    (node.guest).apply(qp, &datagram_transitions(QpType::UD, QKEY))?;
    Ok(qp)
}

#[test]
fn a_path_needs_a_grh() -> Result<()> {
    let mut scene = Scene::new(Layout::Stamped, Tuning::default())?;
    let connection = Connection::to(scene.peer.gid, scene.peer_qp.number);
    let (qp, [_, good, _]) = (scene.lone_qp(&connection, 1)?, connection.transitions());
    let mut bare = good;
    bare.attributes.path.ah_flags = 0;
    expect_errno(scene.ours.guest.modify_qp(qp, &bare), libc::EINVAL);
    scene.ours.guest.modify_qp(qp, &good)
}

#[test]
fn sges_that_carry_no_bytes_need_no_key() -> Result<()> {
    on_both_layouts(|scene| {
        let (ours, peer) = (&mut scene.ours, &mut scene.peer);
        let (qp, peer_qp) = ours.pair_with(peer, |config| config.sges(2))?;
        let (into, target) = ours.registered(8, Placement::Adjacent)?;
        let (from, source) = peer.registered(8, Placement::Adjacent)?;
        peer.guest.write(&from, 0, b"12345678")?;
        let keyless = |length| Sge {
            length,
            ..Sge::default()
        };
        (ours.guest).post_recv(qp, RecvWr::new(&[target.sge(0, 8), keyless(8)][..]))?;
        (peer.guest).post_send(peer_qp, SendWr::send(&[keyless(0), source.sge(0, 8)][..]))?;
        assert_eq!(scene.drain()?, [Status::SUCCESS]);
        assert_eq!(scene.ours.guest.read(&into, 0, 8)?, b"12345678");
        Ok(())
    })
}

#[test]
fn a_paused_guest_takes_no_datagram() -> Result<()> {
    on_both_layouts(|scene| {
        let (to, from) = (datagram_qp(&mut scene.ours)?, datagram_qp(&mut scene.peer)?);
        let (_, mr) = scene.ours.registered(GRH_SIZE, Placement::Adjacent)?;
        (scene.ours.guest).post_recv(to, RecvWr::new(mr.sge(0, GRH_SIZE)))?;
        let address = scene.peer.pd.address_of(scene.ours.gid);
        let datagram = SendWr::send(NOTHING).to(address, to.number, QKEY);

        scene.world.device(0).freeze();
        scene.peer.guest.post_send(from, datagram)?;
        scene.world.pass(MOMENT);
        scene.world.device(0).thaw();
        assert_eq!(scene.drain()?, []);

        scene.peer.guest.post_send(from, datagram)?;
        assert_eq!(scene.drain()?, [Status::SUCCESS]);
        Ok(())
    })
}

#[test]
fn keys_are_invalidated_only_by_those_that_can_have_them_and_only_on_a_connection() -> Result<()> {
    on_both_layouts(|scene| {
        let local = SendWr::local_invalidate(0x1234);
        scene.ours.guest.post_send(scene.qp, local)?;
        // Our own driver's processes have windows, of which this key names none.
        let refusal = match scene.ours.guest.device().layout {
            Layout::Stock => Status::LOCAL_QP_OPERATION,
            Layout::Stamped => Status::MEMORY_BIND,
        };
        assert_eq!(scene.drain()?, [refusal]);

        scene.ours.pd = scene.ours.guest.create_pd(Context::KERNEL)?;
        scene.ours.cq = scene.ours.guest.create_cq(Context::KERNEL, 16)?;
        let address = scene.ours.pd.address_of(scene.peer.gid);
        let remote = SendWr::send(NOTHING).invalidating(0x1234);
        for request in [local, remote.to(address, 2, QKEY)] {
            let qp = datagram_qp(&mut scene.ours)?;
            scene.ours.guest.post_send(qp, request)?;
            assert_eq!(scene.drain()?, [Status::LOCAL_QP_OPERATION]);
        }
        Ok(())
    })
}
