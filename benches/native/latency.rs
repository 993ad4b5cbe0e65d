//! The time from posting a send to the receiver's completion.

use std::time::Duration;

use anyhow::{Result, ensure};
use pvrdma_driver::{Buffer, Mr, Payload, Placement, Qp, RecvWr, SendWr, pattern};
use pvrdma_testkit::Daemon;
use pvrdma_testkit::method::{Cores, Figures, Samples, median_round, timed};

use crate::testbed::{Gauge, Pair, Subject, complete, settle};
use crate::{references, ucx};

const SIZE: usize = 64;
/// Messages up to this size go inline, as programs that care for latency send them.
const INLINE: usize = 128;
const DEPTH: usize = 128;
/// A round takes a millisecond or two.
pub const SAMPLES: Samples = Samples {
    warm_up: 200,
    timed: 1000,
};

const IDLE: Duration = Duration::from_millis(2);
const SAMPLES_AFTER_IDLE: Samples = Samples {
    warm_up: 1,
    timed: 9,
};
pub const IDLE_CONNECTIONS: usize = 3000;

/// A connection that sends one signalled message at a time, to receives posted well ahead.
pub struct Probe {
    pair: Pair,
    qps: (Qp, Qp),
    from: (Buffer, Mr),
    into: (Buffer, Mr),
    /// Each message is another window on these bytes.
    supply: Vec<u8>,
    arrived: Vec<u8>,
    sent: usize,
}

impl Probe {
    const WINDOWS: usize = 251;

    pub fn new(mut pair: Pair, size: usize) -> Result<Self> {
        let qps = pair.connect(DEPTH, INLINE)?;
        let from = pair.sender.registered(size, Placement::Adjacent)?;
        let into = pair.receiver.registered(size, Placement::Adjacent)?;
        let receive = RecvWr::new(into.1.sge(0, size));
        pair.receiver.guest.post_recvs(qps.1, [receive; DEPTH])?;
        Ok(Self {
            pair,
            qps,
            from,
            into,
            supply: pattern(1, size + Self::WINDOWS),
            arrived: vec![0; size],
            sent: 0,
        })
    }

    /// Sends fresh bytes and verifies them. Only the post and the receiver's polling are timed.
    pub fn message(&mut self) -> Result<Duration> {
        let (Pair { sender, receiver }, size) = (&mut self.pair, self.arrived.len());
        self.sent += 1;
        let bytes = &self.supply[self.sent % Self::WINDOWS..][..size];
        let payload = if size <= INLINE {
            Payload::Inline(bytes)
        } else {
            sender.guest.write(&self.from.0, 0, bytes)?;
            self.from.1.sge(0, size).into()
        };
        let time = timed(|| {
            sender.guest.post_send(self.qps.0, SendWr::send(payload))?;
            complete(receiver)
        })?;
        complete(sender)?;
        self.into
            .0
            .read(receiver.guest.ram(), 0, &mut self.arrived)?;
        ensure!(self.arrived == bytes, "the payload differs");
        let receive = RecvWr::new(self.into.1.sge(0, size));
        receiver.guest.post_recv(self.qps.1, receive)?;
        Ok(time)
    }
}

pub fn gauge(subject: &Subject, idle_connections: usize) -> Result<Gauge> {
    let (daemon, mut pair) = subject.two_guests()?;
    pair.add_idle_connections(idle_connections)?;
    gauge_of(daemon, pair)
}

pub fn gauge_of(daemon: Daemon, pair: Pair) -> Result<Gauge> {
    let mut probe = Probe::new(pair, SIZE)?;
    settle(&daemon)?;
    Ok(Box::new(move || {
        let latency = SAMPLES.median(|| probe.message())?;
        settle(&daemon).map(|()| latency)
    }))
}

pub fn after_idle_gauge(subject: &Subject) -> Result<Gauge> {
    let (daemon, pair) = subject.two_guests()?;
    let mut probe = Probe::new(pair, SIZE)?;
    Ok(Box::new(move || {
        let latency = SAMPLES_AFTER_IDLE.median(|| {
            settle(&daemon)?;
            std::thread::sleep(IDLE);
            probe.message()
        })?;
        settle(&daemon).map(|()| latency)
    }))
}

fn beside(cores: Cores, rounds: usize, reference: impl Fn() -> Result<f64>) -> Result<Figures> {
    let mut ours = gauge(&Subject::ours(cores), 0)?;
    median_round(rounds, || Ok([ours()?, reference()?]))
}

pub fn beside_cache_line(cores: Cores) -> Result<Figures> {
    gauge_beside_cache_line(cores, gauge(&Subject::ours(cores), 0)?)
}

pub fn gauge_beside_cache_line(cores: Cores, mut ours: Gauge) -> Result<Figures> {
    median_round(201, || {
        Ok([ours()?, references::cache_line(cores, SAMPLES)?])
    })
}

pub fn beside_bare_send(cores: Cores) -> Result<Figures> {
    beside(cores, 201, || references::bare_send(cores, SAMPLES))
}

pub fn beside_tcp(cores: Cores) -> Result<Figures> {
    beside(cores, 21, || references::tcp(cores, SAMPLES))
}

pub fn beside_ucx(cores: Cores) -> Result<Figures> {
    beside(cores, 15, || of_ucx(cores))
}

pub fn of_ucx(cores: Cores) -> Result<f64> {
    let samples = Samples {
        warm_up: 2000,
        timed: 10_000,
    };
    ucx::latency(cores, SIZE, samples)
}

pub fn after_idle(cores: Cores) -> Result<Figures> {
    let mut ours = after_idle_gauge(&Subject::ours(cores))?;
    let reference = || references::eventfd(cores, SAMPLES_AFTER_IDLE, IDLE);
    median_round(31, || Ok([ours()?, reference()?]))
}

pub fn among_idle_qps(cores: Cores) -> Result<Figures> {
    let subject = Subject::ours(cores);
    let (mut crowded, mut lone) = (gauge(&subject, IDLE_CONNECTIONS)?, gauge(&subject, 0)?);
    median_round(101, || Ok([crowded()?, lone()?]))
}
