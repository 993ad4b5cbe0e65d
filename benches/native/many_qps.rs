//! One guest process that keeps many QPs busy.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use pvrdma_driver::abi::Status;
use pvrdma_driver::{Buffer, Mr, Node, Payload, Placement, Qp, SendWr, pattern};
use pvrdma_testkit::Daemon;
use pvrdma_testkit::method::{Cores, Figures, MIB, Samples, median_round, spin_until, timed};

use crate::references::Blocks;
use crate::testbed::{Gauge, Pair, Subject, settle};
use crate::throughput;

/// One poll, which hands `each` the id of every completion. All must be successes.
#[inline]
pub fn reap_ids(node: &mut Node, mut each: impl FnMut(usize)) -> Result<()> {
    let mut worst = Status::SUCCESS;
    node.guest.poll_each(node.cq, 256, |cqe| match cqe.status {
        Status::SUCCESS => each(cqe.wr_id as usize),
        failure => worst = failure,
    })?;
    ensure!(worst == Status::SUCCESS, "work completed with {worst:?}");
    Ok(())
}

/// Inline writes of 8 bytes, each to the next QP. Every 32nd of a QP is signalled.
struct RoundRobin {
    pair: Pair,
    qps: Vec<Qp>,
    target: (Buffer, Mr),
    rounds: u64,
    daemon: Daemon,
}

impl RoundRobin {
    const QPS: usize = 1000;
    const DEPTH: usize = 128;
    const BATCH: usize = 32;
    /// The messages of each QP in a round.
    const LAPS: usize = 256;

    fn new(subject: &Subject) -> Result<Self> {
        let (daemon, mut pair) = subject.two_guests()?;
        let qps = (0..Self::QPS).map(|_| Ok(pair.connect(Self::DEPTH, 8)?.0));
        let mut this = Self {
            qps: qps.collect::<Result<_>>()?,
            target: (pair.receiver).registered(8 * Self::QPS, Placement::Adjacent)?,
            pair,
            rounds: 0,
            daemon,
        };
        // The rings' pages come to exist.
        this.rate().map(|_| this)
    }

    /// In millions per second.
    fn rate(&mut self) -> Result<f64> {
        self.rounds += 1;
        let words = pattern(self.rounds, 8 * (Self::QPS + Self::LAPS));
        let (sender, mut done) = (&mut self.pair.sender, [0; Self::QPS]);
        let time = timed(|| {
            for lap in 0..Self::LAPS {
                for (index, &qp) in self.qps.iter().enumerate() {
                    if lap - done[index] == Self::DEPTH {
                        spin_until(|| {
                            reap_ids(sender, |id| done[id] += Self::BATCH)?;
                            Ok(lap - done[index] < Self::DEPTH)
                        })?;
                    }
                    let word = Payload::Inline(&words[8 * (lap + index)..][..8]);
                    let write = SendWr::write(word, self.target.1.remote(8 * index));
                    let write = write.signalled((lap + 1).is_multiple_of(Self::BATCH));
                    sender.guest.post_send(qp, write.id(index as u64))?;
                }
            }
            spin_until(|| {
                reap_ids(sender, |id| done[id] += Self::BATCH)?;
                Ok(done == [Self::LAPS; Self::QPS])
            })
        })?;
        let arrived = (self.pair.receiver.guest).read(&self.target.0, 0, 8 * Self::QPS)?;
        let last_lap = &words[8 * (Self::LAPS - 1)..][..arrived.len()];
        ensure!(arrived == last_lap, "the payload differs");
        settle(&self.daemon)?;
        Ok((Self::QPS * Self::LAPS) as f64 / 1e6 / time.as_secs_f64())
    }
}

pub fn rate_gauge(subject: &Subject) -> Result<Gauge> {
    let mut writes = RoundRobin::new(subject)?;
    Ok(Box::new(move || writes.rate()))
}

pub fn rate(cores: Cores) -> Result<Figures> {
    let subject = Subject::ours(cores);
    let (mut many, mut one) = (rate_gauge(&subject)?, throughput::rate_gauge(&subject)?);
    median_round(15, || Ok([many()?, one()?]))
}

