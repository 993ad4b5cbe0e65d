//! The rigs of one host with an RDMA device: the verbs backend, and the bare device.

use std::sync::Arc;

use anyhow::Result;
use pvrdma_conformance::adapter::Adapter;
use pvrdma_conformance::cases::{self, Case};
use pvrdma_conformance::endpoint::Endpoint;
use pvrdma_testkit::native::NativeEndpoint;
use pvrdma_testkit::verbs_args;

use super::Rig;
use super::spawned::{Spawned, VHOST_USER};
use super::tcp::Apart;
use crate::host;
use crate::host_cases::host_device;

pub struct OneHost(Spawned);

pub fn on_one_host(device: &str) -> OneHost {
    OneHost(Spawned {
        name: "verbs".into(),
        daemon_args: verbs_args(device),
        transports: [VHOST_USER; 2],
        objection,
    })
}

impl Rig for OneHost {
    fn name(&self) -> String {
        self.0.name()
    }

    fn cases(&self) -> Vec<Case> {
        let own = cases::of_topic("host_device", host_device::CASES);
        cases::all().chain(own).collect()
    }

    fn objection(&self, case: &Case) -> Option<String> {
        self.0.objection(case)
    }

    fn endpoints(&self, case: &Case) -> Result<[Box<dyn Endpoint>; 2]> {
        self.0.endpoints(case)
    }
}

/// The rig that takes the place of all others, if the environment asks for one.
pub fn variant(device: &str) -> Option<Arc<dyn Rig>> {
    if std::env::var_os("CONFORMANCE_AUTO").is_some() {
        let apart = Spawned {
            daemon_args: vec![format!("--ib-device={device}")],
            objection: objection_by_default,
            ..on_one_host(device).0
        };
        return Some(Arc::new(Apart("auto", apart)));
    }
    // The layer is preloaded into every program.
    std::env::var_os("ADAPTER").map(|_| Arc::new(on_one_host(device)) as _)
}

/// The device that the cases run on, or the one that the layer makes of it.
fn adapter() -> Adapter {
    let usual = Adapter {
        is_rxe: host::has_rxe(),
        ..Adapter::AMPLE
    };
    let modest = Adapter {
        inline_bytes: 96,
        has_open_qps: true,
        ..usual
    };
    match std::env::var("ADAPTER").as_deref() {
        Ok("mlx5") => Adapter {
            queue_depth: 4096,
            ..usual
        },
        Ok("bnxt_re") => Adapter {
            sges: 6,
            has_windows: false,
            ..modest
        },
        Ok("irdma") => Adapter {
            sges: 13,
            has_srqs: false,
            reuses_qps: false,
            ..modest
        },
        _ => usual,
    }
}

pub fn objection(case: &Case) -> Option<&'static str> {
    adapter().objection_through_the_daemon(case)
}

pub fn bare_objection(case: &Case) -> Option<&'static str> {
    adapter().objection_when_bare(case)
}

fn objection_by_default(case: &Case) -> Option<&'static str> {
    // These take no adapter, and the rest of the newer verbs are not offered.
    let topics = ["resizing::", "unreliable::", "multicast::"];
    let is_offered = topics.iter().any(|topic| case.name.starts_with(topic));
    objection(case).filter(|_| !is_offered)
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
