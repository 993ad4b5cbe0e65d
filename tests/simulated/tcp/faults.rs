//! Resets, pauses and partitions.

use std::collections::VecDeque;
use std::time::Duration;

use pvrdma_driver::abi::{CqeOpcode, QpState, Status};
use pvrdma_driver::{
    Buffer, Connection, Context, FULL_ACCESS, Layout, Mr, Node, Payload, Placement, Qp, RecvWr,
    Result, SendWr, pattern, transition_to,
};

use super::{MOMENT, completions, connect, connect_unreliably, outcomes, two_guests};

/// Each request has this much of every buffer to itself, which takes three slices.
const ROOM: usize = 140 << 10;
const REQUESTS: usize = 24;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
enum Kind {
    Send,
    Write,
    Read,
    Add,
}

/// One end of a connection that posts every kind of work, and knows what must come of it.
struct Actor {
    node: Node,
    qp: Qp,
    /// What it sends and writes, and what its peer reads.
    source: (Buffer, Mr),
    /// Takes its own reads and atomics, and then its peer's sends and writes.
    target: (Buffer, Mr),
    counter: (Buffer, Mr),
    plan: Vec<(Kind, usize)>,
    posted: usize,
    completed: usize,
    /// The numbers of the peer's sends for which no receive is posted yet, and those that have one.
    unexpected: VecDeque<usize>,
    expected: VecDeque<usize>,
}

impl Actor {
    fn new(mut node: Node, qp: Qp, supply: &[u8], random: &mut fastrand::Rng) -> Result<Self> {
        let source = node.registered(supply.len(), Placement::Scattered)?;
        node.guest.write(&source.0, 0, supply)?;
        let step = |_| match [Kind::Send, Kind::Write, Kind::Read, Kind::Add][random.usize(..4)] {
            Kind::Add => (Kind::Add, 8),
            kind if random.u8(..5) == 0 => (kind, random.usize(..=ROOM)),
            kind => (kind, random.usize(..3000)),
        };
        Ok(Self {
            qp,
            source,
            target: node.registered(2 * REQUESTS * ROOM, Placement::Adjacent)?,
            counter: node.registered(8, Placement::Adjacent)?,
            plan: Vec::from_iter((0..REQUESTS).map(step)),
            posted: 0,
            completed: 0,
            unexpected: VecDeque::new(),
            expected: VecDeque::new(),
            node,
        })
    }

    fn numbers_of(&self, wanted: Kind) -> impl Iterator<Item = usize> {
        (0..REQUESTS).filter(move |&n| self.plan[n].0 == wanted)
    }

    fn post(&mut self, peer: &Self) -> Result<()> {
        let (n, Some(&(kind, len))) = (self.posted, self.plan.get(self.posted)) else {
            return Ok(());
        };
        let (from, into) = (self.source.1.sge(n, len), self.target.1.sge(n * ROOM, len));
        let request = match kind {
            Kind::Send => SendWr::send(from),
            Kind::Write => SendWr::write(from, peer.target.1.remote((REQUESTS + n) * ROOM)),
            Kind::Read => SendWr::read(into, peer.source.1.remote(n)),
            Kind::Add => SendWr::fetch_add(into, peer.counter.1.remote(0), 1),
        };
        self.posted += 1;
        self.node.guest.post_send(self.qp, request.id(n as u64))
    }

    fn post_receive(&mut self) -> Result<()> {
        let Some(n) = self.unexpected.pop_front() else {
            return Ok(());
        };
        self.expected.push_back(n);
        let room = self.target.1.sge((REQUESTS + n) * ROOM, ROOM);
        self.node
            .guest
            .post_recv(self.qp, RecvWr::new(room).id(n as u64))
    }

    fn reap(&mut self, peer: &Self) -> Result<()> {
        for cqe in completions(&mut self.node)? {
            assert_eq!(cqe.status, Status::SUCCESS, "{cqe:?}");
            let n = cqe.wr_id as usize;
            if cqe.opcode == CqeOpcode::RECV {
                assert_eq!(
                    (self.expected.pop_front(), cqe.byte_len as usize),
                    (Some(n), peer.plan[n].1)
                );
            } else {
                assert_eq!(n, self.completed);
                self.completed += 1;
            }
        }
        Ok(())
    }

