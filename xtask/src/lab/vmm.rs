//! The VMMs that can run a lab's guests.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, bail};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::bridge::Bridges;
use super::guest::Guest;
use super::machine::Machine;
use super::transfer::{self, Course, End};
use super::{Lab, Qemu, cloud_hypervisor, libvirt, network, qemu, qmp};
use crate::tree::Tree;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Vmm {
    /// Debian's
    Qemu,
    /// From PATH; inside a guest if the host has no KVM
    CloudHypervisor,
    /// In the tests
    #[value(skip)]
    Libvirt,
}

impl Vmm {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Qemu => "qemu",
            Self::CloudHypervisor => cloud_hypervisor::NAME,
            Self::Libvirt => "libvirt",
        }
    }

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
            (Self::Libvirt, _) => bail!("the lab does not pause libvirt's guests"),
        }
    }

    /// The target has just been started. Returns a line for the guest that asked.
    pub(super) fn migrate(self, source: &End, target: &End, course: Course) -> Result<String> {
        match self {
            Self::Qemu => transfer::migrate(source, target, course),
            Self::CloudHypervisor => cloud_hypervisor::migrate(&source.guest, &target.guest),
            Self::Libvirt => libvirt::migrate(&source.guest, &target.guest),
        }
    }

    /// Leaves the guest stopped for good.
    pub(super) fn save(self, guest: &Guest, file: &Path) -> Result<()> {
        match self {
            Self::Qemu => transfer::save(guest, file),
            Self::Libvirt => libvirt::save(guest, file),
            Self::CloudHypervisor => bail!("the lab does not save cloud-hypervisor's guests"),
        }
    }

    /// Into a VMM that has just been started.
    pub(super) fn restore(self, guest: &Guest, file: &Path) -> Result<()> {
        match self {
            Self::Libvirt => libvirt::restore(guest, file),
            Self::Qemu | Self::CloudHypervisor => transfer::restore(guest, file),
        }
    }
}

/// A VMM with the LANs for its guests.
pub(super) enum Launcher {
    /// For each LAN, each guest's `-netdev`.
    Qemu(Vec<Vec<String>>),
    CloudHypervisor(Bridges, usize),
    Libvirt(Vec<String>),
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
            Vmm::Libvirt => Self::Libvirt(network::connect(guests, 0, false)?),
        })
    }

    /// The processes that make up a guest, its VMM first.
    pub fn commands(&self, machine: &Machine) -> Result<Vec<Command>> {
        let index = usize::from(machine.guest.number) - 1;
        match self {
            Self::Qemu(lans) => {
                let netdevs: Vec<_> = lans.iter().map(|lan| lan[index].as_str()).collect();
                Ok(vec![qemu::command(machine, &netdevs)?])
            }
            Self::CloudHypervisor(bridges, lans) => {
                cloud_hypervisor::commands(machine, bridges, *lans)
            }
            Self::Libvirt(lan) => Ok(vec![libvirt::command(machine, &lan[index])?]),
        }
    }
}
