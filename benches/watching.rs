//! What watching costs the data path: 64-byte writes beside 30000 idle connections, while the
//! daemon is inspected without a break and while it is not. See `docs/monitoring.md`.

#[allow(dead_code, reason = "it is the other benchmarks' too")]
#[path = "native/method.rs"]
mod method;
#[path = "../tests/support/mod.rs"]
mod support;
#[allow(dead_code, reason = "it is the other benchmarks' too")]
#[path = "native/testbed.rs"]
mod testbed;

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::time::clock_getcpuclockid;
use pvrdma_driver::{Node, Placement, Qp, SendWr};

use crate::method::Cores;
use crate::support::Daemon;

const CONNECTIONS: usize = 30_000;
const ROUNDS: usize = 9;
const ROUND_TIME: Duration = Duration::from_secs(1);
const IDLE_TIME: Duration = Duration::from_secs(30);
const FIGURES: [&str; 5] = [
    "writes a second",
    "median, ns",
    "99%, ns",
    "99.9%, ns",
    "99.99%, ns",
];

/// One write at a time, from its post to its completion.
fn write_for_a_round(node: &mut Node, qp: Qp, write: SendWr<'_>) -> Result<[f64; 5]> {
    let (start, mut times) = (Instant::now(), Vec::with_capacity(1 << 23));
    let mut now = start;
    while now - start < ROUND_TIME {
        node.guest.post_send(qp, write)?;
        testbed::complete(node)?;
        let posted = std::mem::replace(&mut now, Instant::now());
        times.push((now - posted).as_nanos() as u64);
    }
    times.sort_unstable();
    let at = |share: f64| times[(times.len() as f64 * share) as usize] as f64;
    let rate = times.len() as f64 / (now - start).as_secs_f64();
    Ok([rate, at(0.5), at(0.99), at(0.999), at(0.9999)])
}

/// The daemon's part of `pvrdmad status`. Reading the answer would only take a core from the guest.
fn inspect(daemon: &Daemon) -> Result<()> {
    let mut control = UnixStream::connect(daemon.control_socket())?;
    control.write_all(b"{\"command\":\"inspect\"}\n")?;
    let length = io::copy(&mut control, &mut io::sink())?;
    ensure!(length > 100 * CONNECTIONS as u64, "the answer is too short");
    Ok(())
}

fn main() -> Result<()> {
    let cores = Cores::claim()?;
    let (daemon, mut pair) = testbed::two_guests(cores)?;
    pair.add_idle_connections(CONNECTIONS)?;
    let (qp, _) = pair.connect(128, 0)?;
    let (_, from) = pair.sender.registered(64, Placement::Adjacent)?;
    let (_, into) = pair.receiver.registered(64, Placement::Adjacent)?;
    let write = SendWr::write(from.sge(0, 64), into.remote(0));

    let clock = clock_getcpuclockid(daemon.process.pid())?;
    let before = clock.now()?;
    std::thread::sleep(IDLE_TIME);
    let idle = Duration::from(clock.now()? - before).div_duration_f64(IDLE_TIME);
    println!("share of a core while idle: {idle:.5}");
    let (start, before) = (Instant::now(), clock.now()?);
    daemon.ask(&["status"])?;
    let used = Duration::from(clock.now()? - before);
    println!(
        "status: {:.2?}, with {used:.2?} of the daemon's CPU",
        start.elapsed()
    );

    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let alone = write_for_a_round(&mut pair.sender, qp, write)?;
        let done = AtomicBool::new(false);
        let watch = || {
            while !done.load(Relaxed) {
                inspect(&daemon)?;
            }
            Ok(())
        };
        let watched = cores.with_partner(watch, || {
            let figures = write_for_a_round(&mut pair.sender, qp, write);
            done.store(true, Relaxed);
            figures
        })?;
        rounds.push((alone, watched));
    }
    println!("{:16} {:>9} {:>9} {:>6}", "", "alone", "watched", "ratio");
    for (index, name) in FIGURES.iter().enumerate() {
        let mut pairs: Vec<_> = rounds.iter().map(|(a, b)| (a[index], b[index])).collect();
        pairs.sort_by(|a, b| (a.1 / a.0).total_cmp(&(b.1 / b.0)));
        let (alone, watched) = pairs[ROUNDS / 2];
        println!(
            "{name:16} {alone:9.0} {watched:9.0} {:6.2}",
            watched / alone
        );
    }
    Ok(())
}
