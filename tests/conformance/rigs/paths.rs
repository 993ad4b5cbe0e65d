//! The path that each connection takes. Two daemons on this host's device play two hosts.

use std::process::Command;

use anyhow::{Context as _, Result};
use pvrdma_conformance::end::{End, expect_delivery, impatient, join, pair, usual};
use pvrdma_conformance::endpoint::GuestEndpoint;
use pvrdma_driver::abi::extension::Features;
use pvrdma_driver::abi::{EventType, Status};
use pvrdma_driver::{Context, Node, Payload, Qp, RecvWr, SendWr, numbered_gid, wait_for};
use pvrdma_testkit::linked::{Peering, await_link};
use pvrdma_testkit::{Daemon, binary};

use super::adapters::Layer;
use super::host_limits::{Check, with_little_locked_memory};

#[rustfmt::skip]
pub const CHECKS: &[(&str, Check)] = &[
    ("each_peer_gets_the_best_with_no_setting", each_peer_gets_the_best_with_no_setting),
    ("soft_roce_is_taken_only_by_name", soft_roce_is_taken_only_by_name),
    ("third_guest_cannot_use_a_connection", third_guest_cannot_use_a_connection),
    ("daemons_of_different_backends_agree", daemons_of_different_backends_agree),
    ("what_the_adapter_cannot_carry_takes_tcp", what_the_adapter_cannot_carry_takes_tcp),
    ("memory_that_cannot_be_pinned_takes_tcp", memory_that_cannot_be_pinned_takes_tcp),
    ("guest_from_a_host_with_no_adapter_goes_on", guest_from_a_host_with_no_adapter_goes_on),
    ("tcp_outlives_the_adapter", tcp_outlives_the_adapter),
];

/// The default backend, on the lab's device.
pub const NAMED: &[&str] = &["--ib-device=rxe0"];

/// A daemon's device, and its guest.
#[derive(Clone, Copy)]
pub struct Place<'a>(pub &'a Daemon, pub usize);

impl Place<'_> {
    pub fn boot(self, number: usize) -> Result<End> {
        let node = Node::new(self.0.guest(self.1)?, numbered_gid(number))?;
        End::new(Box::new(GuestEndpoint::new(node, None)))
    }

    /// As `status` has it: the path, a colon, and why.
    pub fn path_of(self, qp: Qp) -> Result<String> {
        let status = self.0.status_json()?;
        let qps = status["devices"][self.1]["queues"]["qps"].as_array();
        let found = qps.and_then(|qps| qps.iter().find(|it| it["number"] == qp.number));
        let found = found.context("no such QP")?;
        let [path, why] = ["path", "path_reason"].map(|key| found[key].as_str().unwrap_or("-"));
        Ok(format!("{path}: {why}"))
    }
}

/// Each has two devices.
pub fn linked(peering: &Peering, args: [&[&str]; 2]) -> Result<[Daemon; 2]> {
    let start = |host: usize| peering.start(host, &[""; 2], args[host]);
    let daemons = [start(0)?, start(1)?];
    daemons.iter().try_for_each(await_link)?;
    Ok(daemons)
}

/// Checks sends and remote keys, in both directions.
pub fn expect_traffic((a, qa): (&mut End, Qp), (b, qb): (&mut End, Qp)) -> Result<()> {
    expect_delivery((a, qa), (b, qb))?;
    expect_delivery((b, qb), (a, qa))?;
    let ((from, bytes), into, back) = (a.source(5000)?, b.area(5000)?, a.area(5000)?);
    let write = SendWr::write(from.sge(0, 5000), into.remote(0));
    a.run(qa, write, Status::SUCCESS);
    let write = SendWr::write(into.sge(0, 5000), back.remote(0));
    b.run(qb, write, Status::SUCCESS);
    a.expect_bytes(back, &[(0, &bytes)]);
    Ok(())
}

