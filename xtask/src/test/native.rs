//! The tests that cargo runs on the host.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use super::Tally;
use crate::{host, workspace};

/// Other programs ignore a test because it cannot run there.
const SLOW_TESTS: &[&str] = &["--test=faults", "--test=fleet", "--", "--ignored"];

pub fn run(filters: &[String], slow: bool, tally: &mut Tally) -> Result<()> {
    host::install(host::RUST_BUILD)?;
    host::install_test_tools()?;
    // The conformance suite's harness takes only one filter.
    let filters = filters
        .iter()
        .map(Some)
        .chain(filters.is_empty().then_some(None));
    for filter in filters {
        run_cargo(&["--"], filter, slow, tally)?;
        if slow {
            run_cargo(SLOW_TESTS, filter, slow, tally)?;
        }
    }
    Ok(())
}

fn run_cargo(
    arguments: &[&str],
    filter: Option<&String>,
    slow: bool,
    tally: &mut Tally,
) -> Result<()> {
    let mut cargo = Command::new("cargo")
        .current_dir(workspace::path(""))
        .args(["test", "--workspace", "--no-fail-fast"])
        .args(arguments)
        .args(filter)
        .envs(slow.then_some(("CONFORMANCE_SLOW", "1")))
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
