//! The parsers of settings' values. An error says how to write the value.

use std::net::IpAddr;
use std::num::NonZeroU16;
use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use bytesize::ByteSize;
use clap::ValueEnum;
use ipnet::IpNet;
use macaddr::MacAddr6;
use nix::sched::CpuSet;
use nix::unistd::{Gid, Group};
use pvrdma_device::AddressSet;

pub(super) const MAX_NAME_LENGTH: usize = 64;

/// Names go into logs and metrics as they are, so they hold nothing that needs quoting.
pub(super) fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._-".contains(c)
}

pub(super) fn parse_name(text: &str) -> anyhow::Result<Arc<str>> {
    ensure!(
        (1..=MAX_NAME_LENGTH).contains(&text.len()) && text.chars().all(is_name_character),
        "use 1 to {MAX_NAME_LENGTH} letters, digits, dots, dashes and underscores"
    );
    Ok(text.into())
}

pub(super) fn parse_mac(text: &str) -> anyhow::Result<MacAddr6> {
    let mac: MacAddr6 = text
        .parse()
        .map_err(|_| anyhow!("write it like 52:54:00:12:34:56"))?;
    ensure!(
        mac.is_unicast() && !mac.is_nil(),
        "no NIC can have that address"
    );
    Ok(mac)
}

pub(super) fn parse_address(text: &str) -> anyhow::Result<IpAddr> {
    text.parse()
        .map_err(|_| anyhow!("write it as an IPv4 or IPv6 address"))
}

pub(super) fn parse_subnets(text: &str) -> anyhow::Result<AddressSet> {
    let parse = |text: &str| {
        let subnet = (text.parse().ok()).or(text.parse::<IpAddr>().ok().map(IpNet::from));
        subnet.context("write it like 192.0.2.0/24,2001:db8::1")
    };
    text.split(',').map(str::trim).map(parse).collect()
}

pub(super) fn parse_ports(text: &str) -> anyhow::Result<Vec<u16>> {
    let parse = |text: &str| text.trim().parse().map(NonZeroU16::get);
    let ports: Result<_, _> = text.split(',').map(parse).collect();
    ports.context("write it like 4420,7174, with ports from 1 to 65535")
}

pub(super) fn parse_count(text: &str) -> anyhow::Result<Option<usize>> {
    text.parse().map(Some).context("write it as a whole number")
}

pub(super) fn parse_size(text: &str) -> anyhow::Result<Option<u64>> {
    let size: ByteSize = text.parse().map_err(|_| anyhow!("write it like 16GiB"))?;
    Ok(Some(size.as_u64()))
}

pub(super) fn parse_choice<T: ValueEnum>(text: &str) -> anyhow::Result<T> {
    T::from_str(text, true).map_err(|_| {
        let known = T::value_variants().iter().filter_map(T::to_possible_value);
        let known: Vec<_> = known.map(|value| value.get_name().to_owned()).collect();
        anyhow!("use {}", known.join(" or "))
    })
}

/// Takes a group's name or number. The look-up reads files, which the sandbox forbids.
pub fn parse_group(text: &str) -> anyhow::Result<Gid> {
    let named = Group::from_name(text)?.map(|group| group.gid);
    let group = named.or(text.parse().ok().map(Gid::from_raw));
    group.context("there is no such group; `getent group` lists them")
}

/// One part of a list of CPUs as Linux writes it: `3` or `4-7`.
pub(super) fn parse_cpus(text: &str) -> anyhow::Result<RangeInclusive<usize>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let cpus = match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last => first..=last,
        _ => anyhow::bail!("write it like 2,4-7"),
    };
    let most = CpuSet::count();
    ensure!(*cpus.end() < most, "use CPUs below {most}");
    Ok(cpus)
}