/// Makes a connection, and checks that it works and which path each end says that it takes.
pub fn expect_paths(
    (a, here): (&mut End, Place<'_>),
    (b, there): (&mut End, Place<'_>),
    expected: [&str; 2],
) -> Result<(Qp, Qp)> {
    let (qa, qb) = pair(a, b)?;
    expect_traffic((a, qa), (b, qb))?;
    assert_eq!([here.path_of(qa)?, there.path_of(qb)?], expected);
    Ok((qa, qb))
}

const ON_ADAPTERS: &str = "verbs: both have adapters";
pub const FOR_THE_PEER: &str = "tcp: peer's QP is off its adapter";

fn each_peer_gets_the_best_with_no_setting(_: &str) -> Result<()> {
    let (peering, layer) = (Peering::new()?, Layer::new()?);
    layer.hold("vendor")?;
    let start = |host| peering.launch(layer.command("mlx5")?, host, &[""; 2], &[]);
    let (near, far) = (start(0)?, start(1)?);
    await_link(&near).and(await_link(&far))?;
    let places = [Place(&near, 0), Place(&near, 1), Place(&far, 0)];
    let (mut a, mut b, mut c) = (places[0].boot(0)?, places[1].boot(1)?, places[2].boot(2)?);
    let ends = ((&mut a, places[0]), (&mut c, places[2]));
    let (distant, _) = expect_paths(ends.0, ends.1, [ON_ADAPTERS; 2])?;
    let ends = ((&mut a, places[0]), (&mut b, places[1]));
    let (close, neighbour) = expect_paths(ends.0, ends.1, ["local: same host"; 2])?;
    assert_eq!(near.status_json()?["devices"][0]["tcp_bytes"], 0);

    a.guest().pause()?;
    a.guest().resume()?;
    a.expect_event(EventType::QP_FATAL, distant.handle);
    a.expect_no_event();
    expect_traffic((&mut a, close), (&mut b, neighbour))
}

fn soft_roce_is_taken_only_by_name(_: &str) -> Result<()> {
    let daemons = linked(&Peering::new()?, [&[]; 2])?;
    let [here, there] = daemons.each_ref().map(|daemon| Place(daemon, 0));
    let (mut a, mut b) = (here.boot(0)?, there.boot(1)?);
    expect_paths((&mut a, here), (&mut b, there), ["tcp: no adapter here"; 2])?;
    here.0.await_log("is Soft-RoCE")
}

/// The intruder knows the sequence number and the key, which is all that an adapter asks.
fn third_guest_cannot_use_a_connection(_: &str) -> Result<()> {
    let [near, far] = linked(&Peering::new()?, [NAMED; 2])?;
    let places = [Place(&near, 0), Place(&near, 1), Place(&far, 0)];
    let (mut a, mut c, mut b) = (places[0].boot(0)?, places[1].boot(1)?, places[2].boot(2)?);
    let ((qa, qb), intruder) = (pair(&mut a, &mut b)?, c.qp(usual)?);
    let route = impatient(c.route(b.address(), qb));
    c.connect(intruder, route)?;
    assert_eq!(places[1].path_of(intruder)?, ON_ADAPTERS);
    let ((from, _), into) = (c.source(8)?, b.area(8)?);
    let write = SendWr::write(from.sge(0, 8), into.remote(0));
    c.run(intruder, write, Status::RETRIES_EXCEEDED);
    b.expect_untouched(into);
    expect_traffic((&mut a, qa), (&mut b, qb))
}

fn daemons_of_different_backends_agree(_: &str) -> Result<()> {
    let without = ["tcp: peer has no adapter", "tcp: no adapter here"];
    for (backends, expected) in [
        (["auto", "local"], without),
        (["verbs", "local"], without),
        (["verbs", "auto"], ["verbs: --backend verbs", ON_ADAPTERS]),
    ] {
        let arguments = backends.map(|backend| match backend {
            "auto" => NAMED,
            "verbs" => &["--backend=verbs"],
            _ => &["--backend=local"],
        });
        let daemons = linked(&Peering::new()?, arguments)?;
        let [here, there] = daemons.each_ref().map(|daemon| Place(daemon, 0));
        let (mut a, mut b) = (here.boot(0)?, there.boot(1)?);
        expect_paths((&mut a, here), (&mut b, there), expected)?;
    }
    Ok(())
}

fn what_the_adapter_cannot_carry_takes_tcp(_: &str) -> Result<()> {
    let daemons = linked(&Peering::new()?, [NAMED; 2])?;
    let [here, there] = daemons.each_ref().map(|daemon| Place(daemon, 0));
    let (mut a, mut b) = (here.boot(0)?, there.boot(1)?);
    let pd = b.pd;
    let srq = b.create_srq(pd, 4, 1)?;
    let (qa, qb) = (a.qp(usual)?, b.qp(|config| config.sharing(srq))?);
    join((&mut a, qa), (&mut b, qb), usual)?;
    b.post_srq_recvs(srq, &[RecvWr::new(Payload::EMPTY).id(1)])?;
    a.run(qa, SendWr::send(Payload::EMPTY), Status::SUCCESS);
    b.succeeds(1);
    let paths = [here.path_of(qa)?, there.path_of(qb)?];
    assert_eq!(paths, [FOR_THE_PEER, "tcp: uses an SRQ"]);
    assert!(there.0.ask(&["status"])?.contains("(uses an SRQ)"));

    a.enter(Context::KERNEL)?;
    let expected = ["tcp: kernel's PD", FOR_THE_PEER];
    expect_paths((&mut a, here), (&mut b, there), expected).map(drop)
}

fn memory_that_cannot_be_pinned_takes_tcp(_: &str) -> Result<()> {
    let peering = Peering::new()?;
    let near = peering.launch(with_little_locked_memory(), 0, &[""], NAMED)?;
    let far = peering.launch(Command::new(binary()), 1, &[""], NAMED)?;
    let (here, there) = (Place(&near, 0), Place(&far, 0));
    let (mut a, mut b) = (here.boot(0)?, there.boot(1)?);
    await_link(&near).and(await_link(&far))?;
    let (qa, _) = expect_paths((&mut a, here), (&mut b, there), [ON_ADAPTERS; 2])?;
    // That QP's peer could not use the key.
    assert!(a.area(2 << 20).is_err());
    a.destroy_qp(qa)?;
    a.area(2 << 20)?;
    near.await_log("going without the adapter")?;
    let expected = ["tcp: memory is not pinned", FOR_THE_PEER];
    expect_paths((&mut a, here), (&mut b, there), expected).map(drop)
}

/// Such a guest has features that the adapter lacks.
fn guest_from_a_host_with_no_adapter_goes_on(_: &str) -> Result<()> {
    let [near, far] = linked(&Peering::new()?, [&["--backend=local"], NAMED])?;
    let (mut a, mut b) = (Place(&near, 0).boot(0)?, Place(&far, 0).boot(1)?);
    let has_windows = |end: &mut End| end.guest().device().features.contains(Features::WINDOWS);
    assert_eq!([has_windows(&mut a), has_windows(&mut b)], [true, false]);
    let (qa, qb) = pair(&mut a, &mut b)?;
    expect_traffic((&mut a, qa), (&mut b, qb))?;
    a.guest().pause()?;
    a.guest().reconnect(far.socket(1))?;
    expect_traffic((&mut a, qa), (&mut b, qb))?;
    b.guest().pause()?;
    b.guest().reconnect(near.socket(1))?;
    expect_traffic((&mut a, qa), (&mut b, qb))
}

fn tcp_outlives_the_adapter(device: &str) -> Result<()> {
    let daemons = linked(&Peering::new()?, [NAMED; 2])?;
    let [here, there] = daemons.each_ref().map(|daemon| Place(daemon, 0));
    let (mut a, mut b) = (here.boot(0)?, there.boot(1)?);
    let (qa, qb) = expect_paths((&mut a, here), (&mut b, there), [ON_ADAPTERS; 2])?;
    a.post_recvs(qa, &[RecvWr::new(Payload::EMPTY).id(7)])?;
    let mut replacement = crate::host::replace_device(device)?;
    a.expect_event(EventType::QP_FATAL, qa.handle);
    b.expect_event(EventType::QP_FATAL, qb.handle);
    a.expect(7, Status::FLUSHED);
    assert!(wait_for("the removal", || Ok(replacement.try_wait()?))?.success());
    expect_paths((&mut a, here), (&mut b, there), ["tcp: no adapter here"; 2]).map(drop)
}
