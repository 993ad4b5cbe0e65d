//! One suite of RDMA behaviour, run on every rig: each transport and backend, and what else can
//! provide two endpoints. A test is named `rig::topic::case`.

mod host;
mod host_cases;
mod remote;
mod rigs;

use std::sync::Arc;

use libtest_mimic::{Arguments, Completion, Trial};
use pvrdma_conformance::cases::Case;
use pvrdma_conformance::end::End;

use crate::host::Host;
use crate::rigs::Rig;

fn main() -> std::process::ExitCode {
    if std::env::var_os("CONFORMANCE_AGENT").is_some() {
        let host = Host::from_environment().expect("the hosts are named");
        remote::serve(&host).expect("the agent serves");
    }
    let mut trials = rigs::other_trials();
    for rig in rigs::all() {
        for case in rig.cases() {
            let (name, rig) = (format!("{}::{}", rig.name(), case.name), Arc::clone(&rig));
            trials.push(Trial::ignorable_test(name, move || Ok(run(&*rig, &case))));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn run(rig: &dyn Rig, case: &Case) -> Completion {
    if let Some(reason) = rig.objection(case) {
        return Completion::ignored_with(reason);
    }
    let endpoints = rig.endpoints(case).expect("the rig starts");
    let [mut a, mut b] = endpoints.map(|endpoint| End::new(endpoint).expect("an endpoint opens"));
    (a.on_rxe, b.on_rxe) = (host::has_rxe(), host::has_rxe());
    // A panic while the endpoints live makes their daemon show its log.
    let prepared = rig.prepare(case, &mut a, &mut b);
    let ran = prepared.and_then(|()| (case.run)(&mut a, &mut b));
    ran.unwrap_or_else(|error| panic!("{error:?}"));
    Completion::Completed
}
