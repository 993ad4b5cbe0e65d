//! Partitions, and hosts that die.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use pvrdma_conformance::end::QKEY;
use pvrdma_driver::abi::{QpType, Status};
use pvrdma_driver::{
    Buffer, Node, Payload, Placement, QpConfig, RecvWr, SendWr, datagram_transitions, numbered_gid,
    wait_for,
};
use pvrdma_testkit::cable::Faults;
use pvrdma_testkit::linked::await_link;

use crate::hosts::{Hosts, with_hosts};
use crate::traffic::Traffic;

/// The exponent of a timeout, and what 8 of those come to.
const IMPATIENT: u8 = 14;
const PATIENCE: Duration = Duration::from_nanos(8 * (4096 << IMPATIENT));
/// For a busy machine. No timer of TCP or of the link is this short.
const SLACK: Duration = Duration::from_secs(4);
/// Longer than TCP waits to send again after an outage of [`PATIENCE`].
const RETRANSMISSION_TIME: Duration = Duration::from_secs(3);

fn cut(hosts: &Hosts, is_deaf: [bool; 2]) {
    hosts.cable.set(Faults {
        is_deaf,
        ..Faults::default()
    });
}

/// Has the first guest write, add and send after `fault`, and sees that fail in its QP's time.
/// Returns the second guest's memory that these were aimed at.
fn expect_retries_exceeded(
    hosts: &mut Hosts,
    fault: impl FnOnce(&mut Hosts) -> Result<()>,
) -> Result<Buffer> {
    let [sender, receiver] = hosts.connect(IMPATIENT)?;
    let [a, b] = &mut hosts.nodes;
    let (source, from) = a.registered(64, Placement::Scattered)?;
    let (target, into) = b.registered(64, Placement::Scattered)?;
    a.guest.write(&source, 0, &[7; 64])?;
    b.guest.post_recv(receiver, RecvWr::new(into.sge(32, 32)))?;
    fault(hosts)?;
    let (a, start) = (&mut hosts.nodes[0], Instant::now());
    let requests = [
        SendWr::write(from.sge(0, 8), into.remote(0)),
        SendWr::fetch_add(from.sge(8, 8), into.remote(8), 1),
        SendWr::send(from.sge(32, 32)),
    ];
    a.guest.post_sends(sender, requests)?;
    for status in [Status::RETRIES_EXCEEDED, Status::FLUSHED, Status::FLUSHED] {
        assert_eq!(a.guest.wait_completion(a.cq)?.status, status);
    }
    let waited = start.elapsed();
    assert!((PATIENCE..PATIENCE + SLACK).contains(&waited), "{waited:?}");
    Ok(target)
}

fn expect_nothing_old(hosts: &mut Hosts, target: &Buffer) -> Result<()> {
    sleep(RETRANSMISSION_TIME);
    hosts.expect_health()?;
    let b = &mut hosts.nodes[1];
    assert_eq!(b.guest.read(target, 0, 64)?, [0; 64]);
    assert!(b.guest.poll(b.cq)?.is_none());
    Ok(())
}

fn partition(is_deaf: [bool; 2], duration: Duration) -> Result<()> {
    with_hosts(|hosts| {
        let mut patient = Traffic::new(hosts)?;
        let target = expect_retries_exceeded(hosts, |hosts| {
            cut(hosts, is_deaf);
            Ok(())
        })?;
        patient.post(hosts)?;
        sleep(duration);
        cut(hosts, [false; 2]);
        patient.check(hosts)?;
        expect_nothing_old(hosts, &target)
    })
}

#[test]
fn a_partition_fails_only_what_cannot_wait_and_nothing_old_follows_it() -> Result<()> {
    partition([true; 2], Duration::from_secs(1))
}

#[test]
fn so_does_a_partition_in_one_direction() -> Result<()> {
    partition([false, true], Duration::from_secs(1))
}

