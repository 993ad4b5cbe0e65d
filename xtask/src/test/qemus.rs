//! Our device on each QEMU, chipset and firmware, beside real disks, and over the daemon's end.

use std::time::Duration;

use anyhow::Result;

use super::{PREFIX, Selection, Tally, checks};
use crate::lab::Chipset::{self, I440fx, Q35};
use crate::lab::Firmware::{self, Ovmf, SeaBios};
use crate::lab::{self, Board, Disks, Job, Lab, Qemu};
use crate::workspace;

const CHECK_SECONDS: u32 = 240;

/// `lifecycle` ends in a reboot, through the firmware.
const ALL: &[&str] = &[
    "pingpong",
    "perftest",
    "cm",
    "lifecycle",
    "carrier",
    "restart",
];

/// `old-qemu` has what these do in place of the last two checks of `restart`.
const BEFORE_9_1: &[&str] = &[
    "pingpong",
    "perftest",
    "cm",
    "lifecycle",
    "carrier",
    "restart/stopped",
    "restart/killed",
    "restart/paused",
    "restart/long-absence",
    "restart/loaded-meanwhile",
    "old-qemu",
];

pub fn run(selection: &Selection, base: &Lab, tally: &mut Tally) -> Result<()> {
    let lab = |qemu, board| Lab {
        qemu: Some(qemu),
        board,
        timeout: Some(Duration::from_secs(1800)),
        ..base.clone()
    };
    let mut run = |name, suites, lab: Lab| {
        checks::run(name, suites, CHECK_SECONDS, || Ok(lab), selection, tally)
    };
    let plain = Board {
        has_spare_device: true,
        ..Board::default()
    };
    run("qemu", &["carrier", "restart"], lab(Qemu::V10_0, plain))?;
    if !selection.slow {
        return Ok(());
    }

    run(
        "qemu-7.2-i440fx-seabios",
        BEFORE_9_1,
        lab(Qemu::V7_2, booted(I440fx, SeaBios, false)),
    )?;
    run(
        "qemu-10.0-q35-ovmf",
        ALL,
        lab(Qemu::V10_0, booted(Q35, Ovmf, false)),
    )?;
    run(
        "qemu-11.1-q35-seabios",
        ALL,
        lab(Qemu::V11_1, booted(Q35, SeaBios, true)),
    )?;
    let without_module = Lab {
        guests: 1,
        clean: true,
        ..lab(Qemu::V10_0, booted(I440fx, Ovmf, true))
    };
    run("qemu-no-module", &["carrier/disks"], without_module)?;
    let test_device = Board {
        has_test_device: true,
        ..Board::default()
    };
    let suites = &["pingpong", "cm/rping-ipv4", "lifecycle"];
    run("qemu-test-device", suites, lab(Qemu::V11_1, test_device))?;

    // No check, as the guests lose their shared folders.
    let name = format!("{PREFIX}qemu/suspend");
    if selection.includes(&name) {
        let job = Job::Script(workspace::path("tests/guest/suspend.sh"));
        let lab = lab(Qemu::V10_0, Board::default());
        tally.record(name, lab.run(&job, &mut lab::print));
    }
    Ok(())
}

fn booted(chipset: Chipset, firmware: Firmware, first_precedes_our_device: bool) -> Board {
    Board {
        chipset,
        disks: Some(Disks {
            firmware,
            first_precedes_our_device,
        }),
        has_spare_device: true,
        ..Board::default()
    }
}
