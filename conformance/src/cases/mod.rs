//! The cases, by topic.

/// Lists a module's cases, each with what it needs.
#[macro_export]
macro_rules! cases {
    ($($function:ident $([$($need:ident),*])?,)*) => {
        pub const CASES: &[$crate::cases::Listing] = &[
            $((stringify!($function), &[$($($crate::cases::Need::$need),*)?], $function),)*
        ];
    };
}

mod addresses;
mod commands;
pub mod datagrams;
mod errors;
mod kernel;
mod large_regions;
mod machine;
mod multicast;
mod negotiation;
mod notifications;
pub mod operation;
mod ordering;
mod placement;
mod reregistration;
mod resizing;
mod retries;
mod shared_receives;
mod states;
mod transfers;
mod unreliable;
mod windows;

use anyhow::Result;
use pvrdma_driver::numbered_gid;

use crate::end::End;

/// What a case takes beyond two endpoints with everyday verbs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// Both ends are Rust guests of a pvrdma device.
    Device,
    /// The rig starts one daemon for both ends, so that its status and log can be read.
    OwnDaemon,
    /// 128 bytes of inline data.
    Inline,
    /// A memory region of 1 GiB.
    HugeMr,
    /// The commands and fields that only our own driver has.
    OwnDriver,
    /// What our own driver negotiates beyond the stock ABI: windows, UC, multicast and so on.
    AllVerbs,
    /// The SQD state.
    Drain,
    /// What the local backend promises about order, beyond the verbs specification.
    LocalOrdering,
    /// A kernel's DMA MR.
    DmaMr,
    /// Fast registration and both invalidations.
    FastRegistration,
    /// QP1.
    Gsi,
    /// Connections outlive a pause of the VM.
    Freeze,
    /// The rig must put the two ends in different networks.
    SeparateNetworks,
    /// The first end's `reach=` must hold only its own address.
    NarrowReach,
    /// The second end's host loses packets.
    Loss,
}

pub const SMALL_RAM: u64 = 64 << 20;
/// What the cases expect of a daemon's command line.
pub const DAEMON_ARGUMENT: &str = "--pause-limit=1";

type Body = fn(&mut End, &mut End) -> Result<()>;
pub type Listing = (&'static str, &'static [Need], Body);

pub struct Case {
    /// `topic::case`.
    pub name: String,
    pub needs: &'static [Need],
    pub run: Body,
}

impl Case {
    /// What `--device` must say of each end's device.
    pub fn device_options(&self) -> [String; 2] {
        let mut options = ["network=red", "network=red"].map(String::from);
        if self.needs.contains(&Need::NarrowReach) {
            options[0] += &format!(",reach={}", numbered_gid(0));
        }
        if self.needs.contains(&Need::SeparateNetworks) {
            options[1] = "network=blue".into();
        }
        options
    }

    /// RAM is sparse, but an adapter pins all that of a guest whose kernel uses it.
    pub fn ram_size(&self) -> u64 {
        let is_kernels = |need: &Need| matches!(need, Need::DmaMr | Need::FastRegistration);
        match self.needs.iter().any(is_kernels) {
            true => SMALL_RAM,
            false => 8 << 30,
        }
    }
}

pub fn all() -> impl Iterator<Item = Case> {
    let topics = [
        ("transfers", transfers::CASES),
        ("ordering", ordering::CASES),
        ("errors", errors::CASES),
        ("retries", retries::CASES),
        ("states", states::CASES),
        ("notifications", notifications::CASES),
        ("datagrams", datagrams::CASES),
        ("shared_receives", shared_receives::CASES),
        ("large_regions", large_regions::CASES),
        ("reregistration", reregistration::CASES),
        ("windows", windows::CASES),
        ("resizing", resizing::CASES),
        ("unreliable", unreliable::CASES),
        ("multicast", multicast::CASES),
        ("placement", placement::CASES),
        ("negotiation", negotiation::CASES),
        ("kernel", kernel::CASES),
        ("addresses", addresses::CASES),
        ("commands", commands::CASES),
        ("machine", machine::CASES),
    ];
    let topics = topics.into_iter();
    topics.flat_map(|(topic, listings)| of_topic(topic, listings))
}

pub fn of_topic(topic: &str, listings: &[Listing]) -> impl Iterator<Item = Case> {
    listings.iter().map(move |&(name, needs, run)| Case {
        name: format!("{topic}::{name}"),
        needs,
        run,
    })
}
