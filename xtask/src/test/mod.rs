//! `cargo xtask test`: cargo's tests, then the checks in real guests.

mod guests;
mod native;

use anyhow::{Result, ensure};
use clap::Args;

use crate::lab::Lab;

#[derive(Args)]
pub struct Selection {
    /// Run only the tests whose name contains this; those in guests start with "guest/"
    #[arg(default_value = "", hide_default_value = true)]
    filter: String,
    /// Add the long tests: rdma-core's own suite, NVMe over Fabrics, UCX, libfabric, Open MPI
    #[arg(long)]
    slow: bool,
    /// Show what guests print, even for checks that pass
    #[arg(long)]
    verbose: bool,
}

#[derive(Default)]
struct Tally {
    passed: usize,
    /// The names of the tests that failed.
    failed: Vec<String>,
    skipped: usize,
}

pub fn run(selection: &Selection, lab: &Lab) -> Result<()> {
    let mut tally = Tally::default();
    if !selection.filter.starts_with(guests::PREFIX) {
        native::run(&selection.filter, &mut tally)?;
    }
    guests::run(selection, lab, &mut tally)?;

    let (passed, failed, skipped) = (tally.passed, tally.failed.len(), tally.skipped);
    let filter = &selection.filter;
    ensure!(passed + failed + skipped > 0, "no test matches {filter:?}");
    for name in &tally.failed {
        println!("failed: {name}");
    }
    println!("{passed} passed, {failed} failed, {skipped} skipped");
    ensure!(failed == 0, "some tests failed");
    Ok(())
}
