//! State that a device does not take, and the operator's word over that which it does.

use std::time::Duration;

use anyhow::Result;
use pvrdma_device::{ObjectCounts, Policy, Quotas, Resumed, blame_saved_state};
use pvrdma_driver::abi::{EventType, QpState};

use super::scene;
use crate::scene::Scene;

/// Offsets in the root.
const VERSION: u64 = 8;
const NETWORK: u64 = 88;

fn expect_refusal(reason: &str, spoil: impl FnOnce(&mut Scene, u64)) -> Result<()> {
    let mut scene = scene()?;
    let root = scene.world.unplug(0);
    spoil(&mut scene, root);
    match scene.world.replug(0, root) {
        Resumed::Lost(error) => assert_eq!(error.to_string(), reason),
        other => panic!("{other:?}"),
    }
    assert_eq!(
        scene.world.device(0).status().objects,
        ObjectCounts::default()
    );
    assert!(matches!(scene.world.restart(1), Resumed::Restored));
    scene.ours.guest.load_driver()?;
    Ok(scene.ours.reopen()?)
}

#[test]
fn a_newer_format_is_refused() -> Result<()> {
    let reason = "its state has format 2, which needs a newer pvrdmad";
    expect_refusal(reason, |scene, root| {
        scene
            .ours
            .guest
            .ram()
            .write(root + VERSION, &2_u32)
            .unwrap()
    })
}

#[test]
fn a_guest_of_another_network_is_refused() -> Result<()> {
    expect_refusal("the guest comes from another network", |scene, root| {
        scene.ours.guest.ram().write(root + NETWORK, b"S").unwrap();
    })
}

#[test]
fn quotas_hold() -> Result<()> {
    expect_refusal("the device's max-qps= is reached", |scene, _| {
        let quotas = Quotas {
            qps: Some(0),
            ..Quotas::default()
        };
        scene.world.device(0).set_policy(Policy {
            quotas,
            ..Policy::default()
        });
    })
}

#[test]
fn state_that_has_crashed_the_daemon_twice_is_dropped() -> Result<()> {
    expect_refusal("its state has crashed the daemon twice", |scene, root| {
        blame_saved_state(scene.ours.guest.ram(), root);
        assert!(matches!(scene.world.replug(0, root), Resumed::Restored));
        scene.world.unplug(0);
        blame_saved_state(scene.ours.guest.ram(), root);
    })
}

#[test]
fn addresses_and_peers_that_are_forbidden_now_do_not_work() -> Result<()> {
    let mut scene = scene()?;
    let (root, device) = (scene.world.unplug(0), scene.world.device(0));
    let elsewhere = || FromIterator::from_iter(["203.0.113.0/24".parse().unwrap()]);
    device.set_policy(Policy {
        addresses: elsewhere(),
        reach: elsewhere(),
        ..Policy::default()
    });
    assert!(matches!(scene.world.replug(0, root), Resumed::Restored));
    assert!(device.status().gids.is_empty());
    assert_eq!(scene.ours.guest.query_qp(scene.qp)?.qp_state, QpState::ERR);
    let event = scene.ours.guest.next_event(Duration::ZERO)?;
    assert_eq!(event.map(|event| event.kind), Some(EventType::QP_FATAL));

    device.set_policy(Policy::default());
    assert_eq!(device.status().gids, [scene.ours.gid.ip()]);
    Ok(())
}