/// Each call gives the wake-ups and the messages of one round.
pub fn wakeup_counter(subject: Subject) -> Result<impl FnMut() -> Result<[f64; 2]>> {
    let mut writes = RoundRobin::new(&subject)?;
    Ok(move || {
        let before = subject.counters(&writes.daemon, throughput::WAKEUP_COUNTERS)?;
        writes.rate()?;
        let after = subject.counters(&writes.daemon, throughput::WAKEUP_COUNTERS)?;
        Ok([after[0] - before[0], after[1] - before[1]])
    })
}

pub fn wakeups(cores: Cores) -> Result<Figures> {
    median_round(5, wakeup_counter(Subject::ours(cores))?)
}

/// Longer than the small write's queue stays watched.
pub const PAUSE: Duration = Duration::from_micros(300);
pub const BEHIND_BULK: Samples = Samples {
    warm_up: 100,
    timed: 500,
};

/// The 99th percentile from the post of a small write to its completion, in microseconds, while
/// 100 other QPs each write 1 MiB between buffers of their own, over and over.
pub fn behind_bulk_gauge(subject: &Subject) -> Result<Gauge> {
    const STREAMS: usize = 100;
    const BACKLOG: usize = 2;
    let (daemon, mut pair) = subject.two_guests()?;
    let (payload, mut streams) = (pattern(1, MIB), Vec::new());
    for id in 0..STREAMS {
        let from = pair.sender.registered(MIB, Placement::Adjacent)?;
        let into = pair.receiver.registered(MIB, Placement::Adjacent)?;
        pair.sender.guest.write(&from.0, 0, &payload)?;
        let write = SendWr::write(from.1.sge(0, MIB), into.1.remote(0)).id(id as u64);
        streams.push((pair.connect(BACKLOG, 0)?.0, write, into.0));
    }
    let (small_qp, _) = pair.connect(1, 8)?;
    let (target, mr) = pair.receiver.registered(8, Placement::Adjacent)?;
    let mut serial = 0u64;
    let mut round = move || {
        let Pair { sender, receiver } = &mut pair;
        let mut free_slots = Vec::from_iter(0..STREAMS).repeat(BACKLOG);
        let latency = BEHIND_BULK.percentile(99, || {
            for (qp, write, _) in free_slots.drain(..).map(|id| &streams[id]) {
                sender.guest.post_send(*qp, *write)?;
            }
            let paused = Instant::now();
            spin_until(|| Ok(paused.elapsed() >= PAUSE))?;
            serial += 1;
            let word = serial.to_le_bytes();
            let write = SendWr::write(Payload::Inline(&word), mr.remote(0)).id(STREAMS as u64);
            let time = timed(|| {
                sender.guest.post_send(small_qp, write)?;
                spin_until(|| {
                    reap_ids(sender, |id| free_slots.push(id))?;
                    Ok(free_slots.contains(&STREAMS))
                })
            })?;
            free_slots.retain(|&id| id != STREAMS);
            let arrived = receiver.guest.read(&target, 0, 8)?;
            ensure!(arrived == word, "the payload differs");
            Ok(time)
        })?;
        spin_until(|| {
            reap_ids(sender, |id| free_slots.push(id))?;
            Ok(free_slots.len() == STREAMS * BACKLOG)
        })?;
        for (_, _, into) in &streams {
            let arrived = receiver.guest.read(into, 0, MIB)?;
            ensure!(arrived == payload, "the payload differs");
            receiver.guest.write(into, MIB / 2, &[0; 64])?;
        }
        settle(&daemon).map(|()| latency)
    };
    round()?;
    Ok(Box::new(round))
}

pub fn behind_bulk(cores: Cores) -> Result<Figures> {
    let mut ours = behind_bulk_gauge(&Subject::ours(cores))?;
    let mut blocks = Blocks::new(256 << 10);
    median_round(7, || {
        let ours = ours()?;
        Ok([ours, blocks.memcpy(cores, BEHIND_BULK)?.as_secs_f64() * 1e6])
    })
}
