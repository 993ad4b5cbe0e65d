//! Where the two endpoints come from. A new rig is a file here, and a line in [`all`].

mod local;
mod spawned;
mod stock;

use std::sync::Arc;

use anyhow::Result;

use crate::cases::Case;
use crate::endpoint::Endpoint;

pub trait Rig: Send + Sync {
    fn name(&self) -> String;

    /// Why this rig cannot run `case`, if it cannot.
    fn objection(&self, case: &Case) -> Option<String>;

    /// Two fresh endpoints. Cases run side by side unless `--test-threads 1` is given.
    fn endpoints(&self, case: &Case) -> Result<[Box<dyn Endpoint>; 2]>;
}

pub fn all() -> Vec<Arc<dyn Rig>> {
    vec![
        Arc::new(local::over_vhost_user(1)),
        Arc::new(local::over_vhost_user(2)),
        Arc::new(stock::at_both_ends()),
        Arc::new(stock::at_the_first_end()),
        Arc::new(stock::at_the_second_end()),
    ]
}
