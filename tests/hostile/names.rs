//! Keys and QP numbers cannot be worked out from others, and do not soon come back.

use std::collections::HashSet;

use anyhow::Result;
use pvrdma_driver::abi::command::{Command, CreateMrResponse};
use pvrdma_driver::link::VfioUser;
use pvrdma_driver::{Node, QpConfig};
use pvrdmad::config::Transport;

use crate::quotas::repetitive_mr;
use crate::{Scene, TRANSPORTS};

const SAMPLES: usize = 200;

fn keys(node: &mut Node, count: usize) -> Result<Vec<u32>> {
    let request = repetitive_mr(node, 1)?;
    let register = |_| {
        let mr: CreateMrResponse = node.guest.command(Command::CREATE_MR, &request)?;
        node.guest
            .command::<()>(Command::DESTROY_MR, &[mr.mr_handle, 0])?;
        Ok(mr.rkey)
    };
    (0..count).map(register).collect()
}

fn qp_numbers(node: &mut Node) -> Result<Vec<u32>> {
    let config = QpConfig::rc(node.cq).depth(1);
    let create = |_| Ok(node.guest.create_qp(node.pd, &config)?.number);
    (0..SAMPLES).map(create).collect()
}

/// Random names fail these checks less than once in a billion runs.
#[track_caller]
fn expect_no_pattern(names: &[u32], bits: u32) {
    for bit in 0..bits {
        let set = names.iter().filter(|&name| name >> bit & 1 != 0).count();
        assert!((45..=155).contains(&set), "bit {bit} is set in {set} names");
    }
    let steps = names.windows(2).map(|pair| pair[1].wrapping_sub(pair[0]));
    assert!(HashSet::<u32>::from_iter(steps).len() > SAMPLES * 9 / 10);
}

#[test]
fn names_follow_no_pattern_and_differ_between_daemons() -> Result<()> {
    for transport in TRANSPORTS {
        let mut runs = Vec::new();
        for _ in 0..2 {
            let mut scene = Scene::new(transport)?;
            let node = &mut scene.culprit;
            let (keys, numbers) = (keys(node, SAMPLES)?, qp_numbers(node)?);
            expect_no_pattern(&keys, 32);
            expect_no_pattern(&numbers, 24);
            runs.push((keys, numbers));
        }
        assert!(runs[0].0 != runs[1].0 && runs[0].1 != runs[1].1);
    }
    Ok(())
}

#[test]
fn qp_numbers_that_must_be_handles_follow_no_pattern_either() -> Result<()> {
    let mut scene = Scene::new(Transport::VfioUser)?;
    let node = &mut scene.culprit;
    node.guest
        .link::<VfioUser>()
        .expect("that link")
        .driver_version = 19;
    node.guest.load_driver()?;
    node.reopen()?;
    expect_no_pattern(&qp_numbers(node)?, 15);
    Ok(())
}

#[test]
fn dead_key_does_not_come_back_when_one_handle_is_reused() -> Result<()> {
    let mut scene = Scene::with_keys(Transport::VfioUser, "max-mrs=1")?;
    let keys = keys(&mut scene.culprit, 2000)?;
    assert_eq!(
        HashSet::<u32>::from_iter(keys.iter().map(|key| key >> 8)).len(),
        keys.len()
    );
    Ok(())
}
