//! Our module on other kernels than Debian 13's.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::{Selection, Tally, checks};
use crate::kernel::Kernel;
use crate::lab::Lab;

const KERNELS: &[(&str, Kernel)] = &[
    ("debian12-kernel", Kernel::Debian12),
    ("backports-kernel", Kernel::Backports),
    ("checked-kernel", Kernel::Checked),
];

/// Between them they reach all that `guest/module/compat.h` covers.
const SUITES: &[&str] = &["pingpong", "cm", "lifecycle", "provider"];

pub fn run(selection: &Selection, base: &Lab, tally: &mut Tally) -> Result<()> {
    for &(name, kernel) in KERNELS {
        let lab = || {
            let version = kernel.tree()?.kernel_version()?;
            let usual = Kernel::default().tree()?.kernel_version()?;
            ensure!(version != usual, "{name} would boot Debian 13's own kernel");
            println!("on Linux {version}");
            Ok(Lab {
                kernel,
                timeout: Some(Duration::from_secs(900)),
                ..base.clone()
            })
        };
        checks::run(name, SUITES, 180, lab, selection, tally)?;
    }
    let checked = Lab {
        guests: 1,
        cpus: 2,
        kernel: Kernel::Checked,
        timeout: Some(Duration::from_secs(1200)),
        ..base.clone()
    };
    checks::run(
        "checked-kernel",
        &["storm"],
        900,
        || Ok(checked),
        selection,
        tally,
    )
}
