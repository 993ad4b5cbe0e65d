//! Stock guests, whose daemon is restarted and hands them over before each step.

use std::sync::Arc;

use anyhow::Result;
use nix::sys::signal::Signal;
use parking_lot::Mutex;
use pvrdma_conformance::cases::{Case, DAEMON_ARGUMENT, Need};
use pvrdma_conformance::endpoint::{Endpoint, GuestEndpoint};
use pvrdma_driver::{Node, numbered_gid};
use pvrdma_testkit::{Daemon, service_command};
use pvrdmad::config::Transport;

use super::{Rig, stock};

pub struct Restarting;

impl Rig for Restarting {
    fn name(&self) -> String {
        "vfio_user_restarting".into()
    }

    fn objection(&self, case: &Case) -> Option<String> {
        let unplugs = case.name.ends_with("unplugged_memory_is_out_of_reach");
        let asks = case.needs.contains(&Need::OwnDaemon);
        (stock::at_both_ends().objection(case))
            .or(asks.then(|| "each daemon has its own log and counters".into()))
            .or(unplugs.then(|| "state whose memory has gone is refused".into()))
    }

    fn endpoints(&self, case: &Case) -> Result<[Box<dyn Endpoint>; 2]> {
        let [first, second] = stock::at_both_ends().device_options(case);
        let daemon = Daemon::launch(service_command(), &[&first, &second], &[DAEMON_ARGUMENT])?;
        let (daemon, has_datagrams) = (Arc::new(Mutex::new(daemon)), Default::default());
        let endpoint = |device: usize| -> Result<Box<dyn Endpoint>> {
            let guest = daemon.lock().guest_over(Transport::VfioUser, device)?;
            let mut endpoint = GuestEndpoint::new(Node::new(guest, numbered_gid(device))?, None);
            endpoint.restore_before_each_step(&has_datagrams);
            let daemon = daemon.clone();
            endpoint.restart = Some(Box::new(move || daemon.lock().restart(Signal::SIGTERM)));
            Ok(Box::new(endpoint))
        };
        Ok([endpoint(0)?, endpoint(1)?])
    }
}
