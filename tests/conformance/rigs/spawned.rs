//! A rig that starts a daemon with two devices for each case.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use pvrdma_driver::{Guest, Node, numbered_gid};
use pvrdma_testkit::endpoint::{Endpoint, GuestEndpoint};
use pvrdma_testkit::{Daemon, RAM_SIZE};

use super::Rig;
use crate::cases::{Case, Need};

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

/// An adapter pins all the RAM of a guest whose kernel uses it.
fn ram_for(case: &Case) -> u64 {
    let is_kernels = |need: &Need| matches!(need, Need::DmaMr | Need::FastRegistration);
    match case.needs.iter().any(is_kernels) {
        true => SMALL_RAM,
        false => RAM_SIZE,
    }
}

pub const SMALL_RAM: u64 = 64 << 20;

pub struct Spawned {
    pub name: String,
    pub daemon_args: Vec<String>,
    pub transports: [Transport; 2],
    pub objection: fn(&Case) -> Option<&'static str>,
}

impl Spawned {
    pub fn device_options(&self, case: &Case) -> [String; 2] {
        let apart = case.needs.contains(&Need::SeparateNetworks);
        let networks = ["red", if apart { "blue" } else { "red" }];
        let [mut first, second] = [0, 1].map(|device| {
            let (transport, network) = (self.transports[device].name, networks[device]);
            format!("transport={transport},network={network}")
        });
        if case.needs.contains(&Need::NarrowReach) {
            first += &format!(",reach={}", numbered_gid(0));
        }
        [first, second]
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
        let args = Vec::from_iter(args.chain(["--pause-limit=1"]));
        let daemon = Arc::new(Daemon::with_devices(&[&first, &second], &args)?);
        let endpoint = |device: usize| -> Result<Box<dyn Endpoint>> {
            let guest = (self.transports[device].connect)(daemon.socket(device), ram_for(case))?;
            let node = Node::new(guest, numbered_gid(device))?;
            let daemon = Some((daemon.clone(), device));
            Ok(Box::new(GuestEndpoint::new(node, daemon)))
        };
        Ok([endpoint(0)?, endpoint(1)?])
    }
}