#[test]
#[ignore = "slow"]
fn so_does_a_partition_in_which_the_daemons_forget_each_other() -> Result<()> {
    partition([true; 2], Duration::from_secs(45))
}

#[test]
fn a_patient_qp_does_not_keep_what_has_failed_alive() -> Result<()> {
    with_hosts(|hosts| {
        let [patient, _] = hosts.connect(crate::hosts::PATIENT)?;
        let (_, from) = hosts.nodes[0].registered(8, Placement::Scattered)?;
        let (_, into) = hosts.nodes[1].registered(8, Placement::Scattered)?;
        let target = expect_retries_exceeded(hosts, |hosts| {
            cut(hosts, [true; 2]);
            let write = SendWr::write(from.sge(0, 8), into.remote(0));
            Ok(hosts.nodes[0].guest.post_send(patient, write)?)
        })?;
        cut(hosts, [false; 2]);
        let a = &mut hosts.nodes[0];
        assert_eq!(a.guest.wait_completion(a.cq)?.status, Status::SUCCESS);
        expect_nothing_old(hosts, &target)
    })
}

#[test]
fn a_dead_host_ends_in_retries_exceeded_and_its_successor_is_reached() -> Result<()> {
    with_hosts(|hosts| {
        // Nothing tells of its death, as after a loss of power.
        expect_retries_exceeded(hosts, |hosts| {
            cut(hosts, [true; 2]);
            Ok(hosts.daemons[1].process.stop(Signal::SIGKILL).map(drop)?)
        })?;
        let dead = &mut hosts.daemons[1];
        hosts.cable.on_host(1, || dead.restart(Signal::SIGKILL))?;
        cut(hosts, [false; 2]);
        hosts.nodes[1] = Node::new(hosts.daemons[1].guest(0)?, numbered_gid(1))?;
        hosts.daemons.iter().try_for_each(await_link)?;
        hosts.expect_health()
    })
}

/// As when a host is frozen: its kernel takes the requests, and its daemon comes to them late.
#[test]
fn a_stopped_daemon_ends_in_retries_exceeded_and_delivers_nothing_old() -> Result<()> {
    with_hosts(|hosts| {
        let target = expect_retries_exceeded(hosts, |hosts| {
            let daemon = &hosts.daemons[1];
            kill(daemon.process.pid(), Signal::SIGSTOP)?;
            let state = || std::fs::read_to_string(daemon.proc_path("stat"));
            Ok(wait_for("the stop", || {
                Ok(state()?.contains(") T ").then_some(()))
            })?)
        })?;
        kill(hosts.daemons[1].process.pid(), Signal::SIGCONT)?;
        expect_nothing_old(hosts, &target)
    })
}

#[test]
fn no_datagram_outlasts_a_partition() -> Result<()> {
    with_hosts(|hosts| {
        let open = |node: &mut Node| {
            let qp = node.guest.create_qp(node.pd, &QpConfig::ud(node.cq))?;
            for step in datagram_transitions(QpType::UD, QKEY) {
                node.guest.modify_qp(qp, &step)?;
            }
            anyhow::Ok(qp)
        };
        cut(hosts, [true; 2]);
        let [a, b] = &mut hosts.nodes;
        let (sender, receiver) = (open(a)?, open(b)?);
        let (target, into) = b.registered(64, Placement::Scattered)?;
        b.guest.post_recv(receiver, RecvWr::new(into.sge(0, 64)))?;
        let datagram =
            SendWr::send(Payload::EMPTY).to(a.pd.address_of(b.gid), receiver.number, QKEY);
        a.guest.post_send(sender, datagram)?;
        assert_eq!(a.guest.wait_completion(a.cq)?.status, Status::SUCCESS);
        hosts.daemons[0].await_log("for payloads with 192.0.2.2 ended: it fell silent")?;
        cut(hosts, [false; 2]);
        expect_nothing_old(hosts, &target)
    })
}
