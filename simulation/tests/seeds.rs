//! The seeds that every change must pass. `cargo xtask simulate` runs more.

use std::collections::BTreeSet;

use pvrdma_simulation::{Fault, Outcome, simulate};

fn passing(seed: u64) -> Outcome {
    let outcome = simulate(seed);
    if let Some(report) = outcome.report(seed, 40) {
        panic!("{report}");
    }
    outcome
}

#[test]
fn all_holds_under_every_kind_of_fault() {
    let (mut faults, mut successes) = (BTreeSet::new(), 0);
    for outcome in (0..60).map(passing) {
        faults.extend(outcome.faults.into_keys());
        successes += outcome.successes;
    }
    assert_eq!(faults, BTreeSet::from(Fault::ALL));
    assert!(successes > 30_000, "only {successes} requests were checked");
}

#[test]
fn a_fleet_awaits_the_guests_of_a_daemon_that_ends_before_it_is_linked() {
    for seed in [2264, 3637, 200_002_585] {
        passing(seed);
    }
}

#[test]
fn a_fleet_awaits_a_guest_that_migrates_before_its_host_is_linked() {
    passing(400_002_958);
}

#[test]
fn a_write_that_is_copied_ahead_fails_on_unplugged_memory() {
    passing(500_014_749);
}

#[test]
fn no_datagram_is_sent_again_after_two_crashes_in_a_row() {
    for seed in [100_004_775, 100_012_860, 100_014_195] {
        passing(seed);
    }
}

#[test]
fn no_uc_message_arrives_again_by_a_path_that_a_guest_has_left() {
    for seed in [300_020_257, 300_020_478] {
        passing(seed);
    }
}

/// A guest that polls late, a hostile one at a new address, one that reboots without end, and
/// snapshots that get a write from a starved daemon's socket, or undo a reboot.
#[test]
fn the_model_raises_no_false_alarm() {
    for seed in [10_100_243, 10_700_677, 10_800_509, 100_013_947, 300_020_709] {
        passing(seed);
    }
}

#[test]
fn one_seed_gives_one_run() {
    let traces = Vec::from_iter((100..108).map(|seed| simulate(seed).trace));
    for (seed, trace) in (100..).zip(&traces) {
        let again = simulate(seed).trace;
        let difference = trace
            .iter()
            .zip(&again)
            .find(|(first, second)| first != second);
        assert_eq!(
            (difference, trace.len()),
            (None, again.len()),
            "seed {seed}"
        );
    }
    assert_eq!(BTreeSet::from_iter(&traces).len(), traces.len());
}
