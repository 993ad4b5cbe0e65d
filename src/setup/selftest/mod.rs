//! `pvrdmad selftest`: two Rust guests exchange verified data through a daemon of their own.

mod cases;
mod daemon;
mod pair;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use pvrdma_backend::verbs::{AdapterChoice, DirectPair};
use pvrdma_conformance::witness::Witness;
use pvrdmad::config::{BackendArgs, BackendConfig};

use self::daemon::OwnDaemon;
use self::pair::{LARGE, Operation, Pair};

const RAM_SIZE: u64 = 64 << 20;
const SMALL: usize = 64;
/// How long each of the two measurements goes on.
const MEASURING_TIME: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    backend: BackendArgs,
    /// With --backend verbs, run only the conformance cases whose names have this text
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
}

/// Starts this program as a daemon with the chosen backend, tests it, and prints what it found.
pub fn run(Arguments { backend, only }: Arguments) -> Result<()> {
    let daemon_args = backend.to_arguments();
    let choice = match backend.into_config(false)? {
        BackendConfig::Verbs(choice) => Some(choice),
        _ => None,
    };
    ensure!(
        only.is_empty() || choice.is_some(),
        "--only needs --backend verbs"
    );
    let cases = cases::choose(&only)?;
    let mut direct = choice.as_ref().map(describe_and_open).transpose()?;
    let mut daemon = OwnDaemon::start(&daemon_args, Default::default())?;
    let measured = measure(&daemon, direct.as_mut()).and_then(|()| daemon.stop());
    eprint!("{}", daemon.log());
    // The cases may tell why the first messages have failed.
    let conforms = direct.map_or(Ok(()), |direct| cases::run(cases, &direct, &daemon_args));
    measured.and(conforms)
}

fn measure(daemon: &OwnDaemon, direct: Option<&mut DirectPair>) -> Result<()> {
    let (first, second) = (daemon.boot(0, RAM_SIZE)?, daemon.boot(1, RAM_SIZE)?);
    let mut pair = Pair::new(first, second).context("cannot connect the two guests")?;
    for size in [0, 1, SMALL, 4095, 4097, LARGE] {
        for operation in [Operation::Send, Operation::Write, Operation::Read] {
            pair.transfer(operation, size)?;
        }
    }
    println!("send, write and read from 0 bytes to 1 MiB: every byte arrived");
    let latency = median_seconds(|| pair.transfer(Operation::Send, SMALL))? * 1e6;
    println!("latency:   {latency:.2} us (median, 64-byte send, from post to arrival)");
    let bandwidth = 1.0 / median_seconds(|| pair.transfer(Operation::Write, LARGE))?;
    println!("bandwidth: {bandwidth:.0} MiB/s (median, one 1 MiB write at a time)");
    if let Some(direct) = direct {
        let its_latency = median_seconds(|| Ok(direct.time_send(SMALL as u32)?))? * 1e6;
        let its_bandwidth = 1.0 / median_seconds(|| Ok(direct.time_write(LARGE as u32)?))?;
        println!(
            "directly:  {its_latency:.2} us and {its_bandwidth:.0} MiB/s, so guests have {:.2} times \
             the latency and {:.2} times the bandwidth",
            latency / its_latency,
            bandwidth / its_bandwidth,
        );
    }
    Ok(())
}

/// Prints what a report of a fault needs to say of the host.
fn describe_and_open(choice: &AdapterChoice) -> Result<DirectPair> {
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    println!(
        "pvrdmad {} on Linux {}",
        env!("CARGO_PKG_VERSION"),
        kernel.trim()
    );
    let direct = DirectPair::open(choice, LARGE as u32)?;
    println!("{}", direct.description);
    Ok(direct)
}

fn median_seconds(mut measure: impl FnMut() -> Result<Duration>) -> Result<f64> {
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.is_empty() || start.elapsed() < MEASURING_TIME {
        times.push(measure()?);
    }
    times.sort_unstable();
    Ok(times[times.len() / 2].as_secs_f64())
}
