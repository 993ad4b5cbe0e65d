//! The Rust guests' suites on the verbs backend. Lab guests with rxe play the hosts.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use xshell::cmd;

use super::guests::SLOW_PACKAGES;
use super::{PREFIX, Selection, Tally, checks};
use crate::lab::{self, Backend, Interrupted, Job, Lab, Source};
use crate::programs::Programs;
use crate::workspace;

/// One boot.
struct Plan {
    name: &'static str,
    /// One of cargo's test targets.
    suite: &'static str,
    slow: bool,
    hosts: u8,
    /// What makes the suite offer this plan's rigs, and no others.
    environment: &'static [(&'static str, &'static str)],
}

/// Where the guest builds what makes rxe behave as an adapter.
const LAYER: (&str, &str) = ("ADAPTER_LAYER", "/tmp/layer.so");
const RXE: (&str, &str) = ("CONFORMANCE_IB_DEVICE", "rxe0");

const fn variant(name: &'static str, environment: &'static [(&'static str, &'static str)]) -> Plan {
    Plan {
        name,
        suite: "conformance",
        slow: true,
        hosts: 1,
        environment,
    }
}

const PLANS: &[Plan] = &[
    Plan {
        name: "one-host",
        suite: "conformance",
        slow: false,
        hosts: 1,
        environment: &[RXE, LAYER],
    },
    Plan {
        name: "two-hosts",
        suite: "conformance",
        slow: true,
        hosts: 2,
        environment: &[RXE, ("CONFORMANCE_HOSTS", "192.0.2.1,192.0.2.2")],
    },
    Plan {
        name: "host-scale",
        suite: "scale",
        slow: true,
        hosts: 1,
        environment: &[RXE],
    },
    variant("as-mlx5", &[RXE, LAYER, ("ADAPTER", "mlx5")]),
    variant("as-bnxt_re", &[RXE, LAYER, ("ADAPTER", "bnxt_re")]),
    variant("as-irdma", &[RXE, LAYER, ("ADAPTER", "irdma")]),
    variant("auto", &[RXE, ("CONFORMANCE_AUTO", "1")]),
];

/// The cases that keep an emulated rxe busy for long, which are left to `--slow`.
const LONG_CASES: &[&str] = &[
    "::every_case_passes",
    "::queues_16384_deep",
    "::sixteen_thousand_deep",
    "::long_messages",
    "::region_of_one_gibibyte",
    "::atomics_from_both_ends_lose_no_update",
    "::no_wake_up_is_lost_between_poll_and_arm",
];

pub fn run(selection: &Selection, base: &Lab, tally: &mut Tally) -> Result<()> {
    for plan in PLANS.iter().filter(|plan| plan.may_match(selection)) {
        let programs = Programs::for_tests(base, plan.suite)?;
        let cases = plan.cases(&programs.path(plan.suite))?.into_iter();
        let is_quick = |case: &str| !LONG_CASES.iter().any(|long| case.ends_with(long));
        let (cases, others): (Vec<_>, _) = cases.partition(|case| {
            (selection.slow || is_quick(case)) && selection.includes(&plan.full_name(case))
        });
        if !cases.is_empty() {
            println!("\nrunning {} cases in {}", cases.len(), plan.name);
            fs::write(programs.path("skipped"), others.join("\n"))?;
            plan.run(programs.on_rxe(base, plan.hosts), cases, tally)?;
        }
    }
    match selection.slow {
        true => run_bare_metal(selection, base, tally),
        false => Ok(()),
    }
}

/// A real guest against its host's own programs, whose script takes the daemon's place.
fn run_bare_metal(selection: &Selection, base: &Lab, tally: &mut Tally) -> Result<()> {
    const NAME: &str = "verbs";
    const CHECK_SECONDS: u32 = 300;
    let programs = Programs::new()?;
    let mut lab = Lab {
        guests: 1,
        backend: Backend::Verbs,
        memory: "512M".into(),
        packages: SLOW_PACKAGES.iter().map(|&name| name.into()).collect(),
        shares: vec![(
            programs.path(""),
            Programs::in_guest("").display().to_string(),
        )],
        timeout: Some(Duration::from_secs(1200)),
        ..base.clone()
    };
    let full_name = format!("{PREFIX}{NAME}/bare-metal");
    if lab::nested::host_lacks(&lab).is_none() && selection.includes(&full_name) {
        println!("test {full_name} ... skipped: it would change this host's network");
        tally.skipped += 1;
        return Ok(());
    }
    let lab = || {
        let daemon = base
            .daemon
            .clone()
            .map_or_else(workspace::release_daemon, Ok)?;
        programs.add(&daemon, "pvrdmad")?;
        let script = workspace::path("tests/guest/adapters/plain-host.sh");
        let (daemon, stand_in) = (programs.path("pvrdmad"), programs.path("stand-in"));
        fs::write(
            &stand_in,
            format!("#!/bin/sh\nexec sh {script:?} {daemon:?} \"$@\"\n"),
        )?;
        fs::set_permissions(&stand_in, fs::Permissions::from_mode(0o755))?;
        lab.daemon = Some(stand_in);
        Ok(lab)
    };
    checks::run(NAME, &["bare-metal"], CHECK_SECONDS, lab, selection, tally)
}

impl Plan {
    fn full_name(&self, case: &str) -> String {
        format!("{PREFIX}{}/{case}", self.name)
    }

    /// Spares the build when the filters name other labs.
    fn may_match(&self, selection: &Selection) -> bool {
        let start = self.full_name("");
        let fits = |filter: &String| filter.starts_with(&start) || start.starts_with(filter);
        (selection.slow || !self.slow)
            && (!selection.is_guests_only() || selection.filters.iter().any(fits))
    }

    fn cases(&self, suite: &Path) -> Result<Vec<String>> {
        let sh = workspace::shell()?;
        let list = cmd!(sh, "{suite} --list").envs(self.environment.iter().copied());
        let list = list.read()?;
        let cases = list.lines().filter_map(|line| line.strip_suffix(": test"));
        Ok(cases.map(String::from).collect())
    }

    fn run(&self, mut lab: Lab, mut pending: Vec<String>, tally: &mut Tally) -> Result<()> {
        let environment = self.environment.iter();
        let environment = environment.map(|&(name, value)| (name.into(), value.into()));
        lab.environment.extend(environment);
        lab.environment.push(("SUITE".into(), self.suite.into()));
        lab.timeout = Some(Duration::from_secs(1800));
        let job = Job::Script(workspace::path("tests/guest/conformance.sh"));
        let ended = lab.run(&job, &mut |source, line| {
            let verdict = line
                .strip_prefix("test ")
                .filter(|_| source == Source::Job(1));
            let Some((case, verdict)) = verdict.and_then(|rest| rest.split_once(" ... ")) else {
                return lab::print(source, line);
            };
            let case = case.trim_end();
            println!("test {} ... {verdict}", self.full_name(case));
            match verdict {
                "ok" => tally.passed += 1,
                _ if verdict.starts_with("ignored") => tally.skipped += 1,
                _ => return,
            }
            pending.retain(|other| other != case);
        });
        match ended {
            Err(error) if error.is::<Interrupted>() => return Err(error),
            Err(error) => {
                println!("{}: {error:#}", self.name);
                if pending.is_empty() {
                    pending.push("shutdown".into());
                }
            }
            Ok(()) => {}
        }
        let failed = pending.iter().map(|case| self.full_name(case));
        tally.failed.extend(failed);
        Ok(())
    }
}
