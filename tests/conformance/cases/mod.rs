//! The cases, by topic.

/// Lists a module's cases, each with what it needs.
macro_rules! cases {
    ($($function:ident $([$($need:ident),*])?,)*) => {
        pub const CASES: &[super::Listing] = &[
            $((stringify!($function), &[$($(super::Need::$need),*)?], $function),)*
        ];
    };
}

mod addresses;
mod commands;
mod datagrams;
mod errors;
pub mod fabric;
pub mod host_device;
mod kernel;
mod large_regions;
mod machine;
mod multicast;
pub mod native_programs;
mod negotiation;
mod notifications;
mod operation;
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
use pvrdma_testkit::end::End;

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

type Body = fn(&mut End, &mut End) -> Result<()>;
type Listing = (&'static str, &'static [Need], Body);

pub struct Case {
    /// `topic::case`.
    pub name: String,
    pub needs: &'static [Need],
    pub run: Body,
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