    fn verify(&self, peer: &Self, supply: &[u8]) -> Result<()> {
        let at = |slot: usize, len| self.node.guest.read(&self.target.0, slot * ROOM, len);
        for n in self.numbers_of(Kind::Read) {
            assert!(
                at(n, self.plan[n].1)? == supply[n..][..self.plan[n].1],
                "read {n}"
            );
        }
        for n in peer
            .numbers_of(Kind::Send)
            .chain(peer.numbers_of(Kind::Write))
        {
            assert!(
                at(REQUESTS + n, peer.plan[n].1)? == supply[n..][..peer.plan[n].1],
                "message {n}"
            );
        }
        for (earlier, n) in (0u64..).zip(self.numbers_of(Kind::Add)) {
            assert_eq!(at(n, 8)?, earlier.to_ne_bytes());
        }
        let adds = peer.numbers_of(Kind::Add).count() as u64;
        assert_eq!(
            self.node.guest.read(&self.counter.0, 0, 8)?,
            adds.to_ne_bytes()
        );
        assert!(self.unexpected.is_empty() && self.expected.is_empty());
        Ok(())
    }
}

#[test]
fn resets_and_pauses_at_any_point_lose_repeat_and_reorder_nothing() -> Result<()> {
    let supply = pattern(1, ROOM + REQUESTS);
    for seed in 0..60 {
        println!("seed {seed}");
        let random = &mut fastrand::Rng::with_seed(seed);
        let (mut hosts, mut a, mut b) =
            two_guests([Layout::Stamped, Layout::Stock][seed as usize % 2])?;
        let near_the_end = |connection| Connection {
            psn: 0xff_ff80,
            ..connection
        };
        let (qa, qb) = connect(&mut a, &mut b, near_the_end)?;
        let mut actors = [
            Actor::new(a, qa, &supply, random)?,
            Actor::new(b, qb, &supply, random)?,
        ];
        for side in 0..2 {
            actors[side].unexpected = actors[1 - side].numbers_of(Kind::Send).collect();
        }
        let start = hosts.world.now();
        while actors.iter().any(|actor| actor.completed < REQUESTS) {
            assert!(
                hosts.world.now() - start < Duration::from_secs(5),
                "it is stuck"
            );
            actors.rotate_left(random.usize(..2));
            let [actor, peer] = &mut actors;
            match random.u8(..24) {
                0..5 => actor.post(peer)?,
                5 | 6 => actor.post_receive()?,
                7 => hosts.reset(),
                8 => {
                    actor.node.guest.pause()?;
                    (0..random.u8(..4)).for_each(|_| _ = hosts.step());
                    actor.node.guest.resume()?;
                }
                _ if hosts.step() => {}
                _ => hosts.world.pass(MOMENT),
            }
            actor.reap(peer)?;
        }
        hosts.pass(Duration::from_millis(200));
        for _ in 0..2 {
            actors.reverse();
            let [actor, peer] = &mut actors;
            actor.reap(peer)?;
            actor.verify(peer, &supply)?;
        }
    }
    Ok(())
}

#[test]
fn more_atomics_than_a_responder_remembers_each_happen_once() -> Result<()> {
    let (mut hosts, mut a, mut b) = two_guests(Layout::Stamped)?;
    let (qa, _) = connect(&mut a, &mut b, |it| it)?;
    let ((results, into), (_, word)) = (
        a.registered(800, Placement::Adjacent)?,
        b.registered(8, Placement::Adjacent)?,
    );
    let add = |n: usize| SendWr::fetch_add(into.sge(8 * n, 8), word.remote(0), 1);
    a.guest.post_sends(qa, (0..100).map(add))?;
    hosts.is_deaf[0] = true;
    hosts.pass(MOMENT);
    hosts.reset();
    hosts.is_deaf[0] = false;
    hosts.pass(20 * MOMENT);
    assert_eq!(outcomes(&mut a)?, [(0, Status::SUCCESS); 100]);
    assert_eq!(
        a.guest.read(&results, 0, 800)?,
        Vec::from_iter((0..100u64).flat_map(u64::to_ne_bytes))
    );
    Ok(())
}

