//! Streams of RDMA writes.

use std::time::Duration;

use anyhow::{Result, ensure};
use pvrdma_driver::{Buffer, Mr, Payload, Placement, Qp, SendWr, pattern};

use crate::method::{
    Cores, Figures, MIB, Samples, mebibytes_per_second, median_round, spin_until, timed,
};
use crate::support::Daemon;
use crate::testbed::{Pair, reap, settle, two_guests};
use crate::{references, ucx};

const DEPTH: usize = 256;
const ROUNDS: usize = 31;

/// Writes from one buffer to one other.
pub struct Stream {
    qp: Qp,
    from: (Buffer, Mr),
    into: (Buffer, Mr),
    payload: Vec<u8>,
    refills: u64,
}

impl Stream {
    pub fn new(pair: &mut Pair, size: usize, placement: Placement) -> Result<Self> {
        Ok(Self {
            qp: pair.connect(DEPTH, 0)?.0,
            from: pair.sender.registered(size, placement)?,
            into: pair.receiver.registered(size, placement)?,
            payload: vec![0; size],
            refills: 0,
        })
    }

    fn request(&self) -> SendWr<'static> {
        SendWr::write(
            self.from.1.sge(0, self.payload.len()),
            self.into.1.remote(0),
        )
    }

    fn refill(&mut self, pair: &Pair) -> Result<()> {
        self.refills += 1;
        self.payload = pattern(self.refills, self.payload.len());
        Ok(pair.sender.guest.write(&self.from.0, 0, &self.payload)?)
    }

    fn verify(&self, pair: &Pair) -> Result<()> {
        let arrived = pair
            .receiver
            .guest
            .read(&self.into.0, 0, self.payload.len())?;
        ensure!(arrived == self.payload, "the payload differs");
        Ok(())
    }

    /// Enough messages for a round of a few milliseconds.
    fn samples(&self) -> Samples {
        let timed = (64 * MIB / self.payload.len()).min(20_000);
        Samples {
            warm_up: timed / 8,
            timed,
        }
    }

    /// In MiB/s, with each write posted and signalled by itself.
    pub fn bandwidth(&mut self, pair: &mut Pair) -> Result<f64> {
        let (samples, request) = (self.samples(), self.request());
        self.refill(pair)?;
        pump::<1>(pair, self.qp, samples.warm_up, |_| request)?;
        let time = pump::<1>(pair, self.qp, samples.timed, |_| request)?;
        self.verify(pair)?;
        Ok(mebibytes_per_second(
            samples.timed * self.payload.len(),
            time,
        ))
    }

    /// In MiB/s, over the same buffers, whose pages must be adjacent.
    pub fn memcpy(&self, cores: Cores, pair: &Pair) -> Result<f64> {
        let (samples, size) = (self.samples(), self.payload.len());
        let from = pair
            .sender
            .guest
            .ram()
            .span(self.from.0.physical(0), size as u64)?;
        let into = pair
            .receiver
            .guest
            .ram()
            .span(self.into.0.physical(0), size as u64)?;
        let time = references::memcpy(cores, from, into, samples)?;
        Ok(mebibytes_per_second(samples.timed * size, time))
    }
}

/// Keeps the send queue full until `count` requests are done. Each is posted by itself, and the
/// last of every `BATCH` is signalled.
fn pump<'a, const BATCH: usize>(
    Pair { sender, .. }: &mut Pair,
    qp: Qp,
    count: usize,
    request: impl Fn(usize) -> SendWr<'a>,
) -> Result<Duration> {
    let (mut posted, mut done) = (0usize, 0);
    timed(|| {
        spin_until(|| {
            while posted < count && posted - done < DEPTH {
                let signalled = (posted + 1).is_multiple_of(BATCH);
                sender
                    .guest
                    .post_send(qp, request(posted).signalled(signalled))?;
                posted += 1;
            }
            done += BATCH * reap(sender, 16)?;
            Ok(done == count)
        })
    })
}

/// Inline writes that each go to the next word of a page. Every 32nd is signalled.
pub fn message_rate(cores: Cores) -> Result<Figures> {
    const COUNT: usize = 1 << 16;
    const PAGE: usize = 4096;
    let (daemon, mut pair) = two_guests(cores)?;
    let (qp, _) = pair.connect(DEPTH, 8)?;
    let (target, mr) = pair.receiver.registered(PAGE, Placement::Adjacent)?;
    let mut seed = 0;
    median_round(ROUNDS, || {
        seed += 1;
        let words = pattern(seed, PAGE);
        let write = |n: usize| {
            let offset = 8 * n % PAGE;
            SendWr::write(Payload::Inline(&words[offset..][..8]), mr.remote(offset))
        };
        pump::<32>(&mut pair, qp, COUNT / 8, write)?;
        let ours = pump::<32>(&mut pair, qp, COUNT, write)?;
        ensure!(
            pair.receiver.guest.read(&target, 0, PAGE)? == words,
            "the payload differs"
        );
        settle(&daemon)?;
        let reference = references::bare_ring(cores, DEPTH, COUNT)?;
        Ok([ours, reference].map(|time| COUNT as f64 / 1e6 / time.as_secs_f64()))
    })
}

