//! Guests keep their objects and connections when the daemon is restarted or killed.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use pvrdma_driver::abi::command::{Command, Handle, RequestHeader};
use pvrdma_driver::abi::extension::Features;
use pvrdma_driver::abi::{EventType, Status};
use pvrdma_driver::link::VhostUser;
use pvrdma_driver::{Node, Placement, RecvWr, SendWr, pattern, wait_for};
use pvrdma_testkit::{Daemon, send_between};
use vhost::VhostBackend;
use vhost::vhost_user::Frontend;
use zerocopy::IntoBytes;

fn reconnect(daemon: &Daemon, nodes: [&mut Node; 2]) -> Result<()> {
    let mut nodes = nodes.into_iter().enumerate();
    Ok(nodes.try_for_each(|(device, node)| node.guest.reconnect(daemon.socket(device)))?)
}

/// cloud-hypervisor calls again at once, and gives up for good if that handshake fails.
#[test]
fn a_vmm_that_reconnects_at_once_does_not_reach_the_daemon_that_is_ending() -> Result<()> {
    let mut daemon = Daemon::start(1, &[])?;
    let path = daemon.socket(0);
    for signal in [Signal::SIGTERM, Signal::SIGKILL].repeat(10) {
        let mut first = UnixStream::connect(&path)?;
        Frontend::from_stream(first.try_clone()?, 1).get_features()?;
        wait_for("the VMM to be noted", || {
            Ok(daemon.status_json().unwrap()["devices"][0]["vmm_pid"].as_u64())
        })?;
        let path = path.clone();
        let vmm = std::thread::spawn(move || {
            let _ = first.read(&mut [0]);
            let second = wait_for("a listener", || Ok(UnixStream::connect(&path).ok()))?;
            anyhow::Ok(Frontend::from_stream(second, 1).get_features()?)
        });
        daemon.restart(signal)?;
        vmm.join()
            .unwrap()
            .with_context(|| format!("after {signal}"))?;
    }
    Ok(())
}

#[test]
fn a_stream_of_messages_outlives_any_end_of_the_daemon() -> Result<()> {
    const DEPTH: usize = 512;
    const SIZE: usize = 40_000;
    let mut daemon = Daemon::start(2, &["--workers=2"])?;
    let (mut from, mut to) = (daemon.node(0)?, daemon.node(1)?);
    let (sender, receiver) = from.pair_with(&mut to, |config| config.depth(DEPTH as u32))?;
    let (source, source_mr) = from.registered(SIZE + DEPTH, Placement::Scattered)?;
    let (target, target_mr) = to.registered(DEPTH * SIZE, Placement::Scattered)?;
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..12 {
        let bytes = pattern(round, SIZE + DEPTH);
        from.guest.write(&source, 0, &bytes)?;
        let lengths = Vec::from_iter((0..DEPTH).map(|_| [8, 4096, SIZE][random.usize(..3)]));
        let receive = |n: usize| RecvWr::new(target_mr.sge(n * SIZE, SIZE)).id(n as u64);
        let send = |n: usize| SendWr::send(source_mr.sge(n, lengths[n])).id(n as u64);
        to.guest.post_recvs(receiver, (0..DEPTH).map(receive))?;
        from.guest.post_sends(sender, (0..DEPTH).map(send))?;
        let ends_at = random.usize(..DEPTH / 2);
        for (n, &length) in lengths.iter().enumerate() {
            if n == ends_at {
                daemon.restart(
                    [Signal::SIGKILL, Signal::SIGKILL, Signal::SIGTERM][round as usize % 3],
                )?;
                reconnect(&daemon, [&mut from, &mut to])?;
            }
            let cqe = to.guest.wait_completion(to.cq)?;
            assert_eq!(
                (cqe.wr_id, cqe.status, cqe.byte_len),
                (n as u64, Status::SUCCESS, length as u32)
            );
        }
        for (n, &length) in lengths.iter().enumerate() {
            let cqe = from.guest.wait_completion(from.cq)?;
            assert_eq!((cqe.wr_id, cqe.status), (n as u64, Status::SUCCESS));
            assert!(to.guest.read(&target, n * SIZE, length)? == bytes[n..n + length]);
        }
    }
    assert_eq!(
        (from.guest.poll(from.cq)?, to.guest.poll(to.cq)?),
        (None, None)
    );
    send_between(&mut from, &mut to)
}

