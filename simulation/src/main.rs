//! Runs one seed after the other. `cargo xtask simulate` builds and starts this.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use pvrdma_simulation::simulate;

/// Runs daemons and guests under seeded faults, and checks all that the guests see
#[derive(Parser)]
struct Arguments {
    /// The first seed [default: a random one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Go on with the next seeds for so long [default: 60, or only the seed that was given]
    #[arg(long, value_name = "S")]
    seconds: Option<u64>,
    /// How many lines of its trace a failure prints
    #[arg(long, value_name = "N", default_value_t = 40)]
    lines: usize,
    /// Go on after a failure
    #[arg(long)]
    keep_going: bool,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let seconds = (arguments.seconds).unwrap_or(arguments.seed.map_or(60, |_| 0));
    let first = arguments.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let (start, mut seeds, mut failures) = (Instant::now(), 0, 0);
    let (mut successes, mut faults) = (0, 0);
    loop {
        let seed = first.wrapping_add(seeds);
        let outcome = simulate(seed);
        seeds += 1;
        successes += outcome.successes;
        faults += outcome.faults.values().sum::<u64>();
        if let Some(report) = outcome.report(seed, arguments.lines) {
            println!("{}", report.trim_start_matches('\n'));
            failures += 1;
        }
        if start.elapsed() >= Duration::from_secs(seconds) || failures > 0 && !arguments.keep_going
        {
            break;
        }
    }
    println!(
        "{seeds} seeds from {first}: {failures} failed; {successes} requests, {faults} faults"
    );
    ExitCode::from(u8::from(failures > 0))
}
