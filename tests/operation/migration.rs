//! A guest moves to another device, of the same daemon or of another, and its connections go on.

use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::Signal;
use nix::sys::socket::{Shutdown, shutdown};
use pvrdma_driver::abi::command::NO_VLAN;
use pvrdma_driver::abi::{PAGE_SIZE, QpState, Status};
use pvrdma_driver::link::VhostUser;
use pvrdma_driver::{
    Buffer, Connection, GuestRam, Memory, Mr, Node, Placement, Qp, QpConfig, RecvWr, SendWr,
    numbered_gid, pattern, wait_for,
};
use pvrdma_testkit::Daemon;
use pvrdma_testkit::linked::{Peering, await_link};

const DEPTH: usize = 64;
const SIZE: usize = 100_000;
const BEYOND_TIMEOUTS: Duration = Duration::from_secs(3);

struct End {
    node: Node,
    qp: Qp,
    buffer: Buffer,
    mr: Mr,
}

/// Each QP gives up after about 2 seconds.
fn connect(nodes: [Node; 2]) -> Result<[End; 2]> {
    let [a, b] = nodes.map(|mut node| -> Result<End> {
        let config = QpConfig::rc(node.cq).depth(2 * DEPTH as u32);
        let qp = node.guest.create_qp(node.pd, &config)?;
        let (buffer, mr) = node.registered((DEPTH + 2) * SIZE, Placement::Scattered)?;
        Ok(End {
            node,
            qp,
            buffer,
            mr,
        })
    });
    let mut ends = [a?, b?];
    for (own, peer) in [(0, 1), (1, 0)] {
        let connection = Connection {
            timeout: 16,
            ..Connection::to(ends[peer].node.gid, ends[peer].qp.number)
        };
        ends[own].node.guest.connect_qp(ends[own].qp, &connection)?;
    }
    Ok(ends)
}

/// Has both ends send and count with atomics, calls `meanwhile`, and checks all that arrives.
fn exchange(
    ends: &mut [End; 2],
    seed: u64,
    meanwhile: impl FnOnce(&mut [End; 2]) -> Result<()>,
) -> Result<()> {
    let (outbox, counter) = (DEPTH * SIZE, (DEPTH + 1) * SIZE);
    let (bytes, remotes) = (
        pattern(seed, SIZE),
        [&ends[1], &ends[0]].map(|peer| peer.mr.remote(counter)),
    );
    for end in &mut *ends {
        end.node.guest.write(&end.buffer, outbox, &bytes)?;
        end.node.guest.write(&end.buffer, counter, &[0; 8])?;
        let receives = (0..DEPTH).map(|n| RecvWr::new(end.mr.sge(n * SIZE, SIZE)));
        end.node.guest.post_recvs(end.qp, receives)?;
    }
    for (end, remote) in ends.iter_mut().zip(remotes) {
        let pair = |n| {
            [
                SendWr::send(end.mr.sge(outbox + n, SIZE - n)),
                SendWr::fetch_add(end.mr.sge(counter + 8, 8), remote, 1),
            ]
        };
        end.node
            .guest
            .post_sends(end.qp, (0..DEPTH).flat_map(pair))?;
    }
    meanwhile(ends)?;
    for end in &mut *ends {
        for _ in 0..3 * DEPTH {
            assert_eq!(
                end.node.guest.wait_completion(end.node.cq)?.status,
                Status::SUCCESS
            );
        }
    }
    for End { node, buffer, .. } in ends {
        for n in 0..DEPTH {
            assert!(
                node.guest.read(buffer, n * SIZE, SIZE - n)? == bytes[n..],
                "message {n}"
            );
        }
        assert_eq!(
            node.guest.read(buffer, counter, 8)?,
            (DEPTH as u64).to_le_bytes()
        );
        assert_eq!(node.guest.poll(node.cq)?, None);
    }
    Ok(())
}

/// Returns the source's connection, which stays for a while, as a VMM's does.
fn migrate(end: &mut End, daemon: &Daemon, device: usize) -> Result<impl Sized + use<>> {
    let guest = &mut end.node.guest;
    guest.pause()?;
    let source = guest.link::<VhostUser>().unwrap().frontend().clone();
    guest.reconnect(daemon.socket(device))?;
    Ok(source)
}

fn two_hosts(peering: &Peering) -> Result<([Daemon; 2], [End; 2])> {
    let start = |host| peering.start(host, &[""; 3], &[]);
    let hosts = [start(0)?, start(1)?];
    hosts.iter().try_for_each(await_link)?;
    let boot = |host: usize| anyhow::Ok(Node::new(hosts[host].guest(0)?, numbered_gid(host))?);
    let ends = connect([boot(0)?, boot(1)?])?;
    Ok((hosts, ends))
}

#[test]
fn connections_follow_guests_between_one_copy_and_tcp() -> Result<()> {
    let peering = Peering::new()?;
    let (hosts, mut ends) = two_hosts(&peering)?;
    // Each names a guest, its new host and its device there.
    let moves: [&[_]; 4] = [
        &[(1, 0, 1)],
        &[(1, 0, 2)],
        &[(1, 1, 1)],
        &[(0, 1, 2), (1, 0, 1)],
    ];
    for (seed, moves) in (0..).zip(moves) {
        let mut sources = Vec::new();
        exchange(&mut ends, seed, |ends| {
            for &(guest, host, device) in moves {
                sources.push(migrate(&mut ends[guest], &hosts[host], device)?);
            }
            Ok(())
        })?;
    }
    exchange(&mut ends, 9, |_| Ok(()))
}