/// A receiver that has seen a write's last byte may use that memory for something else. With two
/// busy workers, such writes are copied before either QP counts them.
#[test]
fn a_stop_has_no_write_stored_twice() -> Result<()> {
    const COUNT: usize = 512;
    const SIZE: usize = 64 << 10;
    const SOURCE: usize = COUNT * SIZE;
    let mut daemon = Daemon::start(2, &["--workers=2"])?;
    let (mut a, mut b) = (daemon.node(0)?, daemon.node(1)?);
    let qps: [_; 2] = a.pair_with(&mut b, |qp| qp.depth(COUNT as u32))?.into();
    let mut nodes = [a, b];
    let mut areas = Vec::new();
    for node in &mut nodes {
        let (buffer, mr) = node.registered(SOURCE + SIZE, Placement::Adjacent)?;
        node.guest.write(&buffer, SOURCE + SIZE - 1, &[1])?;
        areas.push((buffer, mr));
    }
    let take_arrivals = |nodes: &[Node; 2]| -> pvrdma_driver::Result<usize> {
        let mut count = 0;
        for (node, (buffer, _)) in nodes.iter().zip(&areas) {
            for last in (SIZE - 1..SOURCE).step_by(SIZE) {
                if node.guest.read(buffer, last, 1)? == [1] {
                    node.guest.write(buffer, last, &[0])?;
                    count += 1;
                }
            }
        }
        Ok(count)
    };
    for _ in 0..4 {
        for end in 0..2 {
            let (from, to) = (areas[end].1.sge(SOURCE, SIZE), areas[1 - end].1);
            let write = |n| SendWr::write(from, to.remote(n * SIZE)).signalled(n == COUNT - 1);
            (nodes[end].guest).post_sends(qps[end], (0..COUNT).map(write))?;
        }
        wait_for("the later stream", || {
            Ok((nodes[0].guest.read(&areas[0].0, SIZE - 1, 1)? == [1]).then_some(()))
        })?;
        daemon.process.stop(Signal::SIGTERM)?;
        let before = take_arrivals(&nodes)?;
        daemon.start_again()?;
        reconnect(&daemon, nodes.each_mut())?;
        for node in &mut nodes {
            assert_eq!(node.guest.wait_completion(node.cq)?.status, Status::SUCCESS);
        }
        assert_eq!(before + take_arrivals(&nodes)?, 2 * COUNT);
    }
    Ok(())
}

#[test]
fn a_command_that_waits_for_the_next_daemon_is_answered_by_it() -> Result<()> {
    let mut daemon = Daemon::start(1, &[])?;
    let mut node = daemon.node(0)?;
    daemon.restart(Signal::SIGKILL)?;
    let header = RequestHeader {
        response: u64::MAX,
        command: Command::CREATE_PD,
        reserved: 0,
    };
    let body = Handle {
        handle: node.context.handle,
        reserved: 0,
    };
    let ram = node.guest.ram().clone();
    let link = node.guest.link::<VhostUser>().unwrap();
    link.submit(&ram, &[header.as_bytes(), body.as_bytes()].concat())?;
    node.guest.reconnect(daemon.socket(0))?;
    let link = node.guest.link::<VhostUser>().unwrap();
    assert!(link.next_response(&ram, pvrdma_driver::TIMEOUT)?.is_some());
    assert_eq!(daemon.status(0)?.objects.pds, 2);
    Ok(())
}

/// The guest is told, and its driver can start afresh.
fn expect_loss(daemon: &Daemon, node: &mut Node, reason: &str) -> Result<()> {
    assert_eq!(node.guest.wait_event()?.kind, EventType::DEVICE_FATAL);
    daemon.await_log(reason)?;
    node.guest.reset()?;
    Ok(node.reopen()?)
}

#[test]
fn a_driver_that_gives_no_pages_loses_its_objects() -> Result<()> {
    let mut daemon = Daemon::start(1, &[])?;
    let mut node = daemon.node(0)?;
    node.guest.link::<VhostUser>().unwrap().wanted_features = Features::FAST_RINGS;
    node.guest.load_driver()?;
    node.reopen()?;
    daemon.restart(Signal::SIGTERM)?;
    node.guest.reconnect(daemon.socket(0))?;
    expect_loss(&daemon, &mut node, "has lost its daemon, and its objects")
}

#[test]
fn a_device_of_another_network_says_why_it_cannot_take_a_guest() -> Result<()> {
    let daemon = Daemon::with_devices(&["network=red", "network=blue"], &[])?;
    let mut node = daemon.node(0)?;
    node.guest.pause()?;
    node.guest.reconnect(daemon.socket(1))?;
    expect_loss(&daemon, &mut node, "the guest comes from another network")
}

#[test]
fn a_guest_that_reboots_while_the_daemon_is_away_starts_empty() -> Result<()> {
    let mut daemon = Daemon::start(1, &[])?;
    let mut node = daemon.node(0)?;
    daemon.restart(Signal::SIGKILL)?;
    let ram = node.guest.ram().clone();
    node.guest.link::<VhostUser>().unwrap().clear_queues(&ram)?;
    node.guest.reconnect(daemon.socket(0))?;
    assert!(node.guest.create_pd(node.context).is_err());
    assert_eq!(daemon.status(0)?.objects, Default::default());
    assert_eq!(node.guest.next_event(Duration::ZERO)?, None);
    Ok(())
}