#[test]
fn a_partition_ends_within_the_timeouts_and_nothing_old_arrives_afterwards() -> Result<()> {
    let (mut hosts, mut a, mut b) = two_guests(Layout::Stamped)?;
    // That is 537 ms, as most programs have it.
    let usual = |connection| Connection {
        timeout: 14,
        ..connection
    };
    let (qa, qb) = connect(&mut a, &mut b, usual)?;
    b.guest.post_recvs(qb, [RecvWr::new(Payload::EMPTY); 3])?;
    let send = SendWr::send(Payload::EMPTY);
    a.guest.post_send(qa, send)?;
    hosts.pass(MOMENT);
    assert_eq!(
        [outcomes(&mut a)?, outcomes(&mut b)?],
        [[(0, Status::SUCCESS)]; 2]
    );

    hosts.is_deaf = [true; 2];
    a.guest.post_sends(qa, [send.id(1), send.id(2)])?;
    hosts.pass(530 * MOMENT);
    assert_eq!(outcomes(&mut a)?, []);
    hosts.pass(10 * MOMENT);
    assert_eq!(
        outcomes(&mut a)?,
        [(1, Status::RETRIES_EXCEEDED), (2, Status::FLUSHED)]
    );

    hosts.is_deaf = [false; 2];
    hosts.pass(200 * MOMENT);
    assert_eq!(outcomes(&mut b)?, []);
    let (qa, qb) = connect(&mut a, &mut b, usual)?;
    b.guest.post_recv(qb, RecvWr::new(Payload::EMPTY).id(3))?;
    a.guest.post_send(qa, send.id(3))?;
    hosts.pass(MOMENT);
    assert_eq!(
        [outcomes(&mut a)?, outcomes(&mut b)?],
        [[(3, Status::SUCCESS)]; 2]
    );
    Ok(())
}

#[test]
fn the_watchdog_names_a_silent_host_and_a_missing_receive() -> Result<()> {
    for (is_deaf, cause) in [
        (true, "the peer's host does not answer"),
        (false, "no receive posted"),
    ] {
        let (mut hosts, mut a, mut b) = two_guests(Layout::Stamped)?;
        let (qa, _) = connect(&mut a, &mut b, |it| it)?;
        hosts.is_deaf[1] = is_deaf;
        a.guest.post_send(qa, SendWr::send(Payload::EMPTY))?;
        hosts.pass(200 * MOMENT);
        for _ in 0..2048 {
            a.guest.poll(a.cq)?;
        }
        hosts.pass(1000 * MOMENT);
        let warnings = hosts.world.warnings(0);
        assert!(
            warnings.iter().any(|line| line.contains(cause)),
            "{warnings:?}"
        );
    }
    Ok(())
}

#[test]
fn time_in_which_the_sender_was_paused_does_not_count_against_its_peer() -> Result<()> {
    let (mut hosts, mut a, mut b) = two_guests(Layout::Stamped)?;
    let (qa, _) = connect(&mut a, &mut b, |connection| Connection {
        timeout: 14,
        ..connection
    })?;
    let (_, mr) = b.registered(8, Placement::Adjacent)?;
    hosts.is_deaf = [true; 2];
    a.guest
        .post_send(qa, SendWr::write(Payload::EMPTY, mr.remote(0)))?;
    hosts.pass(MOMENT);
    a.guest.pause()?;
    hosts.pass(2000 * MOMENT);
    hosts.reset();
    hosts.is_deaf = [false; 2];
    a.guest.resume()?;
    hosts.pass(20 * MOMENT);
    assert_eq!(outcomes(&mut a)?, [(0, Status::SUCCESS)]);
    Ok(())
}

