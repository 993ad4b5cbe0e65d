//! A rig that starts a daemon with two devices for each case.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use pvrdma_conformance::cases::{Case, DAEMON_ARGUMENT};
use pvrdma_conformance::endpoint::{Endpoint, GuestEndpoint};
use pvrdma_driver::{Guest, Node, numbered_gid};
use pvrdma_testkit::Daemon;

use super::Rig;

#[derive(Clone, Copy)]
pub struct Transport {
    /// As `--device` spells it.
    pub name: &'static str,
    /// Boots a guest on a socket, with so many bytes of RAM.
    pub connect: fn(PathBuf, u64) -> pvrdma_driver::Result<Guest>,
}

pub const VHOST_USER: Transport = Transport {
    name: "vhost-user",
    connect: Guest::connect,
};

pub const VFIO_USER: Transport = Transport {
    name: "vfio-user",
    connect: Guest::connect_stock,
};

pub struct Spawned {
    pub name: String,
    pub daemon_args: Vec<String>,
    pub transports: [Transport; 2],
    pub objection: fn(&Case) -> Option<&'static str>,
}

impl Spawned {
    pub fn device_options(&self, case: &Case) -> [String; 2] {
        let options = case.device_options();
        [0, 1].map(|end| format!("transport={},{}", self.transports[end].name, options[end]))
    }
}

impl Rig for Spawned {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn objection(&self, case: &Case) -> Option<String> {
        (self.objection)(case).map(String::from)
    }

    fn endpoints(&self, case: &Case) -> Result<[Box<dyn Endpoint>; 2]> {
        let [first, second] = self.device_options(case);
        let args = self.daemon_args.iter().map(String::as_str);
        let args = Vec::from_iter(args.chain([DAEMON_ARGUMENT]));
        let daemon = Arc::new(Daemon::with_devices(&[&first, &second], &args)?);
        let endpoint = |device: usize| -> Result<Box<dyn Endpoint>> {
            let guest = (self.transports[device].connect)(daemon.socket(device), case.ram_size())?;
            let node = Node::new(guest, numbered_gid(device))?;
            Ok(Box::new(GuestEndpoint::new(
                node,
                Some((daemon.clone(), device)),
            )))
        };
        Ok([endpoint(0)?, endpoint(1)?])
    }
}
