//! What large regions and many QPs cost.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::time::clock_getcpuclockid;
use pvrdma_driver::{FULL_ACCESS, Payload, Placement, SendWr};

use crate::method::{Cores, Figures, Samples, median_round};
use crate::references::Blocks;
use crate::support::Daemon;
use crate::testbed::{complete, settle, two_guests};

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// Scattered pages. The time includes the guest's writing of the page directory.
pub fn register_gibibyte(cores: Cores) -> Result<Figures> {
    const SIZE: usize = 1 << 30;
    let (daemon, mut pair) = two_guests(cores)?;
    let (qp, _) = pair.connect(1, 8)?;
    let buffer = pair.receiver.guest.alloc(SIZE, Placement::Scattered)?;
    let mut blocks = Blocks::new(SIZE);
    let once = Samples {
        warm_up: 0,
        timed: 1,
    };
    let mut round = 0u64;
    median_round(7, || {
        let (sender, receiver) = (&mut pair.sender, &mut pair.receiver);
        let start = Instant::now();
        let mr = receiver.guest.register(receiver.pd, &buffer, FULL_ACCESS)?;
        let ours = start.elapsed();

        round += 1;
        let word = round.to_le_bytes();
        let write = SendWr::write(Payload::Inline(&word), mr.remote(SIZE - 8));
        sender.guest.post_send(qp, write)?;
        complete(sender)?;
        ensure!(
            receiver.guest.read(&buffer, SIZE - 8, 8)? == word,
            "the payload differs"
        );
        receiver.guest.deregister(mr)?;
        settle(&daemon)?;
        Ok([ours, blocks.memcpy(cores, once)?].map(milliseconds))
    })
}

pub fn idle_cpu(cores: Cores) -> Result<Figures> {
    let (daemon, mut pair) = two_guests(cores)?;
    pair.add_idle_connections(3000)?;
    settle(&daemon)?;
    let clock = clock_getcpuclockid(daemon.process.pid())?;
    // One long round, since a median would hide the daemon's rare looks at the queues' ages.
    median_round(1, || {
        let (start, before) = (Instant::now(), clock.now()?);
        std::thread::sleep(Duration::from_secs(30));
        let used = Duration::from(clock.now()? - before);
        Ok([used.div_duration_f64(start.elapsed()), 1.0])
    })
}

/// Creating and connecting that many QPs in each of two guests.
///
/// It takes seconds, so there is one round, in which the two daemons grow by turns.
pub fn setup(cores: Cores) -> Result<Figures> {
    const TURNS: usize = 100;
    let bed = |total: usize| -> Result<_> {
        let (daemon, mut pair) = two_guests(cores)?;
        Ok(move || -> Result<f64> {
            let start = Instant::now();
            for _ in 1..total / TURNS {
                pair.connect(128, 0)?;
            }
            let last = pair.connect(128, 0)?;
            let time = start.elapsed();
            pair.greet(last)?;
            settle(&daemon).map(|()| milliseconds(time))
        })
    };
    let (mut large, mut small) = (bed(30_000)?, bed(3000)?);
    let (mut ours, mut reference) = (0.0, 0.0);
    for _ in 0..TURNS {
        ours += large()?;
        reference += small()?;
    }
    Ok(Figures { ours, reference })
}

/// The growth of the daemon's own memory, per QP that is connected and has carried a message.
pub fn memory_per_qp(cores: Cores) -> Result<Figures> {
    const CONNECTIONS: usize = 5000;
    let (daemon, mut pair) = two_guests(cores)?;
    pair.add_idle_connections(1)?;
    let before = anonymous_bytes(&daemon)?;
    pair.add_idle_connections(CONNECTIONS)?;
    Ok(Figures {
        ours: (anonymous_bytes(&daemon)? - before) / (2 * CONNECTIONS) as f64,
        reference: 2048.0,
    })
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