#[test]
fn peers_await_a_guest_whose_source_hangs_up_before_its_target_starts() -> Result<()> {
    let peering = Peering::new()?;
    let (hosts, mut ends) = two_hosts(&peering)?;
    // Its peer is on another host at first, and then on its own.
    for (seed, host) in [(0, 0), (1, 1)] {
        exchange(&mut ends, seed, |[_, moving]| {
            let guest = &mut moving.node.guest;
            let ram = guest.ram().clone();
            let _log = guest.link::<VhostUser>().unwrap().start_dirty_log(&ram)?;
            guest.pause()?;
            let source = guest.link::<VhostUser>().unwrap().frontend().as_raw_fd();
            shutdown(source, Shutdown::Both)?;
            sleep(BEYOND_TIMEOUTS);
            Ok(guest.reconnect(hosts[host].socket(1))?)
        })?;
    }
    Ok(())
}

#[test]
fn a_connection_outlives_the_daemon_of_one_of_its_two_hosts() -> Result<()> {
    let peering = Peering::new()?;
    let (mut hosts, mut ends) = two_hosts(&peering)?;
    exchange(&mut ends, 0, |_| Ok(()))?;
    for host in 0..2 {
        exchange(&mut ends, 1 + host as u64, |ends| {
            hosts[host].restart(Signal::SIGTERM)?;
            sleep(BEYOND_TIMEOUTS);
            Ok(ends[host].node.guest.reconnect(hosts[host].socket(0))?)
        })?;
    }
    Ok(())
}

#[test]
fn a_device_that_awaits_a_guest_takes_its_mac_only_with_the_guest() -> Result<()> {
    const MAC: [u8; 6] = [2, 0, 0, 0, 0, 9];
    let daemon = Daemon::extensible(2, &[])?;
    let mut ends = connect([daemon.node(0)?, daemon.node(1)?])?;
    let [peer, moving] = &mut ends;
    moving
        .node
        .guest
        .bind_gid_on(0, moving.node.gid, MAC, NO_VLAN)?;
    let connection = Connection {
        peer_mac: MAC,
        timeout: 16,
        ..Connection::to(moving.node.gid, moving.qp.number)
    };
    peer.node.guest.set_qp_state(peer.qp, QpState::RESET)?;
    peer.node.guest.connect_qp(peer.qp, &connection)?;

    daemon.ask(&["add", "device2", "mac=02:00:00:00:00:09"])?;
    exchange(&mut ends, 0, |_| Ok(()))?;
    exchange(&mut ends, 1, |ends| {
        migrate(&mut ends[1], &daemon, 2).map(drop)
    })?;
    assert!(!daemon.log().contains("clash"), "{}", daemon.log());
    Ok(())
}

/// Copies the pages that the log marks, as a VMM does.
fn copy_marked(log: &GuestRam, ram: &GuestRam, (start, copy): &mut (u64, Vec<u8>)) -> Result<()> {
    for (page, bytes) in (*start / PAGE_SIZE..).zip(copy.chunks_mut(PAGE_SIZE as usize)) {
        let (word, bit) = (
            log.word(Memory::BOOT_REGION.0 + page / 32 * 4)?,
            1 << (page % 32),
        );
        if word.fetch_and(!bit, SeqCst) & bit != 0 {
            ram.span(page * PAGE_SIZE, PAGE_SIZE)?
                .read_payload(0, bytes)?;
        }
    }
    Ok(())
}

#[test]
fn the_dirty_log_misses_no_store() -> Result<()> {
    let daemon = Daemon::start(2, &["--workers=2"])?;
    let mut ends = connect([daemon.node(0)?, daemon.node(1)?])?;
    ends[0].node.guest.pause()?;
    ends[0].node.guest.arm(ends[0].node.cq, false)?;
    exchange(&mut ends, 0, |[moving, _]| {
        let guest = &mut moving.node.guest;
        let (ram, mut copy) = (guest.ram().clone(), guest.memory().snapshot()?.remove(0));
        let log = guest.link::<VhostUser>().unwrap().start_dirty_log(&ram)?;
        guest.resume()?;
        wait_for("all messages", || {
            (0..20).for_each(|_| copy_marked(log.ram(), &ram, &mut copy).unwrap());
            let counters = daemon.status(0).unwrap().counters;
            Ok(
                (counters.messages_sent + counters.messages_received == 4 * DEPTH as u64)
                    .then_some(()),
            )
        })?;
        guest.pause()?;
        copy_marked(log.ram(), &ram, &mut copy)?;
        assert!(copy == guest.memory().snapshot()?[0], "a page is stale");
        Ok(guest.resume()?)
    })
}

#[test]
fn a_vmm_that_takes_its_dirty_log_away_is_dropped() -> Result<()> {
    let daemon = Daemon::start(2, &[])?;
    let (mut node, mut other) = (daemon.node(0)?, daemon.node(1)?);
    let ram = node.guest.ram().clone();
    let log = node
        .guest
        .link::<VhostUser>()
        .unwrap()
        .start_dirty_log(&ram)?;
    log.mapping(Memory::BOOT_REGION)?
        .file_offset()
        .unwrap()
        .file()
        .set_len(0)?;
    let _ = node.guest.create_pd(node.context);
    daemon.await_log("dropped the VMM")?;
    other.guest.create_pd(other.context)?;
    Ok(())
}
