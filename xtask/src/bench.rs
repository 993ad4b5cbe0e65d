//! `cargo xtask bench`: the native benchmarks, and perftest in real guests.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use comfy_table::{CellAlignment, Table, presets};
use serde::{Deserialize, Serialize};
use xshell::cmd;

use crate::lab::{Job, Lab, Rxe, Transport};
use crate::programs::Programs;
use crate::{host, workspace};

const ROUNDS: usize = 5;

#[derive(Args)]
pub struct Selection {
    /// Print one JSON array instead of a table
    #[arg(long)]
    json: bool,
    /// Run only native benchmarks, with this other pvrdmad as the reference of each
    #[arg(long, value_name = "PATH")]
    against: Option<PathBuf>,
    /// About how long the comparison may take [default: a quarter of an hour for all rows]
    #[arg(long, value_name = "N", requires = "against")]
    seconds: Option<u32>,
    /// The benchmarks to run; all by default
    #[arg(value_name = "NAME")]
    names: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Row {
    name: String,
    unit: String,
    ours: f64,
    reference: f64,
    reference_name: String,
    ratio: f64,
    #[serde(flatten)]
    spread: Option<Spread>,
}

/// How sure the ratio of two daemons is.
#[derive(Serialize, Deserialize)]
struct Spread {
    ratio_low: f64,
    ratio_high: f64,
    pairs: usize,
}

struct GuestBenchmark {
    name: &'static str,
    transport: Transport,
    hosts: u8,
    /// Its name in `tests/guest/bench.sh`.
    measure: &'static str,
    unit: &'static str,
    reference_name: &'static str,
}

const RXE: &str = "rxe in the same guests";

const GUEST_BENCHMARKS: &[GuestBenchmark] = &[
    GuestBenchmark {
        name: "guest_latency_vs_rxe",
        transport: Transport::VhostUser,
        hosts: 1,
        measure: "latency",
        unit: "us",
        reference_name: RXE,
    },
    GuestBenchmark {
        name: "guest_bandwidth_vs_rxe",
        transport: Transport::VhostUser,
        hosts: 1,
        measure: "bandwidth",
        unit: "MiB/s",
        reference_name: RXE,
    },
    GuestBenchmark {
        name: "guest_wakeups_per_message",
        transport: Transport::VhostUser,
        hosts: 1,
        measure: "wakeups",
        unit: "count",
        reference_name: "messages of ib_write_bw",
    },
    GuestBenchmark {
        name: "guest_tcp_bandwidth_vs_rxe",
        transport: Transport::VhostUser,
        hosts: 2,
        measure: "bandwidth",
        unit: "MiB/s",
        reference_name: RXE,
    },
    GuestBenchmark {
        name: "guest_nvme_vs_tcp",
        transport: Transport::VhostUser,
        hosts: 1,
        measure: "nvme",
        unit: "MiB/s",
        reference_name: "NVMe over TCP between the same guests",
    },
    GuestBenchmark {
        name: "stock_latency_vs_rxe",
        transport: Transport::VfioUser,
        hosts: 1,
        measure: "latency",
        unit: "us",
        reference_name: RXE,
    },
];

const VERBS_BENCHMARKS: [&str; 3] = [
    "verbs_latency_64b",
    "floor_verbs_latency",
    "verbs_bandwidth_64k",
];

pub fn run(selection: &Selection, lab: &Lab) -> Result<()> {
    let rows = match selection.against {
        Some(_) => run_natively(selection, &Vec::from_iter(&selection.names), lab)?,
        None => run_everywhere(selection, lab)?,
    };
    match selection.json {
        true => println!("{}", serde_json::to_string_pretty(&rows)?),
        false => println!("{}", table(&rows)),
    }
    Ok(())
}

fn run_everywhere(selection: &Selection, lab: &Lab) -> Result<Vec<Row>> {
    let names = &selection.names;
    let in_guests = |name: &&String| GUEST_BENCHMARKS.iter().any(|known| known.name == *name);
    let native: Vec<_> = names
        .iter()
        .filter(|name| !in_guests(name) && !VERBS_BENCHMARKS.contains(&name.as_str()))
        .collect();
    let mut rows = Vec::new();
    if names.is_empty() || !native.is_empty() {
        rows = run_natively(selection, &native, lab)?;
    }
    for (transport, hosts) in [
        (Transport::VhostUser, 1),
        (Transport::VhostUser, 2),
        (Transport::VfioUser, 1),
    ] {
        let chosen: Vec<_> = GUEST_BENCHMARKS
            .iter()
            .filter(|benchmark| (benchmark.transport, benchmark.hosts) == (transport, hosts))
            .filter(|benchmark| names.is_empty() || names.iter().any(|n| n == benchmark.name))
            .collect();
        if !chosen.is_empty() {
            rows.extend(run_in_guests(
                &Lab {
                    hosts,
                    ..lab.clone()
                },
                transport,
                &chosen,
            )?);
        }
    }
    let mut on_verbs = VERBS_BENCHMARKS.to_vec();
    on_verbs.retain(|known| names.is_empty() || names.iter().any(|name| name == known));
    if !on_verbs.is_empty() {
        rows.extend(run_on_rxe(lab, &on_verbs)?);
    }
    Ok(rows)
}

fn run_natively(selection: &Selection, names: &[&String], lab: &Lab) -> Result<Vec<Row>> {
    // Cargo runs a benchmark in another folder than the caller's.
    let find = |path: &PathBuf| {
        path.canonicalize()
            .with_context(|| format!("cannot find {path:?}"))
    };
    let sh = workspace::shell()?;
    let mut bench = cmd!(sh, "cargo bench --bench native -- {names...}");
    if let Some(daemon) = &lab.daemon {
        bench = bench.env("PVRDMAD", find(daemon)?);
    }
    if let Some(seconds) = selection.seconds {
        bench = bench.arg(format!("--seconds={seconds}"));
    }
    match &selection.against {
        Some(other) => bench = bench.arg("--against").arg(find(other)?),
        None => host::install(host::BENCH)?,
    }
    host::install(host::RUST_BUILD)?;
    let json = bench.read()?;
    serde_json::from_str(&json).context("cannot read the native benchmarks' results")
}

/// A guest with rxe plays the host.
fn run_on_rxe(base: &Lab, names: &[&str]) -> Result<Vec<Row>> {
    let programs = Programs::for_benchmarks(base)?;
    let mut lab = programs.on_rxe(base, 1);
    lab.environment.push(("MEASURE".into(), names.join(" ")));
    (lab.cpus, lab.timeout) = (2, Some(Duration::from_secs(600)));
    eprintln!("xtask: measuring the verbs backend in a guest");
    let job = Job::Script(workspace::path("tests/guest/bench-verbs.sh"));
    let mut rows = None;
    lab.run(&job, &mut |source, line| match serde_json::from_str(line) {
        Ok(results) => rows = Some(results),
        Err(_) => eprintln!("{source} {line}"),
    })?;
    rows.context("the benchmarks of the verbs backend gave no results")
}

fn run_in_guests(base: &Lab, transport: Transport, chosen: &[&GuestBenchmark]) -> Result<Vec<Row>> {
    let measures: Vec<_> = chosen.iter().map(|benchmark| benchmark.measure).collect();
    let mut lab = Lab {
        transports: vec![transport],
        rxe: Rxe::Beside,
        environment: vec![
            ("MEASURE".into(), measures.join(" ")),
            ("ROUNDS".into(), ROUNDS.to_string()),
        ],
        timeout: Some(Duration::from_secs(1200)),
        ..base.clone()
    };
    if measures.contains(&"nvme") {
        (lab.packages, lab.memory) = (vec!["fio".into(), "nvme-cli".into()], "2G".into());
    }
    eprintln!("xtask: measuring in guests over {}", transport.name());
    let job = Job::Script(workspace::path("tests/guest/bench.sh"));
    let mut lines = Vec::new();
    let ended = lab.run(&job, &mut |source, line| {
        lines.push(format!("{source} {line}"))
    });
    let rows = ended.and_then(|()| {
        chosen
            .iter()
            .map(|benchmark| benchmark.row(&lines))
            .collect()
    });
    rows.inspect_err(|_| eprintln!("{}", lines.join("\n")))
}

impl GuestBenchmark {
    fn row(&self, lines: &[String]) -> Result<Row> {
        let mark = format!("@sample {} ", self.measure);
        let samples = lines.iter().filter_map(|line| line.split_once(&mark));
        // perftest prints "inf" or "-nan" when a busy host spoils its clock calibration.
        let figure = |text: &str| text.parse().ok().filter(|figure: &f64| figure.is_finite());
        let (ours, reference): (Vec<_>, Vec<_>) = samples
            .filter_map(|(_, figures)| figures.split_once(' '))
            .filter_map(|(ours, reference)| Some((figure(ours)?, figure(reference)?)))
            .filter(|&(_, reference)| reference > 0.0)
            .unzip();
        let (name, usable) = (self.name, ours.len());
        ensure!(usable > ROUNDS / 2, "{name}: only {usable} usable rounds");
        let (ours, reference) = (median(ours), median(reference));
        Ok(Row {
            name: name.into(),
            unit: self.unit.into(),
            ours,
            reference,
            reference_name: self.reference_name.into(),
            ratio: ours / reference,
            spread: None,
        })
    }
}

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[(figures.len() - 1) / 2].midpoint(figures[figures.len() / 2])
}

fn table(rows: &[Row]) -> Table {
    let mut table = Table::new();
    table.load_preset(presets::ASCII_MARKDOWN);
    table.set_header([
        "Name",
        "Ours",
        "Reference",
        "Ratio",
        "Unit",
        "The reference is",
    ]);
    for row in rows {
        let [ours, reference, ratio] = [row.ours, row.reference, row.ratio].map(three_digits);
        let ratio = match &row.spread {
            Some(it) => {
                let (ratio, low, high) = (row.ratio, it.ratio_low, it.ratio_high);
                format!("{ratio:.3} ({low:.3} to {high:.3}, {:3} pairs)", it.pairs)
            }
            None => ratio,
        };
        table.add_row([
            &row.name,
            &ours,
            &reference,
            &ratio,
            &row.unit,
            &row.reference_name,
        ]);
    }
    for figures in table.column_iter_mut().skip(1).take(3) {
        figures.set_cell_alignment(CellAlignment::Right);
    }
    table
}

/// Drops the decimals beyond three significant digits.
fn three_digits(figure: f64) -> String {
    let decimals = (0..8).find(|&decimals| figure * 10f64.powi(decimals) >= 100.0);
    format!("{figure:.*}", decimals.unwrap_or(0) as usize)
}
