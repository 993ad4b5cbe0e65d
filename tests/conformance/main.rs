//! One suite of RDMA behaviour, run on every rig: each transport and backend, and what else can
//! provide two endpoints. A test is named `rig::topic::case`.

mod cases;
mod end;
mod endpoint;
mod native;
mod rigs;
#[path = "../support/mod.rs"]
mod support;

use std::sync::Arc;

use libtest_mimic::{Arguments, Completion, Trial};

use crate::cases::Case;
use crate::end::End;
use crate::rigs::Rig;

fn main() -> std::process::ExitCode {
    let mut trials = rigs::other_trials();
    for rig in rigs::all() {
        for case in cases::all() {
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
    // A panic while the endpoints live makes their daemon show its log.
    (case.run)(&mut a, &mut b).unwrap_or_else(|error| panic!("{error:?}"));
    Completion::Completed
}
