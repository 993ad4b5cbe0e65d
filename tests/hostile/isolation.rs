//! `addresses=` and `reach=`. The conformance suite has keys, processes and networks.

use std::net::IpAddr;

use anyhow::Result;
use pvrdma_driver::abi::{GRH_SIZE, GSI_QKEY, Gid, QpType, Status};
use pvrdma_driver::{
    Connection, Context, Node, Payload, Placement, Qp, QpConfig, RecvWr, SendWr,
    datagram_transitions,
};
use pvrdma_testkit::{expect_errno, send_between};

use crate::{Scene, TRANSPORTS, connect_impatiently, run};

fn gid(text: &str) -> Gid {
    text.parse::<IpAddr>().expect("an address").into()
}

#[test]
fn addresses_limits_what_a_guest_can_bind() -> Result<()> {
    for transport in TRANSPORTS {
        let mut scene = Scene::with_keys(transport, "addresses=198.18.0.1, 2001:db8::/64,name=a")?;
        let guest = &mut scene.culprit.guest;
        guest.bind_gid(1, gid("2001:db8::7"))?;
        for other in ["198.18.0.2", "198.18.0.9", "2001:db8:0:1::", "::198.18.0.1"] {
            for index in 0..3 {
                expect_errno(guest.bind_gid(index, gid(other)), libc::EACCES);
            }
        }
        assert_eq!(scene.daemon.status(0)?.gids, ["198.18.0.1", "2001:db8::7"]);
        assert!(
            scene
                .daemon
                .log()
                .contains("198.18.0.2 is outside the device's addresses=")
        );
        scene.expect_all_work()?;
    }
    Ok(())
}

/// All of IPv6, which has no IPv4 address, and the first bystander.
const REACH: &str = "reach=::/0,198.18.0.2/32";

#[test]
fn reach_limits_connections() -> Result<()> {
    for transport in TRANSPORTS {
        let mut scene = Scene::with_keys(transport, REACH)?;
        let (culprit, [near, far]) = (&mut scene.culprit, &mut scene.bystanders);
        send_between(culprit, near)?;
        let qp = culprit
            .guest
            .create_qp(culprit.pd, &QpConfig::rc(culprit.cq))?;
        let connection = Connection::to(far.gid, 2);
        expect_errno(culprit.guest.connect_qp(qp, &connection), libc::EACCES);
        expect_errno(connect_impatiently(far, culprit), libc::EACCES);
    }
    Ok(())
}

/// A datagram QP of the guest's kernel, with a receive posted.
fn listen(node: &mut Node, kind: QpType) -> Result<Qp> {
    node.pd = node.guest.create_pd(Context::KERNEL)?;
    node.cq = node.guest.create_cq(Context::KERNEL, 16)?;
    let qp = node
        .guest
        .create_qp(node.pd, &QpConfig::new(kind, node.cq))?;
    node.guest
        .apply(qp, &datagram_transitions(kind, GSI_QKEY))?;
    let (_, mr) = node.registered(GRH_SIZE, Placement::Adjacent)?;
    node.guest.post_recv(qp, RecvWr::new(mr.sge(0, GRH_SIZE)))?;
    Ok(qp)
}

#[test]
fn reach_limits_datagrams_and_connection_requests() -> Result<()> {
    for transport in TRANSPORTS {
        for kind in [QpType::UD, QpType::GSI] {
            let mut scene = Scene::with_keys(transport, REACH)?;
            let culprit = &mut scene.culprit;
            let sender = listen(culprit, kind)?;
            for peer in &mut scene.bystanders {
                let (address, qp) = (culprit.pd.address_of(peer.gid), listen(peer, kind)?);
                let datagram = SendWr::send(Payload::EMPTY).to(address, qp.number, GSI_QKEY);
                assert_eq!(run(culprit, sender, datagram)?, Status::SUCCESS);
            }
            for (device, expected) in [(1, 1), (2, 0)] {
                assert_eq!(
                    scene.daemon.status(device)?.counters.messages_received,
                    expected
                );
            }
        }
    }
    Ok(())
}
