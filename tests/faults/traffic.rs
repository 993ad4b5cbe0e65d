//! Faults that guests must not notice.

use std::time::Duration;

use anyhow::{Result, ensure};
use pvrdma_driver::abi::Status;
use pvrdma_driver::{Buffer, Mr, Node, Placement, Qp, RecvWr, SendWr, pattern};
use pvrdma_testkit::cable::Faults;

use crate::hosts::{Hosts, PATIENT, with_hosts};

/// A round has a send, a write, a read of what that wrote, and an atomic for each of these.
const SIZES: [usize; 8] = [1, 64, 300_000, 4096, 9, 70_001, 1000, 20_000];
const SLOT: usize = 1 << 19;
/// Marks the id of a receive.
const RECEIVE: u64 = 1 << 32;

/// The parts of a guest's memory, each with a slot for each size.
#[derive(Clone, Copy)]
enum Part {
    Source,
    Received,
    Written,
    ReadBack,
    Originals,
    Counter,
}

fn at(part: Part, slot: usize) -> usize {
    (part as usize * SIZES.len() + slot) * SLOT
}

fn message(host: usize, round: u64, slot: usize) -> Vec<u8> {
    pattern(round << 8 | (slot << 1 | host) as u64, SIZES[slot])
}

/// One QP's connection, on which both guests work at once.
pub struct Traffic {
    qps: [Qp; 2],
    memory: [(Buffer, Mr); 2],
    round: u64,
}

impl Traffic {
    pub fn new(hosts: &mut Hosts) -> Result<Self> {
        let register =
            |node: &mut Node| node.registered(at(Part::Counter, 1), Placement::Scattered);
        Ok(Self {
            qps: hosts.connect(PATIENT)?,
            memory: [
                register(&mut hosts.nodes[0])?,
                register(&mut hosts.nodes[1])?,
            ],
            round: 0,
        })
    }

    pub fn post(&mut self, hosts: &mut Hosts) -> Result<()> {
        for (host, Node { guest, .. }) in hosts.nodes.iter_mut().enumerate() {
            let ((buffer, own), (_, peer)) = (&self.memory[host], &self.memory[1 - host]);
            for (slot, size) in SIZES.into_iter().enumerate() {
                guest.write(
                    buffer,
                    at(Part::Source, slot),
                    &message(host, self.round, slot),
                )?;
                let receive = RecvWr::new(own.sge(at(Part::Received, slot), SLOT));
                guest.post_recv(self.qps[host], receive.id(RECEIVE + slot as u64))?;
                let (source, written) = (
                    own.sge(at(Part::Source, slot), size),
                    peer.remote(at(Part::Written, slot)),
                );
                let requests = [
                    SendWr::send(source),
                    SendWr::write(source, written),
                    SendWr::read(own.sge(at(Part::ReadBack, slot), size), written),
                    SendWr::fetch_add(
                        own.sge(at(Part::Originals, slot), 8),
                        peer.remote(at(Part::Counter, 0)),
                        1,
                    ),
                ];
                for (id, request) in (4 * slot as u64..).zip(requests) {
                    guest.post_send(self.qps[host], request.id(id))?;
                }
            }
        }
        Ok(())
    }

    /// Everything of the round has happened once, and in order.
    pub fn check(&mut self, hosts: &mut Hosts) -> Result<()> {
        let slots = SIZES.len() as u64;
        for node in &mut hosts.nodes {
            let (mut sends, mut receives) = (Vec::new(), Vec::new());
            node.guest.set_timeout(Duration::from_secs(150));
            for _ in 0..5 * slots {
                let completion = node.guest.wait_completion(node.cq)?;
                assert_eq!(
                    completion.status,
                    Status::SUCCESS,
                    "in round {}",
                    self.round
                );
                match completion.wr_id.checked_sub(RECEIVE) {
                    Some(slot) => receives.push((slot, completion.byte_len as usize)),
                    None => sends.push(completion.wr_id),
                }
            }
            assert_eq!(sends, Vec::from_iter(0..4 * slots));
            assert_eq!(receives, Vec::from_iter((0..).zip(SIZES)));
        }
        for (host, node) in hosts.nodes.iter_mut().enumerate() {
            assert!(node.guest.poll(node.cq)?.is_none());
            let read = |part, slot, len| node.guest.read(&self.memory[host].0, at(part, slot), len);
            for (slot, size) in SIZES.into_iter().enumerate() {
                for (part, author) in [
                    (Part::Received, 1 - host),
                    (Part::Written, 1 - host),
                    (Part::ReadBack, host),
                ] {
                    let is_right = read(part, slot, size)? == message(author, self.round, slot);
                    ensure!(
                        is_right,
                        "wrong bytes in part {} of slot {slot}",
                        part as u8
                    );
                }
                let original = self.round * slots + slot as u64;
                assert_eq!(read(Part::Originals, slot, 8)?, original.to_ne_bytes());
            }
            assert_eq!(
                read(Part::Counter, 0, 8)?,
                ((self.round + 1) * slots).to_ne_bytes()
            );
        }
        self.round += 1;
        Ok(())
    }
}

/// Runs rounds until the cable has done at least this much damage.
fn endure(faults: Faults, (lost, resets): (u64, u64)) -> Result<()> {
    with_hosts(|hosts| {
        let mut traffic = Traffic::new(hosts)?;
        hosts.cable.set(faults);
        while traffic.round < 3 || hosts.cable.damage().0 < lost || hosts.cable.damage().1 < resets
        {
            traffic.post(hosts)?;
            traffic.check(hosts)?;
        }
        Ok(())
    })
}

#[test]
fn loss_and_delay_go_unnoticed() -> Result<()> {
    let (loss, delay) = (0.03, Duration::from_millis(5));
    endure(
        Faults {
            loss,
            delay,
            ..Faults::default()
        },
        (40, 0),
    )
}

#[test]
fn reset_connections_go_unnoticed() -> Result<()> {
    endure(
        Faults {
            resets: 0.005,
            ..Faults::default()
        },
        (0, 40),
    )
}

#[test]
fn resets_on_a_slow_and_lossy_cable_go_unnoticed() -> Result<()> {
    let (loss, resets, delay) = (0.005, 0.005, Duration::from_millis(2));
    endure(
        Faults {
            loss,
            resets,
            delay,
            ..Faults::default()
        },
        (10, 10),
    )
}
