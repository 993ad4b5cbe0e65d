//! The tests that cargo runs on the host.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use super::Tally;
use crate::{host, workspace};

pub fn run(filters: &[String], tally: &mut Tally) -> Result<()> {
    host::install(host::RUST_BUILD)?;
    host::install_promtool()?;
    if filters.is_empty() {
        return run_cargo(None, tally);
    }
    // The conformance suite's harness takes only one filter.
    (filters.iter()).try_for_each(|filter| run_cargo(Some(filter), tally))
}

fn run_cargo(filter: Option<&String>, tally: &mut Tally) -> Result<()> {
    let mut cargo = Command::new("cargo")
        .current_dir(workspace::path(""))
        .args(["test", "--workspace", "--no-fail-fast", "--"])
        .args(filter)
        .stdout(Stdio::piped())
        .spawn()?;
    let failed_before = tally.failed.len();
    for line in BufReader::new(cargo.stdout.take().context("no pipe")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        println!("{line}");
        count(&line, tally);
    }
    // A build error or a crashed test program prints no verdict.
    if !cargo.wait()?.success() && tally.failed.len() == failed_before {
        tally.failed.push("cargo test".into());
    }
    Ok(())
}

/// Counts a line of libtest's output, if it gives the verdict of a test.
fn count(line: &str, tally: &mut Tally) {
    match line
        .strip_prefix("test ")
        .and_then(|rest| rest.split_once(" ... "))
    {
        Some((_, "ok")) => tally.passed += 1,
        Some((name, "FAILED")) => tally.failed.push(name.into()),
        Some((_, verdict)) if verdict.starts_with("ignored") => tally.skipped += 1,
        _ => {}
    }
}