/// Small writes, which the daemon can finish as fast as they come.
pub fn wakeups(cores: Cores) -> Result<Figures> {
    let (daemon, mut pair) = two_guests(cores)?;
    let mut stream = Stream::new(&mut pair, 64, Placement::Adjacent)?;
    median_round(5, || {
        let before = daemon.status(0)?.counters;
        stream.bandwidth(&mut pair)?;
        let after = daemon.status(0)?.counters;
        let messages = after.messages_sent - before.messages_sent;
        Ok([(after.wakeups - before.wakeups) as f64, messages as f64])
    })
}

fn beside_memcpy(cores: Cores, size: usize, placement: Placement) -> Result<Figures> {
    let (daemon, mut pair) = two_guests(cores)?;
    let mut stream = Stream::new(&mut pair, size, placement)?;
    let block = match placement {
        Placement::Adjacent => None,
        Placement::Scattered => Some(Stream::new(&mut pair, size, Placement::Adjacent)?),
    };
    median_round(ROUNDS, || {
        let ours = stream.bandwidth(&mut pair)?;
        settle(&daemon)?;
        Ok([
            ours,
            block.as_ref().unwrap_or(&stream).memcpy(cores, &pair)?,
        ])
    })
}

pub fn at_64k(cores: Cores) -> Result<Figures> {
    beside_memcpy(cores, 64 << 10, Placement::Adjacent)
}

pub fn at_1m(cores: Cores) -> Result<Figures> {
    beside_memcpy(cores, MIB, Placement::Adjacent)
}

pub fn scattered(cores: Cores) -> Result<Figures> {
    beside_memcpy(cores, MIB, Placement::Scattered)
}

pub fn beside_ucx(cores: Cores) -> Result<Figures> {
    let (daemon, mut pair) = two_guests(cores)?;
    let mut stream = Stream::new(&mut pair, MIB, Placement::Adjacent)?;
    let samples = Samples {
        warm_up: 32,
        timed: 256,
    };
    median_round(11, || {
        let ours = stream.bandwidth(&mut pair)?;
        settle(&daemon)?;
        Ok([ours, ucx::bandwidth(cores, MIB, samples)?])
    })
}

pub fn two_workers(cores: Cores) -> Result<Figures> {
    let bed = |workers: &str| -> Result<_> {
        let start = || Daemon::start(4, &["--workers", workers]);
        let daemon = cores.visit(&[cores.guests, cores.daemon], start)?;
        let mut flows = Vec::new();
        // Devices go to the workers in turn, so each pair has a worker to itself.
        for first in [0, 1] {
            let mut pair = Pair::on(&daemon, first, first + 2)?;
            flows.push((Stream::new(&mut pair, MIB, Placement::Adjacent)?, pair));
        }
        Ok(move || {
            let bandwidth = asleep_on_events(&mut flows)?;
            settle(&daemon).map(|()| bandwidth)
        })
    };
    let (mut two, mut one) = (bed("2")?, bed("1")?);
    median_round(15, || Ok([two()?, one()?]))
}

/// The bandwidth of all `flows` together, while this thread sleeps until each queue is done.
fn asleep_on_events(flows: &mut [(Stream, Pair)]) -> Result<f64> {
    flows
        .iter_mut()
        .try_for_each(|(stream, pair)| stream.refill(pair))?;
    let time = timed(|| {
        for (stream, Pair { sender, .. }) in flows.iter_mut() {
            let requests = (1..=DEPTH).map(|n| stream.request().signalled(n == DEPTH));
            sender.guest.arm(sender.cq, false)?;
            sender.guest.post_sends(stream.qp, requests)?;
        }
        for (_, Pair { sender, .. }) in flows.iter_mut() {
            sender.guest.wait_notification()?;
            ensure!(
                reap(sender, 1)? == 1,
                "a notification came without its completion"
            );
        }
        Ok(())
    })?;
    flows
        .iter()
        .try_for_each(|(stream, pair)| stream.verify(pair))?;
    Ok(mebibytes_per_second(flows.len() * DEPTH * MIB, time))
}
