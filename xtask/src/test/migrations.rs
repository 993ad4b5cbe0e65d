//! Guests that move between hosts, and daemons that end, under each VMM.

use std::env;
use std::time::Duration;

use anyhow::Result;

use super::guests::SLOW_PACKAGES;
use super::{Selection, Tally, checks};
use crate::lab::{Lab, Qemu, Vmm};

const CHECK_SECONDS: u32 = 600;
/// Unless the variable of this name says otherwise.
const SOAK_SECONDS: u32 = 240;

/// The other checks need QEMU's own monitor.
const LIBVIRT: &[&str] = &[
    "migration/timed",
    "migration/there-and-back",
    "migration/storage",
    "migration/snapshots",
];

/// Version 53 migrates no guest whose device it has reconnected or has received in a migration.
const CLOUD_HYPERVISOR: &[&str] = &["migration/once", "migration/restarts"];

pub fn run(selection: &Selection, base: &Lab, tally: &mut Tally) -> Result<()> {
    let lab = |vmm, qemu, hosts| Lab {
        vmm,
        qemu,
        hosts,
        memory: "768M".into(),
        packages: SLOW_PACKAGES.iter().map(|&name| name.into()).collect(),
        timeout: Some(Duration::from_secs(1800)),
        ..base.clone()
    };
    let mut run = |name, suites, lab: Lab| {
        checks::run(name, suites, CHECK_SECONDS, || Ok(lab), selection, tally)
    };
    let all = &["migration"];
    run("migration-7.2", all, lab(Vmm::Qemu, Some(Qemu::V7_2), 2))?;
    run("migration-11.1", all, lab(Vmm::Qemu, Some(Qemu::V11_1), 3))?;
    run("migration-libvirt", LIBVIRT, lab(Vmm::Libvirt, None, 2))?;
    let small = Lab {
        memory: "384M".into(),
        ..lab(Vmm::CloudHypervisor, None, 2)
    };
    run("migration-cloud-hypervisor", CLOUD_HYPERVISOR, small)?;

    let seconds: u32 = env::var("SOAK_SECONDS").map_or(Ok(SOAK_SECONDS), |it| it.parse())?;
    let limit = seconds + 2 * CHECK_SECONDS;
    let soak = Lab {
        environment: vec![("SOAK_SECONDS".into(), seconds.to_string())],
        timeout: Some(Duration::from_secs((limit + CHECK_SECONDS).into())),
        ..lab(Vmm::Qemu, None, 2)
    };
    checks::run("moving", &["soak"], limit, || Ok(soak), selection, tally)
}
