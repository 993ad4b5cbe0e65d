//! Where the two endpoints come from. A new rig is a file here, and a line in [`all`].

mod adapters;
mod bare_metal;
mod host_limits;
mod kernel_users;
mod local;
mod paths;
mod restarting;
mod restarts;
mod restoring;
mod selftest;
mod spawned;
mod stock;
mod tcp;
mod two_hosts;
mod verbs;

use std::sync::Arc;

use anyhow::Result;
use libtest_mimic::Trial;
use pvrdma_conformance::cases::{self, Case};
use pvrdma_conformance::end::End;
use pvrdma_conformance::endpoint::Endpoint;
use pvrdma_testkit::ib_device;

use crate::host::Host;

pub trait Rig: Send + Sync {
    fn name(&self) -> String;

    fn cases(&self) -> Vec<Case> {
        cases::all().collect()
    }

    /// Why this rig cannot run `case`, if it cannot.
    fn objection(&self, case: &Case) -> Option<String>;

    /// Two fresh endpoints. Cases run side by side unless `--test-threads 1` is given.
    fn endpoints(&self, case: &Case) -> Result<[Box<dyn Endpoint>; 2]>;

    /// Returns once the ends can reach each other.
    fn prepare(&self, _: &Case, _: &mut End, _: &mut End) -> Result<()> {
        Ok(())
    }
}

/// The rigs of this machine. Those that need an RDMA device run instead where one is named.
pub fn all() -> Vec<Arc<dyn Rig>> {
    if let Some(host) = Host::from_environment() {
        return vec![
            Arc::new(two_hosts::NativePeer(host.clone())),
            Arc::new(two_hosts::Linked(host)),
        ];
    }
    if let Some(rig) = ib_device().and_then(|device| verbs::variant(&device)) {
        return vec![rig];
    }
    if let Some(device) = ib_device() {
        return vec![
            Arc::new(verbs::on_one_host(&device)),
            Arc::new(verbs::Bare(device)),
        ];
    }
    let mut rigs: Vec<Arc<dyn Rig>> = vec![
        Arc::new(local::over_vhost_user(1)),
        Arc::new(local::over_vhost_user(2)),
        Arc::new(restoring::Restoring),
        Arc::new(stock::at_both_ends()),
        Arc::new(stock::at_the_first_end()),
        Arc::new(stock::at_the_second_end()),
        Arc::new(tcp::Apart("vhost_user_tcp", local::over_vhost_user(2))),
        Arc::new(tcp::Apart("vfio_user_tcp", stock::at_both_ends())),
    ];
    if std::env::var_os("CONFORMANCE_SLOW").is_some() {
        rigs.push(Arc::new(restarting::Restarting));
    }
    rigs
}

/// The tests on a named RDMA device that are no case between two endpoints. Some change the host,
/// so only a lab guest runs them, which is also where the layer is built.
pub fn other_trials() -> Vec<Trial> {
    let is_due = |device: &String| {
        std::env::var_os("ADAPTER_LAYER").is_some() && verbs::variant(device).is_none()
    };
    let Some(device) = ib_device().filter(is_due) else {
        return Vec::new();
    };
    let mut trials = Vec::new();
    for (topic, checks) in [
        ("host_limits", host_limits::CHECKS),
        ("adapters", adapters::CHECKS),
        ("restarts", restarts::CHECKS),
        ("kernel_users", kernel_users::CHECKS),
        ("bare_metal", bare_metal::CHECKS),
        ("paths", paths::CHECKS),
        ("selftest", selftest::CHECKS),
    ] {
        trials.extend(checks.iter().map(|&(name, check)| {
            let device = device.clone();
            Trial::test(format!("verbs::{topic}::{name}"), move || {
                Ok(check(&device)?)
            })
        }));
    }
    trials
}
