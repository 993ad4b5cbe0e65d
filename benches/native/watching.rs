//! What watching costs the data path: one 64-byte write at a time beside 30000 idle connections,
//! from the start of an inspection to the end of its answer, and with none.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use pvrdma_driver::{Node, Placement, Qp, SendWr};

use crate::method::{Cores, Figures, median_round, timed};
use crate::support::Daemon;
use crate::testbed::{complete, two_guests};

const CONNECTIONS: usize = 30_000;
const ROUNDS: usize = 5;
const TIME_ALONE: Duration = Duration::from_secs(2);

pub fn rate(cores: Cores) -> Result<Figures> {
    watched_and_alone(cores, |times| {
        times.len() as f64 / times.iter().sum::<Duration>().as_secs_f64() / 1e6
    })
}

/// The 99.9th percentile.
pub fn latency(cores: Cores) -> Result<Figures> {
    watched_and_alone(cores, |times| {
        let (_, time, _) = times.select_nth_unstable(times.len() * 999 / 1000);
        time.as_secs_f64() * 1e6
    })
}

fn watched_and_alone(cores: Cores, figure: fn(&mut [Duration]) -> f64) -> Result<Figures> {
    let (daemon, mut pair) = two_guests(cores)?;
    pair.add_idle_connections(CONNECTIONS)?;
    let (qp, _) = pair.connect(128, 0)?;
    let (_, from) = pair.sender.registered(64, Placement::Adjacent)?;
    let (_, into) = pair.receiver.registered(64, Placement::Adjacent)?;
    let write = SendWr::write(from.sge(0, 64), into.remote(0));
    median_round(ROUNDS, || {
        let end = Instant::now() + TIME_ALONE;
        let alone = write_until(&mut pair.sender, qp, write, |now| now >= end)?;
        let done = AtomicBool::new(false);
        let watch = || {
            let time = timed(|| inspect(&daemon));
            done.store(true, Relaxed);
            time.map(|time| eprintln!("  an inspection took {time:.2?}"))
        };
        let watched = cores.with_partner(watch, || {
            write_until(&mut pair.sender, qp, write, |_| done.load(Relaxed))
        })?;
        Ok([watched, alone].map(|mut times| figure(&mut times)))
    })
}

/// How long each write took, from its post to its completion.
fn write_until(
    node: &mut Node,
    qp: Qp,
    write: SendWr<'_>,
    is_over: impl Fn(Instant) -> bool,
) -> Result<Vec<Duration>> {
    let (mut now, mut times) = (Instant::now(), Vec::with_capacity(1 << 24));
    while !is_over(now) {
        node.guest.post_send(qp, write)?;
        complete(node)?;
        let posted = std::mem::replace(&mut now, Instant::now());
        times.push(now - posted);
    }
    Ok(times)
}

/// The daemon's part of `pvrdmad status`. Parsing the answer would only take a core from it.
fn inspect(daemon: &Daemon) -> Result<()> {
    let mut control = UnixStream::connect(daemon.control_socket())?;
    control.write_all(b"{\"command\":\"inspect\"}\n")?;
    let length = io::copy(&mut control, &mut io::sink())?;
    ensure!(length > 100 * CONNECTIONS as u64, "the answer is too short");
    Ok(())
}
