//! The daemon and the Rust driver over a real socket, each figure beside a reference.
//!
//! One thread drives the guests from one core, and the daemon has another. A reference is laid out
//! on the same two cores, and takes turns with ours in short rounds.

mod cold;
mod comparison;
mod flood;
mod floors;
mod instant_adapter;
mod large_regions;
mod latency;
mod many_qps;
mod references;
mod restoring;
mod scale;
mod sweep;
mod tcp;
mod testbed;
mod throughput;
mod ucx;
mod vmm;
mod watching;
mod workers;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;
use clap::builder::PossibleValuesParser;
use pvrdma_testkit::method::{Cores, Figures};
use serde::Serialize;

use crate::comparison::Spread;
use crate::testbed::Subject;

/// The name, the unit, the reference's name, and how both are measured.
type Benchmark = (
    &'static str,
    &'static str,
    &'static str,
    fn(Cores) -> Result<Figures>,
);

const NEEDS_ROOT: &str = "tcp_bandwidth_delayed";

#[rustfmt::skip]
const BENCHMARKS: &[Benchmark] = &[
    ("latency_64b", "us", "a cache line's round trip", latency::beside_cache_line),
    ("latency_64b_vs_bare", "us", "the same cache lines with no device", latency::beside_bare_send),
    ("latency_64b_vs_tcp", "us", "TCP loopback, one way", latency::beside_tcp),
    ("latency_64b_vs_ucx", "us", "UCX tag latency, shared memory", latency::beside_ucx),
    ("latency_after_idle", "us", "an eventfd wake-up, one way", latency::after_idle),
    ("latency_3000_idle_qps", "us", "the same with one QP", latency::among_idle_qps),
    ("latency_beside_flood", "us", "memcpy of 256 KiB", flood::worst_99th_percentile),
    ("latency_behind_bulk", "us", "memcpy of 256 KiB", many_qps::behind_bulk),
    ("latency_while_watched", "us", "the same, not watched", watching::latency),
    ("rate_while_watched", "M/s", "the same, not watched", watching::rate),
    ("message_rate_8b", "M/s", "a bare ring of 128-byte entries", throughput::message_rate),
    ("wakeups_per_message", "count", "messages", throughput::wakeups),
    ("rate_1000_qps", "M/s", "the same on one QP", many_qps::rate),
    ("wakeups_1000_qps", "count", "messages", many_qps::wakeups),
    ("bandwidth_64k", "MiB/s", "memcpy over the same buffers", throughput::at_64k),
    ("bandwidth_1m", "MiB/s", "memcpy over the same buffers", throughput::at_1m),
    ("bandwidth_1m_scattered", "MiB/s", "memcpy of one block", throughput::scattered),
    ("bandwidth_1m_vs_ucx", "MiB/s", "UCX tag bandwidth, shared memory", throughput::beside_ucx),
    ("bandwidth_cold", "MiB/s", "the best memcpy of the same buffers", cold::bandwidth),
    ("bandwidth_first_pass", "MiB/s", "the next pass", cold::first_pass),
    ("bandwidth_first_pass_at_once", "MiB/s", "the next pass", cold::first_pass_at_once),
    ("bandwidth_two_workers", "MiB/s", "one worker, a flow at a time", workers::two_flows),
    ("bandwidth_incast", "MiB/s", "the same with one worker", workers::incast),
    ("bandwidth_all_to_all", "MiB/s", "the same with one worker", workers::all_to_all),
    ("bandwidth_one_qp_two_workers", "MiB/s", "the best memcpy on one core", cold::two_workers),
    ("rate_incast", "M/s", "the same with one worker", workers::small_incast),
    ("latency_incast_receiver", "us", "the same with one worker", workers::receiver_latency),
    ("connect_vs_tcp", "us", "a TCP connect and accept", scale::connect_beside_tcp),
    ("register_1g", "ms", "memcpy of 1 GiB", scale::register_gibibyte),
    ("register_beside_traffic", "ms", "the same when idle", scale::register_beside_traffic),
    ("register_64g", "ms", "1 GiB in scattered 4 KiB pages", large_regions::registration),
    ("memory_per_huge_gib", "bytes", "16 KiB", large_regions::memory),
    ("latency_large_mr", "us", "the same to a small region", large_regions::latency),
    ("tcp_latency_64b", "us", "a bare TCP exchange", tcp::latency),
    ("tcp_bandwidth_1m", "MiB/s", "a bare TCP stream under the same cipher", tcp::bandwidth),
    ("tcp_plain_bandwidth_1m_vs_ucx", "MiB/s", "UCX tag bandwidth, TCP", tcp::plain_bandwidth_beside_ucx),
    ("tcp_message_rate_8b_vs_ucx", "M/s", "UCX tag message rate, TCP", tcp::rate_beside_ucx),
    ("tcp_latency_behind_bulk", "us", "256 KiB on that link", tcp::behind_bulk),
    (NEEDS_ROOT, "MiB/s", "a bare TCP stream on that link", tcp::delayed_bandwidth),
    (instant_adapter::ROW, "us", "a cache line's round trip", instant_adapter::latency),
    ("idle_cpu", "cores", "one core", scale::idle_cpu),
    ("setup_30000_qps", "ms", "the same for 3000", scale::setup),
    ("memory_per_qp", "bytes", "2 KiB", scale::memory_per_qp),
    ("restore_30000_qps", "ms", "the time to set them up", restoring::restore),
    ("restart_blackout", "ms", "an empty daemon's first answer", restoring::blackout),
    ("bandwidth_while_logging", "MiB/s", "the same with no dirty log", restoring::bandwidth_while_logging),
    ("latency_while_saving", "us", "the same with no saved state", restoring::latency_while_saving),
    ("rate_while_saving", "M/s", "the same with no saved state", restoring::rate_while_saving),
    ("floor_latency_vs_ucx", "us", "UCX tag latency, shared memory", floors::latency_beside_ucx),
    ("floor_behind_bulk", "us", "memcpy of 256 KiB", floors::behind_bulk),
    ("floor_beside_flood", "us", "memcpy of 256 KiB", floors::lending_a_core),
    ("floor_first_pass", "MiB/s", "the next pass", floors::first_pass),
    ("floor_two_cores", "MiB/s", "the best memcpy on one core", floors::two_cores),
];

