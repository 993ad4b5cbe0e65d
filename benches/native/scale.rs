//! What large regions and many QPs cost.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::time::clock_getcpuclockid;
use pvrdma_driver::{FULL_ACCESS, Payload, Placement, SendWr};
use pvrdma_testkit::Daemon;
use pvrdma_testkit::method::{Cores, Figures, Samples, median_round, sum_of_rounds};

use crate::latency::IDLE_CONNECTIONS;
use crate::references::Blocks;
use crate::testbed::{Gauge, Subject, complete, settle};

const GIB: usize = 1 << 30;
pub const MANY_CONNECTIONS: usize = 30_000;
/// In how many rounds a daemon gets all its connections.
pub const SETUP_ROUNDS: usize = 100;

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// Scattered pages. The time includes the guest's writing of the page directory.
pub fn register_gauge(subject: &Subject) -> Result<Gauge> {
    let (daemon, mut pair) = subject.two_guests()?;
    let (qp, _) = pair.connect(1, 8)?;
    let buffer = pair.receiver.guest.alloc(GIB, Placement::Scattered)?;
    let mut round = 0u64;
    Ok(Box::new(move || {
        let (sender, receiver) = (&mut pair.sender, &mut pair.receiver);
        let start = Instant::now();
        let mr = receiver.guest.register(receiver.pd, &buffer, FULL_ACCESS)?;
        let time = start.elapsed();

        round += 1;
        let word = round.to_le_bytes();
        let write = SendWr::write(Payload::Inline(&word), mr.remote(GIB - 8));
        sender.guest.post_send(qp, write)?;
        complete(sender)?;
        ensure!(
            receiver.guest.read(&buffer, GIB - 8, 8)? == word,
            "the payload differs"
        );
        receiver.guest.deregister(mr)?;
        settle(&daemon).map(|()| milliseconds(time))
    }))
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
fn anonymous_bytes(daemon: &Daemon) -> Result<f64> {
    let status = fs::read_to_string(daemon.proc_path("status"))?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:"));
    let kibibytes = line
        .context("the kernel reports no RssAnon")?
        .trim_end_matches("kB");
    Ok(kibibytes.trim().parse::<f64>()? * 1024.0)
}
