//! What large regions and many QPs cost.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::time::clock_getcpuclockid;
use pvrdma_driver::{Buffer, FULL_ACCESS, Payload, Placement, Qp, SendWr};
use pvrdma_testkit::Daemon;
use pvrdma_testkit::method::{Cores, Figures, MIB, Samples, median_round, sum_of_rounds};

use crate::latency::IDLE_CONNECTIONS;
use crate::references::{Blocks, tcp_connect};
use crate::testbed::{Gauge, Pair, Subject, complete, reap, settle};

const GIB: usize = 1 << 30;
pub const MANY_CONNECTIONS: usize = 30_000;
/// In how many rounds a daemon gets all its connections.
pub const SETUP_ROUNDS: usize = 100;

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// A guest with 1 GiB of scattered pages to register, and a peer that can check the result.
struct Registrar {
    pair: Pair,
    qp: Qp,
    buffer: Buffer,
    rounds: u64,
}

impl Registrar {
    fn new(mut pair: Pair) -> Result<Self> {
        Ok(Self {
            qp: pair.connect(1, 8)?.0,
            buffer: pair.receiver.guest.alloc(GIB, Placement::Scattered)?,
            pair,
            rounds: 0,
        })
    }

    /// In milliseconds, which include the guest's writing of the page directory.
    fn time(&mut self) -> Result<f64> {
        let Pair { sender, receiver } = &mut self.pair;
        let start = Instant::now();
        let mr = (receiver.guest).register(receiver.pd, &self.buffer, FULL_ACCESS)?;
        let time = start.elapsed();

        self.rounds += 1;
        let word = self.rounds.to_le_bytes();
        let write = SendWr::write(Payload::Inline(&word), mr.remote(GIB - 8));
        sender.guest.post_send(self.qp, write)?;
        complete(sender)?;
        let arrived = receiver.guest.read(&self.buffer, GIB - 8, 8)?;
        ensure!(arrived == word, "the payload differs");
        receiver.guest.deregister(mr)?;
        Ok(milliseconds(time))
    }
}

pub fn register_gauge(subject: &Subject) -> Result<Gauge> {
    let (daemon, pair) = subject.two_guests()?;
    let mut registrar = Registrar::new(pair)?;
    Ok(Box::new(move || {
        let time = registrar.time()?;
        settle(&daemon).map(|()| time)
    }))
}

/// The same, while two other guests keep the daemon's one core busy with writes of 1 MiB.
pub fn register_beside_traffic_gauge(subject: &Subject) -> Result<Gauge> {
    const BACKLOG: usize = 16384;
    let daemon = subject.pinned_daemon(4)?;
    let mut registrar = Registrar::new(Pair::on(&daemon, 0, 1)?)?;
    let mut neighbours = Pair::on(&daemon, 2, 3)?;
    let (_, from) = neighbours.sender.registered(MIB, Placement::Adjacent)?;
    let (_, into) = neighbours.receiver.registered(MIB, Placement::Adjacent)?;
    let write = SendWr::write(from.sge(0, MIB), into.remote(0));
    Ok(Box::new(move || {
        let (qp, _) = neighbours.connect(BACKLOG, 0)?;
        let sender = &mut neighbours.sender;
        let writes = (1..=BACKLOG).map(|n| write.signalled(n == 1 || n == BACKLOG));
        sender.guest.post_sends(qp, writes)?;
        complete(sender)?;
        let time = registrar.time()?;
        ensure!(reap(sender, 1)? == 0, "the traffic has ended too soon");
        sender.guest.destroy_qp(qp)?;
        settle(&daemon).map(|()| time)
    }))
}

pub fn register_beside_traffic(cores: Cores) -> Result<Figures> {
    let subject = Subject::ours(cores);
    let mut busy = register_beside_traffic_gauge(&subject)?;
    let mut idle = register_gauge(&subject)?;
    median_round(11, || Ok([busy()?, idle()?]))
}

const BURST: usize = 200;

/// The mean time to create and connect a QP in each of two guests, in microseconds.
pub fn connect_gauge(subject: &Subject) -> Result<Gauge> {
    let (daemon, mut pair) = subject.two_guests()?;
    Ok(Box::new(move || {
        let start = Instant::now();
        let burst = (0..BURST).map(|_| pair.connect(128, 0));
        let connections = burst.collect::<Result<Vec<_>>>()?;
        let time = start.elapsed();
        // The next burst gets these rings' pages, which exist by then, as those of a guest do.
        for qps in connections {
            pair.greet(qps)?;
            pair.sender.guest.destroy_qp(qps.0)?;
            pair.receiver.guest.destroy_qp(qps.1)?;
        }
        settle(&daemon).map(|()| time.as_secs_f64() * 1e6 / BURST as f64)
    }))
}

