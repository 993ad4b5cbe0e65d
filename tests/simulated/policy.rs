//! What the operator says of addresses, and changes to it under a running guest.

use pvrdma_device::AddressSet;
use pvrdma_device::{Policy, Tuning};
use pvrdma_driver::abi::{EventType, Gid, Mac, QpState, Status};
use pvrdma_driver::{Connection, Layout, Node, QpConfig, RecvWr, Result, SendWr, numbered_gid};
use pvrdma_testkit::world::World;

use crate::scene::{MOMENT, NOTHING, on_both_layouts};

const ROUTER: Mac = [2, 0, 0, 0, 0, 1];

fn only(gids: &[Gid]) -> AddressSet {
    gids.iter().map(|gid| gid.ip().into()).collect()
}

/// Whether `client` reaches `server` when it aims at `gid` and `peer_mac`.
fn reaches(
    world: &World,
    client: &mut Node,
    (gid, peer_mac): (Gid, Mac),
    server: &mut Node,
) -> Result<bool> {
    let from = client
        .guest
        .create_qp(client.pd, &QpConfig::rc(client.cq))?;
    let to = server
        .guest
        .create_qp(server.pd, &QpConfig::rc(server.cq))?;
    let outward = Connection {
        peer_mac,
        timeout: 1,
        retry_count: 0,
        ..Connection::to(gid, to.number)
    };
    client.guest.connect_qp(from, &outward)?;
    server
        .guest
        .connect_qp(to, &Connection::to(client.gid, from.number))?;
    server.guest.post_recv(to, RecvWr::new(NOTHING))?;
    client.guest.post_send(from, SendWr::send(NOTHING))?;
    world.pass(20 * MOMENT);
    let sent = client.guest.poll(client.cq)?.expect("a completion").status == Status::SUCCESS;
    assert_eq!(server.guest.poll(server.cq)?.is_some(), sent);
    Ok(sent)
}

#[test]
fn behind_a_router_a_granted_address_follows_its_latest_claim() -> Result<()> {
    let world = World::new(Layout::Stamped, Tuning::default());
    let (mut client, floating) = (world.boot()?, numbered_gid(9));
    let mut servers = [world.boot()?, world.boot()?, world.boot()?];
    for device in [2, 3] {
        let addresses = only(&[numbered_gid(device), floating]);
        world.device(device).set_policy(Policy {
            addresses,
            ..Policy::default()
        });
    }
    for (claimant, holder) in [(0, 0), (1, 1), (2, 2), (1, 1), (0, 1)] {
        let guest = &mut servers[claimant].guest;
        let _ = guest.unbind_gid(1, floating);
        guest.bind_gid(1, floating)?;
        for (index, server) in servers.iter_mut().enumerate() {
            assert_eq!(
                reaches(&world, &mut client, (floating, ROUTER), server)?,
                index == holder
            );
        }
    }
    Ok(())
}

#[test]
fn a_named_mac_is_taken_from_whoever_reported_it_and_ends_all_posing() -> Result<()> {
    let world = World::new(Layout::Stamped, Tuning::default());
    let (mut client, mut owner, mut thief) = (world.boot()?, world.boot()?, world.boot()?);
    let (mac, gid) = ([2, 0, 0, 0, 0, 2], owner.gid);
    for (index, stolen) in [(1, mac), (2, ROUTER)] {
        thief.guest.bind_gid_on(index, gid, stolen, 0)?;
    }
    for (device, mac) in [(1, mac), (2, [2, 0, 0, 0, 0, 3])] {
        world.device(device).set_policy(Policy {
            mac: Some(mac),
            ..Policy::default()
        });
    }
    for destination in [(gid, mac), (gid, ROUTER)] {
        assert!(reaches(&world, &mut client, destination, &mut owner)?);
        assert!(!reaches(&world, &mut client, destination, &mut thief)?);
    }
    Ok(())
}

#[test]
fn a_gid_stops_working_while_it_is_forbidden() -> Result<()> {
    on_both_layouts(|scene| {
        let (device, destination) = (scene.world.device(0), (scene.ours.gid, ROUTER));
        for (addresses, works) in [(only(&[]), false), (AddressSet::default(), true)] {
            device.set_policy(Policy {
                addresses,
                ..Policy::default()
            });
            assert_eq!(device.status().gids.len(), usize::from(works));
            if works {
                assert!(reaches(
                    &scene.world,
                    &mut scene.peer,
                    destination,
                    &mut scene.ours
                )?);
            } else {
                scene
                    .peer
                    .guest
                    .post_send(scene.peer_qp, SendWr::send(NOTHING))?;
                scene.world.pass(10_000 * MOMENT);
                let status = scene.peer.guest.poll(scene.peer.cq)?.map(|cqe| cqe.status);
                assert_eq!(status, Some(Status::RETRIES_EXCEEDED));
            }
        }
        Ok(())
    })
}

#[test]
fn a_narrower_reach_ends_only_the_connections_beyond_it() -> Result<()> {
    on_both_layouts(|scene| {
        let mut other = scene.world.boot()?;
        let (spared, _) = scene.ours.pair_with(&mut other, |config| config)?;
        let reach = only(&[other.gid]);
        scene.world.device(0).set_policy(Policy {
            reach,
            ..Policy::default()
        });
        let guest = &mut scene.ours.guest;
        assert_eq!(guest.query_qp(scene.qp)?.qp_state, QpState::ERR);
        assert_eq!(guest.query_qp(spared)?.qp_state, QpState::RTS);
        let event = guest.wait_event()?;
        assert_eq!(
            (event.kind, event.info),
            (EventType::QP_FATAL, scene.qp.handle)
        );
        Ok(())
    })
}