#[derive(Parser)]
struct Options {
    /// The benchmarks to run; all by default
    #[arg(value_parser = PossibleValuesParser::new(BENCHMARKS.iter().map(|row| row.0)))]
    names: Vec<String>,
    /// Make this other pvrdmad the reference of every row
    #[arg(long, value_name = "PATH")]
    against: Option<PathBuf>,
    /// About how long the comparison may take [default: a quarter of an hour for all rows]
    #[arg(long, value_name = "N", requires = "against")]
    seconds: Option<u32>,
    /// Instead, draw latency and bandwidth by message size into this SVG file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["names", "against"])]
    plot: Option<PathBuf>,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Serialize)]
struct Row {
    name: &'static str,
    unit: &'static str,
    ours: f64,
    reference: f64,
    reference_name: &'static str,
    ratio: f64,
    #[serde(flatten)]
    spread: Option<Spread>,
}

impl Row {
    fn new(&(name, unit, reference_name, _): &Benchmark, figures: Figures) -> Self {
        Self {
            name,
            unit,
            ours: figures.ours,
            reference: figures.reference,
            reference_name,
            ratio: figures.ratio(),
            spread: None,
        }
    }
}

fn beside_reference(benchmark: &Benchmark, cores: Cores) -> Result<Row> {
    let &(name, unit, _, measure) = benchmark;
    let figures = measure(cores).with_context(|| format!("{name} failed"))?;
    let (Figures { ours, reference }, ratio) = (figures, figures.ratio());
    eprintln!("{name}: {ours:.3} {unit} against {reference:.3}, ratio {ratio:.4}");
    Ok(Row::new(benchmark, figures))
}

fn beside_daemon(chosen: &[&Benchmark], other: &Subject, seconds: Option<u32>) -> Result<Vec<Row>> {
    let names: Vec<_> = chosen.iter().map(|benchmark| benchmark.0).collect();
    let outcomes = comparison::run([&Subject::ours(other.cores), other], &names, seconds)?;
    let row = |(benchmark, (figures, spread)): (&&Benchmark, _)| Row {
        reference_name: "the other daemon",
        spread: Some(spread),
        ..Row::new(benchmark, figures)
    };
    Ok(chosen.iter().zip(outcomes).map(row).collect())
}

fn is_comparable(name: &str) -> bool {
    !(large_regions::ROWS.contains(&name)
        || restoring::ROWS.contains(&name)
        || name == instant_adapter::ROW
        || name.starts_with("tcp_")
        || name.starts_with("floor_"))
}

fn main() -> Result<()> {
    let Options {
        names,
        against,
        seconds,
        plot,
        ..
    } = Options::parse();
    let cores = Cores::claim()?;
    if let Some(file) = plot {
        return sweep::draw(cores, &file);
    }
    let is_chosen = |it: &&Benchmark| match names.is_empty() {
        true => against.is_none() || is_comparable(it.0),
        false => names.iter().any(|name| name == it.0),
    };
    let mut chosen: Vec<_> = BENCHMARKS.iter().filter(is_chosen).collect();
    if names.is_empty() && against.is_none() && !nix::unistd::geteuid().is_root() {
        eprintln!("{NEEDS_ROOT}: skipped, since its network namespaces need root");
        chosen.retain(|it| it.0 != NEEDS_ROOT);
    }
    let rows = match against {
        Some(program) => beside_daemon(&chosen, &Subject { program, cores }, seconds)?,
        None => (chosen.iter().map(|it| beside_reference(it, cores))).collect::<Result<_>>()?,
    };
    println!("{}", serde_json::to_string_pretty(&rows)?);
    Ok(())
}
