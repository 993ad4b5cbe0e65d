//! Streams of RDMA writes.

use std::time::Duration;

use anyhow::{Result, ensure};
use pvrdma_driver::{Buffer, Mr, Payload, Placement, Qp, SendWr, pattern};
use pvrdma_testkit::method::{
    Cores, Figures, MIB, Samples, mebibytes_per_second, median_round, spin_until, timed,
};

use crate::testbed::{Gauge, Pair, Subject, reap, settle};
use crate::{references, ucx};

const DEPTH: usize = 256;
const ROUNDS: usize = 31;
/// The messages in a round of the message rate.
const COUNT: usize = 1 << 16;
pub const WAKEUP_COUNTERS: [&str; 2] = ["wakeups", "messages_sent"];

/// Writes from one buffer to one other.
pub struct Stream {
    pub qp: Qp,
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

    pub fn request(&self) -> SendWr<'static> {
        SendWr::write(
            self.from.1.sge(0, self.payload.len()),
            self.into.1.remote(0),
        )
    }

    pub fn refill(&mut self, pair: &Pair) -> Result<()> {
        self.refills += 1;
        self.payload = pattern(self.refills, self.payload.len());
        Ok(pair.sender.guest.write(&self.from.0, 0, &self.payload)?)
    }

    pub fn verify(&self, pair: &Pair) -> Result<()> {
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
            .span_mut(self.into.0.physical(0), size as u64)?;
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
pub fn rate_gauge(subject: &Subject) -> Result<Gauge> {
    let (daemon, pair) = subject.two_guests()?;
    rate_gauge_of(pair, move || settle(&daemon))
}

pub fn rate_gauge_of(mut pair: Pair, settle: impl Fn() -> Result<()> + 'static) -> Result<Gauge> {
    const PAGE: usize = 4096;
    let (qp, _) = pair.connect(DEPTH, 8)?;
    let (target, mr) = pair.receiver.registered(PAGE, Placement::Adjacent)?;
    let mut seed = 0;
    Ok(Box::new(move || {
        seed += 1;
        let words = pattern(seed, PAGE);
        let write = |n: usize| {
            let offset = 8 * n % PAGE;
            SendWr::write(Payload::Inline(&words[offset..][..8]), mr.remote(offset))
        };
        pump::<32>(&mut pair, qp, COUNT / 8, write)?;
        let time = pump::<32>(&mut pair, qp, COUNT, write)?;
        ensure!(
            pair.receiver.guest.read(&target, 0, PAGE)? == words,
            "the payload differs"
        );
        settle().map(|()| millions_per_second(time))
    }))
}

fn millions_per_second(round: Duration) -> f64 {
    COUNT as f64 / 1e6 / round.as_secs_f64()
}

pub fn message_rate(cores: Cores) -> Result<Figures> {
    let mut ours = rate_gauge(&Subject::ours(cores))?;
    let reference = || references::bare_ring(cores, DEPTH, COUNT).map(millions_per_second);
    median_round(ROUNDS, || Ok([ours()?, reference()?]))
}

/// Each call gives the wake-ups and the messages of a stream of small writes, which the daemon can
/// finish as fast as they come.
pub fn wakeup_counter(subject: Subject) -> Result<impl FnMut() -> Result<[f64; 2]>> {
    let (daemon, mut pair) = subject.two_guests()?;
    let mut stream = Stream::new(&mut pair, 64, Placement::Adjacent)?;
    Ok(move || {
        let before = subject.counters(&daemon, WAKEUP_COUNTERS)?;
        stream.bandwidth(&mut pair)?;
        let after = subject.counters(&daemon, WAKEUP_COUNTERS)?;
        Ok([after[0] - before[0], after[1] - before[1]])
    })
}

pub fn wakeups(cores: Cores) -> Result<Figures> {
    median_round(5, wakeup_counter(Subject::ours(cores))?)
}

pub fn bandwidth_gauge(subject: &Subject, size: usize, placement: Placement) -> Result<Gauge> {
    let (daemon, mut pair) = subject.two_guests()?;
    let mut stream = Stream::new(&mut pair, size, placement)?;
    Ok(Box::new(move || {
        let bandwidth = stream.bandwidth(&mut pair)?;
        settle(&daemon).map(|()| bandwidth)
    }))
}

fn beside_memcpy(cores: Cores, size: usize, placement: Placement) -> Result<Figures> {
    let (daemon, mut pair) = Subject::ours(cores).two_guests()?;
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
    let mut ours = bandwidth_gauge(&Subject::ours(cores), MIB, Placement::Adjacent)?;
    let samples = Samples {
        warm_up: 32,
        timed: 256,
    };
    median_round(11, || {
        Ok([
            ours()?,
            ucx::bandwidth(cores, ucx::Medium::SharedMemory, MIB, samples)?,
        ])
    })
}
