//! The VMMs that can run a lab's guests.

use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::bridge::Bridges;
use super::guest::Guest;
use super::machine::Machine;
use super::{Lab, Qemu, cloud_hypervisor, libvirt, network, qemu, qmp};
use crate::tree::Tree;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Vmm {
    /// Debian's
    Qemu,
    /// From PATH; inside a guest if the host has no KVM
    CloudHypervisor,
    /// For one guest, in the tests
    #[value(skip)]
    Libvirt,
}

impl Vmm {
    /// Fails if it needs a program of the host's that is missing.
    pub fn find(self) -> Result<()> {
        match self {
            Self::CloudHypervisor => cloud_hypervisor::program().map(drop),
            Self::Qemu | Self::Libvirt => Ok(()),
        }
    }

    /// What it needs in the tree.
    pub(super) fn packages(self) -> &'static [&'static str] {
        match self {
            Self::Qemu => &[],
            Self::CloudHypervisor => cloud_hypervisor::PACKAGES,
            Self::Libvirt => libvirt::PACKAGES,
        }
    }

    pub(super) fn set_paused(self, guest: &Guest, paused: bool) -> Result<()> {
        let monitor = guest.path("monitor");
        match (self, paused) {
            (Self::Qemu, true) => qmp::execute(&monitor, "stop"),
            (Self::Qemu, false) => qmp::execute(&monitor, "cont"),
            (Self::CloudHypervisor, true) => cloud_hypervisor::request(&monitor, "vm.pause"),
            (Self::CloudHypervisor, false) => cloud_hypervisor::request(&monitor, "vm.resume"),
            (Self::Libvirt, _) => anyhow::bail!("the lab does not pause libvirt's guest"),
        }
    }
}

/// A VMM with the LANs for its guests.
pub(super) enum Launcher {
    /// For each LAN, each guest's `-netdev`.
    Qemu(Vec<Vec<String>>),
    CloudHypervisor(Bridges, usize),
    Libvirt,
}

impl Launcher {
    pub fn new(lab: &Lab, tree: &Tree, guests: &[Guest], lans: usize) -> Result<Self> {
        Ok(match lab.vmm {
            Vmm::Qemu => {
                let takes_cable = lab.qemu() != Qemu::V7_2 && !lab.can_migrate();
                let lans = (0..lans).map(|lan| network::connect(guests, lan, takes_cable));
                Self::Qemu(lans.collect::<Result<_>>()?)
            }
            Vmm::CloudHypervisor => Self::CloudHypervisor(Bridges::new(tree, guests, lans)?, lans),
            Vmm::Libvirt => Self::Libvirt,
        })
    }

    /// The processes that make up a guest, its VMM first.
    pub fn commands(&self, machine: &Machine) -> Result<Vec<Command>> {
        match self {
            Self::Qemu(lans) => {
                let index = usize::from(machine.guest.number) - 1;
                let netdevs: Vec<_> = lans.iter().map(|lan| lan[index].as_str()).collect();
                Ok(vec![qemu::command(machine, &netdevs)?])
            }
            Self::CloudHypervisor(bridges, lans) => {
                cloud_hypervisor::commands(machine, bridges, *lans)
            }
            Self::Libvirt => Ok(vec![libvirt::command(machine)?]),
        }
    }
}