#[test]
fn a_send_queue_has_drained_only_when_all_that_it_sent_is_answered() -> Result<()> {
    let (mut hosts, mut a, mut b) = two_guests(Layout::Stamped)?;
    let ((qa, _), (_, mr)) = (
        connect(&mut a, &mut b, |it| it)?,
        b.registered(8, Placement::Adjacent)?,
    );
    let write = SendWr::write(Payload::EMPTY, mr.remote(0));
    hosts.is_deaf[0] = true;
    a.guest.post_sends(qa, [write.id(1), write.id(2)])?;
    hosts.pass(MOMENT);
    a.guest.modify_qp(qa, &transition_to(QpState::SQD))?;
    a.guest.post_send(qa, write.id(3))?;
    hosts.pass(MOMENT);
    assert_eq!(a.guest.query_qp(qa)?.sq_draining, 1);
    hosts.reset();
    hosts.is_deaf[0] = false;
    hosts.pass(20 * MOMENT);
    assert_eq!(a.guest.query_qp(qa)?.sq_draining, 0);
    assert_eq!(
        outcomes(&mut a)?,
        [(1, Status::SUCCESS), (2, Status::SUCCESS)]
    );
    Ok(())
}

#[test]
fn fast_registrations_wait_for_no_reply_and_run_once() -> Result<()> {
    let (mut hosts, mut a, mut b) = two_guests(Layout::Stamped)?;
    a.pd = a.guest.create_pd(Context::KERNEL)?;
    a.cq = a.guest.create_cq(Context::KERNEL, 64)?;
    let (qa, qb) = connect(&mut a, &mut b, |it| it)?;
    b.guest.post_recvs(qb, [RecvWr::new(Payload::EMPTY); 8])?;
    let buffer = a.guest.alloc(8, Placement::Adjacent)?;
    let mut mrs = Vec::new();
    for n in 0..4 {
        let mut fast = a.guest.create_fast_mr(a.pd, 1)?;
        let register =
            SendWr::fast_register(a.guest.map_fast_mr(&mut fast, &buffer, 0..8, FULL_ACCESS)?);
        a.guest.post_sends(
            qa,
            [
                register.id(2 * n),
                SendWr::send(Payload::EMPTY).id(2 * n + 1),
            ],
        )?;
        mrs.push(fast);
    }
    hosts.is_deaf[0] = true;
    hosts.pass(MOMENT);
    assert_eq!(completions(&mut b)?.len(), 4);
    hosts.reset();
    hosts.is_deaf[0] = false;
    hosts.pass(20 * MOMENT);
    assert_eq!(
        outcomes(&mut a)?,
        Vec::from_iter((0..8).map(|id| (id, Status::SUCCESS)))
    );
    assert_eq!(outcomes(&mut b)?, []);
    Ok(())
}

#[test]
fn an_unreliable_connection_repeats_nothing_and_outlives_a_partition() -> Result<()> {
    let (mut hosts, mut a, mut b) = two_guests(Layout::Stamped)?;
    let (qa, qb) = connect_unreliably(&mut a, &mut b)?;
    b.guest.post_recvs(qb, [RecvWr::new(Payload::EMPTY); 16])?;
    for (is_deaf, arrivals) in [([true, false], 3), ([true; 2], 0), ([false; 2], 3)] {
        hosts.is_deaf = is_deaf;
        a.guest.post_sends(qa, [SendWr::send(Payload::EMPTY); 3])?;
        hosts.pass(1100 * MOMENT);
        assert_eq!(outcomes(&mut a)?, [(0, Status::SUCCESS); 3]);
        assert_eq!(completions(&mut b)?.len(), arrivals);
    }
    Ok(())
}

#[test]
fn what_follows_a_lost_unreliable_message_arrives_once_whatever_comes_between() -> Result<()> {
    let (mut hosts, mut a, mut b) = two_guests(Layout::Stamped)?;
    let (qa, qb) = connect_unreliably(&mut a, &mut b)?;
    let (other, _) = connect(&mut a, &mut b, |it| it)?;
    let nothing = SendWr::send(Payload::EMPTY);
    // No receive is posted, and no reply gets back.
    hosts.is_deaf[0] = true;
    for qp in [qa, other] {
        a.guest.post_send(qp, nothing)?;
        hosts.pass(MOMENT);
    }
    b.guest.post_recvs(qb, [RecvWr::new(Payload::EMPTY); 4])?;
    a.guest.post_send(qa, nothing)?;
    hosts.pass(MOMENT);
    hosts.is_deaf[0] = false;
    hosts.pass(MOMENT);
    assert_eq!(completions(&mut b)?.len(), 1);
    Ok(())
}
