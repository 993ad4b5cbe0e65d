//! The local backend, where each device is made anew from its saved state before each step.

use anyhow::Result;
use pvrdma_conformance::cases::Case;
use pvrdma_conformance::endpoint::Endpoint;

use super::Rig;
use super::local::over_vhost_user;

pub struct Restoring;

impl Rig for Restoring {
    fn name(&self) -> String {
        "vhost_user_restoring".into()
    }

    fn objection(&self, case: &Case) -> Option<String> {
        let unplugs = case.name.ends_with("unplugged_memory_is_out_of_reach");
        unplugs.then(|| "state whose memory has gone is refused".into())
    }

    fn endpoints(&self, case: &Case) -> Result<[Box<dyn Endpoint>; 2]> {
        let mut endpoints = over_vhost_user(1).endpoints(case)?;
        let has_datagrams = Default::default();
        for guest in endpoints
            .iter_mut()
            .filter_map(|endpoint| endpoint.as_guest())
        {
            guest.restore_before_each_step(&has_datagrams);
        }
        Ok(endpoints)
    }
}
