//! Connections go on, whenever the stop comes.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::Signal;
use pvrdma_driver::abi::Status;
use pvrdma_driver::{
    Buffer, Connection, Mr, Node, Placement, Qp, QpConfig, RecvWr, SendWr, numbered_gid, pattern,
};
use pvrdma_testkit::linked::{Peering, await_link};
use pvrdma_testkit::{Daemon, service_command};
use pvrdmad::config::Transport;

use super::stop;
use crate::{STOCK, node_on};

const DEPTH: usize = 16;
/// Longer than what a doorbell moves by itself, so that a stop can meet half a message.
const SIZE: usize = 300_000;
/// Where the written bytes and the sum lie, after the received ones.
const WRITTEN: usize = DEPTH * SIZE;
const SUM: usize = 2 * WRITTEN;

struct Stream {
    from: Node,
    to: Node,
    sender: Qp,
    receiver: Qp,
    source: (Buffer, Mr),
    target: (Buffer, Mr),
    rounds: u64,
}

impl Stream {
    fn new(mut from: Node, mut to: Node) -> Result<Self> {
        let (sender, receiver) = from.pair_with(&mut to, |qp| qp.depth(4 * DEPTH as u32))?;
        Ok(Self {
            source: from.registered(2 * SIZE, Placement::Scattered)?,
            target: to.registered(SUM + 8, Placement::Scattered)?,
            from,
            to,
            sender,
            receiver,
            rounds: 0,
        })
    }

    /// Sends, writes and atomics, whose receiver sleeps on its CQ.
    fn round(&mut self) -> Result<()> {
        let (from, to) = (&mut self.from, &mut self.to);
        let ((source, source_mr), (target, target_mr)) = (&self.source, &self.target);
        let (bytes, results) = (pattern(self.rounds, SIZE + DEPTH), SIZE + 8 * DEPTH);
        let length = |n: usize| [8, 4096, SIZE][(n + self.rounds as usize) % 3];
        from.guest.write(source, 0, &bytes)?;
        let receive = |n: usize| RecvWr::new(target_mr.sge(n * SIZE, SIZE)).id(n as u64);
        to.guest
            .post_recvs(self.receiver, (0..DEPTH).map(receive))?;
        to.guest.arm(to.cq, false)?;
        let requests = (0..DEPTH).flat_map(|n| {
            let payload = source_mr.sge(n, length(n));
            [
                SendWr::write(payload, target_mr.remote(WRITTEN + n * SIZE)),
                SendWr::fetch_add(source_mr.sge(results + 8 * n, 8), target_mr.remote(SUM), 1),
                SendWr::send(payload),
            ]
        });
        let requests = requests.zip(0..).map(|(request, id)| request.id(id));
        from.guest.post_sends(self.sender, requests)?;

        assert_eq!(to.guest.wait_notification()?, to.cq);
        for id in 0..3 * DEPTH as u64 {
            let cqe = from.guest.wait_completion(from.cq)?;
            assert_eq!((cqe.wr_id, cqe.status), (id, Status::SUCCESS));
        }
        let sum_before = self.rounds * DEPTH as u64;
        for n in 0..DEPTH {
            let (cqe, len) = (to.guest.wait_completion(to.cq)?, length(n));
            let expected = (n as u64, Status::SUCCESS, len as u32);
            assert_eq!((cqe.wr_id, cqe.status, cqe.byte_len), expected);
            for start in [0, WRITTEN] {
                assert!(to.guest.read(target, start + n * SIZE, len)? == bytes[n..n + len]);
            }
            let original = from.guest.read(source, results + 8 * n, 8)?;
            assert_eq!(original, (sum_before + n as u64).to_le_bytes());
        }
        let sum = sum_before + DEPTH as u64;
        assert_eq!(to.guest.read(target, SUM, 8)?, sum.to_le_bytes());
        assert_eq!(
            (from.guest.poll(from.cq)?, to.guest.poll(to.cq)?),
            (None, None)
        );
        assert_eq!(to.guest.next_notification(Duration::ZERO)?, None);
        self.rounds += 1;
        Ok(())
    }

    /// Runs without a pause while another thread restarts each of `daemons` in turn.
    fn outlive_restarts(&mut self, daemons: &mut [Daemon], count: usize) -> Result<()> {
        let (is_over, mut random) = (AtomicBool::new(false), fastrand::Rng::with_seed(1));
        let mut restart = |index: usize| {
            std::thread::sleep(Duration::from_micros(random.u64(..20_000)));
            daemons[index % daemons.len()].restart(Signal::SIGTERM)
        };
        std::thread::scope(|scope| {
            let restarts = scope.spawn(|| {
                let restarted = (0..count).try_for_each(&mut restart);
                is_over.store(true, Relaxed);
                restarted
            });
            while !is_over.load(Relaxed) {
                self.round()?;
            }
            restarts.join().expect("it does not panic")
        })?;
        self.round()
    }
}

#[test]
fn traffic_outlives_restarts_at_any_moment() -> Result<()> {
    let daemon = Daemon::launch(service_command(), &[STOCK; 2], &["--workers=2"])?;
    let mut stream = Stream::new(node_on(&daemon, 0)?, node_on(&daemon, 1)?)?;
    stream.outlive_restarts(&mut [daemon], 20)
}

fn two_hosts() -> Result<(Peering, [Daemon; 2], Stream)> {
    let peering = Peering::new()?;
    let start = |host| peering.launch(service_command(), host, &[STOCK], &[]);
    let hosts = [start(0)?, start(1)?];
    hosts.iter().try_for_each(await_link)?;
    let node = |host: usize| {
        let guest = hosts[host].guest_over(Transport::VfioUser, 0)?;
        anyhow::Ok(Node::new(guest, numbered_gid(host))?)
    };
    let mut stream = Stream::new(node(0)?, node(1)?)?;
    stream.round()?;
    Ok((peering, hosts, stream))
}

#[test]
fn traffic_between_hosts_outlives_restarts_of_either() -> Result<()> {
    let (_peering, mut hosts, mut stream) = two_hosts()?;
    stream.outlive_restarts(&mut hosts, 4)
}

#[test]
fn another_host_waits_for_longer_than_its_own_timeouts() -> Result<()> {
    let (_peering, [_here, mut there], mut stream) = two_hosts()?;
    let (from, to) = (&mut stream.from, &mut stream.to);
    let ours = from.guest.create_qp(from.pd, &QpConfig::rc(from.cq))?;
    let theirs = to.guest.create_qp(to.pd, &QpConfig::rc(to.cq))?;
    // It gives up after half a second.
    let outward = Connection {
        timeout: 14,
        ..Connection::to(to.gid, theirs.number)
    };
    from.guest.connect_qp(ours, &outward)?;
    (to.guest).connect_qp(theirs, &Connection::to(from.gid, ours.number))?;

    stop(&mut there)?;
    let write = SendWr::write(stream.source.1.sge(0, 8), stream.target.1.remote(0));
    from.guest.post_send(ours, write)?;
    std::thread::sleep(Duration::from_secs(2));
    there.start_again()?;
    assert_eq!(from.guest.wait_completion(from.cq)?.status, Status::SUCCESS);
    Ok(())
}
