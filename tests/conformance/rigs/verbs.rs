//! The rigs of one host with an RDMA device: the verbs backend, and the bare device.

use std::process::Command;

use anyhow::Result;
use libtest_mimic::Failed;

use super::Rig;
use super::spawned::{Spawned, VHOST_USER};
use crate::cases::{Case, Need};
use crate::endpoint::Endpoint;
use crate::host::daemon_args;
use crate::native::NativeEndpoint;
use crate::support;

pub fn on_one_host(device: &str) -> Spawned {
    Spawned {
        name: "verbs".into(),
        daemon_args: daemon_args(device),
        transports: [VHOST_USER; 2],
        objection,
    }
}

pub fn selftest(device: &str) -> Result<(), Failed> {
    let mut command = Command::new(support::binary());
    let output = command.arg("selftest").args(daemon_args(device)).output()?;
    let report = String::from_utf8_lossy(&output.stdout);
    match output.status.success() && report.contains("every byte arrived") {
        true => Ok(()),
        false => Err(format!("{report}{}", String::from_utf8_lossy(&output.stderr)).into()),
    }
}

/// Why the verbs backend cannot run `case`.
pub fn objection(case: &Case) -> Option<&'static str> {
    let unmet = case.needs.iter().find_map(|need| match need {
        Need::LocalOrdering => Some("only the local backend promises this order"),
        Need::FastRegistration => Some("the verbs backend has no fast registration"),
        Need::Freeze => Some("host QPs cannot be frozen"),
        _ => None,
    });
    unmet.or_else(|| rxe_deviation(case))
}

/// Where rxe, on which these rigs are run, is unlike an adapter. `docs/two-hosts.md` has more.
fn rxe_deviation(_case: &Case) -> Option<&'static str> {
    None
}

/// No daemon: a check of the suite itself.
pub struct Bare(pub String);

impl Rig for Bare {
    fn name(&self) -> String {
        "bare".into()
    }

    fn objection(&self, case: &Case) -> Option<String> {
        bare_objection(case).map(String::from)
    }

    fn endpoints(&self, _: &Case) -> Result<[Box<dyn Endpoint>; 2]> {
        let open = || NativeEndpoint::open(&self.0);
        Ok([Box::new(open()?), Box::new(open()?)])
    }
}

/// Why `case` cannot run with an end directly on the host's device.
pub fn bare_objection(case: &Case) -> Option<&'static str> {
    let needs_device = case.needs.contains(&Need::Device);
    let objection_to_bare = needs_device.then_some("it needs guests of our device");
    objection_to_bare.or_else(|| objection(case))
}
