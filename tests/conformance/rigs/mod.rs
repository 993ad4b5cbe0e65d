//! Where the two endpoints come from. A new rig is a file here, and a line in [`all`].

mod local;
mod spawned;
mod stock;
mod verbs;

use std::sync::Arc;

use anyhow::Result;
use libtest_mimic::Trial;

use crate::cases::Case;
use crate::endpoint::Endpoint;

pub trait Rig: Send + Sync {
    fn name(&self) -> String;

    /// Why this rig cannot run `case`, if it cannot.
    fn objection(&self, case: &Case) -> Option<String>;

    /// Two fresh endpoints. Cases run side by side unless `--test-threads 1` is given.
    fn endpoints(&self, case: &Case) -> Result<[Box<dyn Endpoint>; 2]>;
}

/// The rigs of this machine. Those that need an RDMA device run instead where one is named.
pub fn all() -> Vec<Arc<dyn Rig>> {
    if let Some(device) = ib_device() {
        return vec![
            Arc::new(verbs::on_one_host(&device)),
            Arc::new(verbs::Bare(device)),
        ];
    }
    vec![
        Arc::new(local::over_vhost_user(1)),
        Arc::new(local::over_vhost_user(2)),
        Arc::new(stock::at_both_ends()),
        Arc::new(stock::at_the_first_end()),
        Arc::new(stock::at_the_second_end()),
    ]
}

/// The tests on a named RDMA device that are no case between two endpoints.
pub fn other_trials() -> Vec<Trial> {
    let selftest =
        |device: String| Trial::test("verbs::selftest", move || verbs::selftest(&device));
    ib_device().map(selftest).into_iter().collect()
}

fn ib_device() -> Option<String> {
    std::env::var("CONFORMANCE_IB_DEVICE").ok()
}
