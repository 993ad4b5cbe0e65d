//! The rigs whose second end is a guest on another host.

use anyhow::Result;
use pvrdma_conformance::cases::{self, Case, Need};
use pvrdma_conformance::end::End;
use pvrdma_conformance::endpoint::Endpoint;
use pvrdma_conformance::news::await_route;
use pvrdma_testkit::native::NativeEndpoint;

use super::{Rig, verbs};
use crate::host::{Host, Role};
use crate::host_cases::{fabric, native_programs};
use crate::remote::RemoteEndpoint;

/// A guest on each host.
pub struct Linked(pub Host);

impl Rig for Linked {
    fn name(&self) -> String {
        "verbs".into()
    }

    fn cases(&self) -> Vec<Case> {
        let own = cases::of_topic("fabric", fabric::CASES);
        everyday_cases().chain(own).collect()
    }

    fn objection(&self, case: &Case) -> Option<String> {
        verbs::objection(case).map(String::from)
    }

    fn endpoints(&self, case: &Case) -> Result<[Box<dyn Endpoint>; 2]> {
        let role = |network: &str| Role {
            network: network.into(),
            kernel: case.needs.contains(&Need::Gsi),
            ..Role::default()
        };
        let apart = case.needs.contains(&Need::SeparateNetworks);
        let far_role = Role {
            lossy: case.needs.contains(&Need::Loss),
            ..role(if apart { "blue" } else { "red" })
        };
        std::thread::scope(|scope| {
            let far = scope.spawn(|| RemoteEndpoint::open(self.0.peer, far_role));
            let (near, _) = self.0.guest(&role("red"))?;
            let far = far.join().expect("the thread does not panic")?;
            Ok([Box::new(near) as Box<dyn Endpoint>, Box::new(far)])
        })
    }

    fn prepare(&self, case: &Case, a: &mut End, b: &mut End) -> Result<()> {
        if case.needs.contains(&Need::SeparateNetworks) {
            return Ok(());
        }
        await_route(a, b)?;
        await_route(b, a)
    }
}

/// The cases that ask no more of an end than a remote one offers. A region's size is left to
/// the rigs of one host.
fn everyday_cases() -> impl Iterator<Item = Case> {
    let is_left_out = |need: &Need| matches!(need, Need::Device | Need::HugeMr);
    cases::all().filter(move |case| !case.needs.iter().any(is_left_out))
}

/// A process on this host's bare device, and a guest that was granted the other host's GID.
pub struct NativePeer(pub Host);

impl Rig for NativePeer {
    fn name(&self) -> String {
        "native_peer".into()
    }

    fn cases(&self) -> Vec<Case> {
        let moves_data = |case: &Case| {
            ["transfers::", "datagrams::"]
                .iter()
                .any(|topic| case.name.starts_with(topic))
        };
        let own = cases::of_topic("native_programs", native_programs::CASES);
        everyday_cases().filter(moves_data).chain(own).collect()
    }

    fn objection(&self, case: &Case) -> Option<String> {
        verbs::bare_objection(case).map(String::from)
    }

    fn endpoints(&self, _: &Case) -> Result<[Box<dyn Endpoint>; 2]> {
        let role = Role {
            network: "red".into(),
            granted: true,
            ..Role::default()
        };
        let guest = RemoteEndpoint::open(self.0.peer, role)?;
        Ok([
            Box::new(NativeEndpoint::open(&self.0.device)?),
            Box::new(guest),
        ])
    }
}
