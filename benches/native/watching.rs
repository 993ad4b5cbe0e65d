//! What watching costs the data path: one 64-byte write at a time beside 30000 idle connections,
//! from the start of an inspection to the end of its answer, and with none.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use pvrdma_driver::{Placement, Qp, SendWr};
use pvrdma_testkit::Daemon;
use pvrdma_testkit::method::{Cores, Figures, median_round};

use crate::scale::MANY_CONNECTIONS;
use crate::testbed::{Pair, Subject, complete, settle};

const ROUNDS: usize = 5;
const TIME_ALONE: Duration = Duration::from_secs(2);

pub fn rate(cores: Cores) -> Result<Figures> {
    watched_and_alone(cores, millions_per_second)
}

pub fn latency(cores: Cores) -> Result<Figures> {
    watched_and_alone(cores, tail_latency)
}

fn millions_per_second(times: &mut [Duration]) -> f64 {
    times.len() as f64 / times.iter().sum::<Duration>().as_secs_f64() / 1e6
}

/// The 99.9th percentile.
fn tail_latency(times: &mut [Duration]) -> f64 {
    let (_, time, _) = times.select_nth_unstable(times.len() * 999 / 1000);
    time.as_secs_f64() * 1e6
}

fn watched_and_alone(cores: Cores, figure: fn(&mut [Duration]) -> f64) -> Result<Figures> {
    let mut writer = Writer::new(&Subject::ours(cores))?;
    median_round(ROUNDS, || {
        let end = Instant::now() + TIME_ALONE;
        let alone = writer.stream.write_until(|now| now >= end)?;
        let watched = writer.write_while_watched(cores)?;
        let inspection: Duration = watched.iter().sum();
        eprintln!("  an inspection took {inspection:.2?}");
        Ok([watched, alone].map(|mut times| figure(&mut times)))
    })
}

/// The latency and the rate of each daemon while it is watched, both from the same rounds.
pub fn latency_and_rate([first, second]: [&Subject; 2]) -> Result<Vec<Figures>> {
    let cores = first.cores;
    let (mut first, mut second) = (Writer::new(first)?, Writer::new(second)?);
    let (mut latencies, mut rates) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let mut times = [
            first.write_while_watched(cores)?,
            second.write_while_watched(cores)?,
        ];
        rates.push(times.each_mut().map(|it| millions_per_second(it)).into());
        latencies.push(times.each_mut().map(|it| tail_latency(it)).into());
    }
    Ok(vec![
        Figures::median(&mut latencies),
        Figures::median(&mut rates),
    ])
}

struct Writer {
    stream: Writes,
    daemon: Daemon,
}

impl Writer {
    fn new(subject: &Subject) -> Result<Self> {
        let (daemon, mut pair) = subject.two_guests()?;
        pair.add_idle_connections(MANY_CONNECTIONS)?;
        let (qp, _) = pair.connect(128, 0)?;
        let (_, from) = pair.sender.registered(64, Placement::Adjacent)?;
        let (_, into) = pair.receiver.registered(64, Placement::Adjacent)?;
        let write = SendWr::write(from.sge(0, 64), into.remote(0));
        let stream = Writes { pair, qp, write };
        Ok(Self { stream, daemon })
    }

    fn write_while_watched(&mut self, cores: Cores) -> Result<Vec<Duration>> {
        let done = AtomicBool::new(false);
        let watch = || {
            let outcome = inspect(&self.daemon);
            done.store(true, Relaxed);
            outcome
        };
        let times =
            cores.with_partner(watch, || self.stream.write_until(|_| done.load(Relaxed)))?;
        settle(&self.daemon).map(|()| times)
    }
}

struct Writes {
    pair: Pair,
    qp: Qp,
    write: SendWr<'static>,
}

impl Writes {
    /// How long each write took, from its post to its completion.
    fn write_until(&mut self, is_over: impl Fn(Instant) -> bool) -> Result<Vec<Duration>> {
        let node = &mut self.pair.sender;
        let (mut now, mut times) = (Instant::now(), Vec::with_capacity(1 << 24));
        while !is_over(now) {
            node.guest.post_send(self.qp, self.write)?;
            complete(node)?;
            let posted = std::mem::replace(&mut now, Instant::now());
            times.push(now - posted);
        }
        Ok(times)
    }
}

/// The daemon's part of `pvrdmad status`. Parsing the answer would only take a core from it.
fn inspect(daemon: &Daemon) -> Result<()> {
    let mut control = UnixStream::connect(daemon.control_socket())?;
    control.write_all(b"{\"command\":\"inspect\"}\n")?;
    let length = io::copy(&mut control, &mut io::sink())?;
    ensure!(
        length > 100 * MANY_CONNECTIONS as u64,
        "the answer is too short"
    );
    Ok(())
}
