//! `cargo xtask test`: cargo's tests, then the checks in real guests.

mod checks;
mod doctor;
mod guests;
mod hosts;
mod installed;
mod kernels;
mod migrations;
mod native;
mod qemus;

use anyhow::{Result, ensure};
use clap::Args;

use crate::lab::Lab;

/// Starts the name of every test that cargo does not run.
const PREFIX: &str = "guest/";

#[derive(Args)]
pub struct Selection {
    /// Run only the tests whose name contains one of these; those in guests start with "guest/"
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    /// Add the long tests: rdma-core's own suite, NVMe over Fabrics, HPC stacks, scale, nested guests, other kernels, installing
    #[arg(long)]
    slow: bool,
    /// Show what guests print, even for checks that pass
    #[arg(long)]
    verbose: bool,
}

impl Selection {
    fn includes(&self, name: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|filter| name.contains(filter))
    }

    fn is_guests_only(&self) -> bool {
        let mut filters = self.filters.iter();
        !self.filters.is_empty() && filters.all(|filter| filter.starts_with(PREFIX))
    }
}

#[derive(Default)]
struct Tally {
    passed: usize,
    /// The names of the tests that failed.
    failed: Vec<String>,
    skipped: usize,
}

impl Tally {
    /// Prints and counts the verdict of a test that ran on the host.
    fn record(&mut self, name: String, outcome: Result<()>) {
        match outcome {
            Ok(()) => {
                println!("test {name} ... ok");
                self.passed += 1;
            }
            Err(error) => {
                println!("test {name} ... FAILED ({error:#})");
                self.failed.push(name);
            }
        }
    }
}

pub fn run(selection: &Selection, lab: &Lab) -> Result<()> {
    let mut tally = Tally::default();
    if !selection.is_guests_only() {
        native::run(&selection.filters, selection.slow, &mut tally)?;
    }
    doctor::run(selection, lab, &mut tally);
    guests::run(selection, lab, &mut tally)?;
    qemus::run(selection, lab, &mut tally)?;
    hosts::run(selection, lab, &mut tally)?;
    if selection.slow {
        migrations::run(selection, lab, &mut tally)?;
        kernels::run(selection, lab, &mut tally)?;
        installed::run(selection, lab, &mut tally)?;
    }

    let (passed, failed, skipped) = (tally.passed, tally.failed.len(), tally.skipped);
    let filters = selection.filters.join(" or ");
    ensure!(passed + failed + skipped > 0, "no test matches {filters}");
    for name in &tally.failed {
        println!("failed: {name}");
    }
    println!("{passed} passed, {failed} failed, {skipped} skipped");
    ensure!(failed == 0, "some tests failed");
    Ok(())
}