pub fn connect_beside_tcp(cores: Cores) -> Result<Figures> {
    let mut ours = connect_gauge(&Subject::ours(cores))?;
    median_round(15, || Ok([ours()?, tcp_connect(cores, BURST)?]))
}

pub fn register_gibibyte(cores: Cores) -> Result<Figures> {
    let mut ours = register_gauge(&Subject::ours(cores))?;
    let mut blocks = Blocks::new(GIB);
    let once = Samples {
        warm_up: 0,
        timed: 1,
    };
    median_round(7, || {
        Ok([ours()?, milliseconds(blocks.memcpy(cores, once)?)])
    })
}

/// The share of a core that an idle daemon of each subject uses, all over the same time.
///
/// That is one long round, since a median would hide the daemon's rare looks at the queues' ages.
pub fn idle_shares(subjects: &[&Subject]) -> Result<Vec<f64>> {
    let mut beds = Vec::new();
    for subject in subjects {
        let (daemon, mut pair) = subject.two_guests()?;
        pair.add_idle_connections(IDLE_CONNECTIONS)?;
        settle(&daemon)?;
        beds.push((daemon, pair));
    }
    let cpu_times = || -> nix::Result<Vec<_>> {
        let pids = beds.iter().map(|(daemon, _)| daemon.process.pid());
        pids.map(|pid| clock_getcpuclockid(pid)?.now()).collect()
    };
    let (start, before) = (Instant::now(), cpu_times()?);
    std::thread::sleep(Duration::from_secs(30));
    let (after, elapsed) = (cpu_times()?, start.elapsed());
    let share = |(after, before)| Duration::from(after - before).div_duration_f64(elapsed);
    Ok(after.into_iter().zip(before).map(share).collect())
}

pub fn idle_cpu(cores: Cores) -> Result<Figures> {
    Ok([idle_shares(&[&Subject::ours(cores)])?[0], 1.0].into())
}

/// Creates and connects `total` QPs in each of two guests, over [`SETUP_ROUNDS`] rounds.
pub fn setup_gauge(subject: &Subject, total: usize) -> Result<Gauge> {
    let (daemon, mut pair) = subject.two_guests()?;
    Ok(Box::new(move || {
        let start = Instant::now();
        for _ in 1..total / SETUP_ROUNDS {
            pair.connect(128, 0)?;
        }
        let last = pair.connect(128, 0)?;
        let time = start.elapsed();
        pair.greet(last)?;
        settle(&daemon).map(|()| milliseconds(time))
    }))
}

/// It takes seconds, so it is done once, and the two daemons grow by turns.
pub fn setup(cores: Cores) -> Result<Figures> {
    let subject = Subject::ours(cores);
    let mut large = setup_gauge(&subject, MANY_CONNECTIONS)?;
    let mut small = setup_gauge(&subject, MANY_CONNECTIONS / 10)?;
    sum_of_rounds(SETUP_ROUNDS, || Ok([large()?, small()?]))
}

/// The growth of the daemon's own memory, per QP that is connected and has carried a message.
pub fn bytes_per_qp(subject: &Subject) -> Result<f64> {
    const CONNECTIONS: usize = 5000;
    let (daemon, mut pair) = subject.two_guests()?;
    pair.add_idle_connections(1)?;
    let before = anonymous_bytes(&daemon)?;
    pair.add_idle_connections(CONNECTIONS)?;
    Ok((anonymous_bytes(&daemon)? - before) / (2 * CONNECTIONS) as f64)
}

pub fn memory_per_qp(cores: Cores) -> Result<Figures> {
    Ok([bytes_per_qp(&Subject::ours(cores))?, 2048.0].into())
}

/// Resident memory that is neither guest RAM nor the program's file.
pub fn anonymous_bytes(daemon: &Daemon) -> Result<f64> {
    let status = fs::read_to_string(daemon.proc_path("status"))?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:"));
    let kibibytes = line
        .context("the kernel reports no RssAnon")?
        .trim_end_matches("kB");
    Ok(kibibytes.trim().parse::<f64>()? * 1024.0)
}
