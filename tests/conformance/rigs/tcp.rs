//! A rig that starts two linked daemons for each case, with one guest each.

use std::sync::Arc;

use anyhow::Result;
use pvrdma_conformance::cases::{Case, DAEMON_ARGUMENT, Need};
use pvrdma_conformance::end::End;
use pvrdma_conformance::endpoint::{Endpoint, GuestEndpoint};
use pvrdma_conformance::news::await_route;
use pvrdma_driver::{Node, numbered_gid};
use pvrdma_testkit::RAM_SIZE;
use pvrdma_testkit::linked::{Peering, await_link};

use super::Rig;
use super::spawned::Spawned;

/// Its name, and a rig with one daemon, whose set-up it spreads over two.
pub struct Apart(pub &'static str, pub Spawned);

impl Rig for Apart {
    fn name(&self) -> String {
        self.0.into()
    }

    fn objection(&self, case: &Case) -> Option<String> {
        self.1.objection(case)
    }

    fn endpoints(&self, case: &Case) -> Result<[Box<dyn Endpoint>; 2]> {
        let (peering, options) = (Peering::new()?, self.1.device_options(case));
        let args = self.1.daemon_args.iter().map(String::as_str);
        let args = Vec::from_iter(args.chain([DAEMON_ARGUMENT]));
        let start = |host: usize| peering.start(host, &[&options[host]], &args).map(Arc::new);
        let daemons = [start(0)?, start(1)?];
        let endpoint = |host: usize| -> Result<Box<dyn Endpoint>> {
            let daemon = daemons[host].clone();
            let guest = (self.1.transports[host].connect)(daemon.socket(0), RAM_SIZE)?;
            let node = Node::new(guest, numbered_gid(host))?;
            await_link(&daemon)?;
            Ok(Box::new(GuestEndpoint::new(node, Some((daemon, 0)))))
        };
        Ok([endpoint(0)?, endpoint(1)?])
    }

    fn prepare(&self, case: &Case, a: &mut End, b: &mut End) -> Result<()> {
        if [Need::SeparateNetworks, Need::NarrowReach]
            .iter()
            .any(|need| case.needs.contains(need))
        {
            return Ok(());
        }
        (a.is_apart, b.is_apart) = (true, true);
        await_route(a, b)?;
        await_route(b, a)
    }
}
