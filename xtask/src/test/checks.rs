//! Running checks of `tests/guest/suites` in one boot, with a verdict for each.

use std::collections::VecDeque;
use std::mem;
use std::time::Instant;

use anyhow::{Result, ensure};
use xshell::cmd;

use super::{PREFIX, Selection, Tally};
use crate::lab::{self, Interrupted, Job, Lab, Source};
use crate::workspace;

/// The exit status of a check that cannot run.
const SKIPPED: &str = "77";

/// Runs the selected checks of `suites` in one boot. `lab` is called only if there are some.
pub fn run(
    name: &str,
    suites: &[&str],
    check_seconds: u32,
    lab: impl FnOnce() -> Result<Lab>,
    selection: &Selection,
    tally: &mut Tally,
) -> Result<()> {
    let mut checks = list_checks(suites)?;
    checks.retain(|check| selection.includes(&full_name(name, check)));
    if checks.is_empty() {
        return Ok(());
    }
    println!("\nrunning {} checks in {name} guests", checks.len());
    let mut lab = lab()?;
    if let Err(reason) = lab.vmm.find() {
        for check in &checks {
            println!("test {} ... skipped: {reason}", full_name(name, check));
        }
        tally.skipped += checks.len();
        return Ok(());
    }
    lab.environment.extend([
        ("CHECKS".into(), checks.join(" ")),
        ("CHECK_SECONDS".into(), check_seconds.to_string()),
    ]);
    let mut report = Report {
        lab_name: name,
        pending: checks.into(),
        guests: lab.guests.into(),
        verbose: selection.verbose,
        current: Check::default(),
        since: Instant::now(),
        tally,
    };
    let job = Job::Script(workspace::path("tests/guest/run.sh"));
    match lab.run(&job, &mut |source, line| report.read(source, line)) {
        Err(error) if error.is::<Interrupted>() => return Err(error),
        ended => report.finish(ended),
    }
    Ok(())
}

/// The checks of `suites`, as `suite/name`. An entry of that form picks one check.
fn list_checks(suites: &[&str]) -> Result<Vec<String>> {
    let sh = workspace::shell()?;
    let mut checks = Vec::new();
    for &entry in suites {
        let suite = entry.split('/').next().unwrap_or(entry);
        let names = cmd!(sh, "sh tests/guest/check.sh {suite}").read()?;
        let all = names.lines().map(|name| format!("{suite}/{name}"));
        let picked: Vec<_> = all
            .filter(|check| entry == suite || entry == check)
            .collect();
        ensure!(!picked.is_empty(), "there is no check {entry}");
        checks.extend(picked);
    }
    Ok(checks)
}

fn full_name(lab_name: &str, check: &str) -> String {
    format!("{PREFIX}{lab_name}/{check}")
}

/// What the guests have said during one check.
#[derive(Default)]
struct Check {
    output: Vec<(Source, String)>,
    statuses: Vec<String>,
    skip_reason: String,
}

/// Turns the guests' output into one verdict per check.
struct Report<'a> {
    lab_name: &'a str,
    pending: VecDeque<String>,
    guests: usize,
    verbose: bool,
    current: Check,
    since: Instant,
    tally: &'a mut Tally,
}

impl Report<'_> {
    fn read(&mut self, source: Source, line: &str) {
        if let Some((_, result)) = line.split_once("@result ") {
            let (check, status) = result.split_once(' ').unwrap_or_default();
            let expected = self.pending.front().is_some_and(|next| next == check);
            let status = if expected { status } else { "out of step" };
            self.current.statuses.push(status.into());
            if self.current.statuses.len() == self.guests {
                self.conclude();
            }
        } else if let Some(reason) = line.strip_prefix("@skip ") {
            self.current.skip_reason = reason.into();
        } else if self.verbose || line.starts_with("note: ") {
            lab::print(source, line);
        } else {
            self.current.output.push((source, line.into()));
        }
    }

    fn conclude(&mut self) {
        let check = mem::take(&mut self.current);
        let name = full_name(self.lab_name, &self.pending.pop_front().unwrap_or_default());
        let seconds = mem::replace(&mut self.since, Instant::now())
            .elapsed()
            .as_secs();
        let statuses = || check.statuses.iter();
        if statuses().all(|status| status == "0") {
            println!("test {name} ... ok ({seconds} s)");
            self.tally.passed += 1;
        } else if statuses().all(|status| status == "0" || status == SKIPPED) {
            println!("test {name} ... skipped: {}", check.skip_reason);
            self.tally.skipped += 1;
        } else {
            self.fail(name, &check, &format!("{seconds} s"));
        }
    }

    /// Fails whatever the lab's end has left without a verdict.
    fn finish(mut self, ended: Result<()>) {
        if let Err(error) = ended {
            let check = mem::take(&mut self.current);
            let name = self.pending.pop_front().unwrap_or("shutdown".into());
            self.fail(
                full_name(self.lab_name, &name),
                &check,
                &format!("{error:#}"),
            );
        }
        while let Some(name) = self.pending.pop_front() {
            self.fail(
                full_name(self.lab_name, &name),
                &Check::default(),
                "not run",
            );
        }
    }

    fn fail(&mut self, name: String, check: &Check, detail: &str) {
        println!("test {name} ... FAILED ({detail})");
        for (source, line) in &check.output {
            lab::print(*source, line);
        }
        self.tally.failed.push(name);
    }
}
