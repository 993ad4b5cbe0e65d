//! Two builds of the daemon on the same work, in turns.
//!
//! A fresh daemon of each build is started, with fresh guests. They take turns on one core while
//! the other sleeps, and the round with the median ratio stands for that pair. Where a process's
//! memory happens to lie can favour it for its whole life. So new pairs follow until the row's time
//! is used, each build going first in turn, and the row shows the pair with the median ratio.
//!
//! The rows of saved state are left out, and those of large MRs and between hosts run only when
//! they are named, since an older daemon lacks all three.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use pvrdma_driver::Placement::{Adjacent, Scattered};
use pvrdma_testkit::method::{Figures, MIB, median_round, sum_of_rounds};
use serde::Serialize;

use crate::testbed::{Gauge, Subject};
use crate::{
    cold, flood, large_regions, latency, many_qps, scale, tcp, throughput, watching, workers,
};

/// How some rows are compared.
struct Plan {
    rows: &'static [&'static str],
    /// Its share of the time.
    seconds: f64,
    /// Starts fresh daemons in pairs, and returns each row's figures for one pair after another.
    /// The first subject's figure is `ours`.
    trial: fn([&Subject; 2]) -> Result<Vec<Figures>>,
}

#[rustfmt::skip]
const PLANS: &[Plan] = &[
    Plan { rows: &["latency_64b"], seconds: 30.0,
        trial: |both| in_turns(both, 21, |it| latency::gauge(it, 0)) },
    Plan { rows: &["latency_after_idle"], seconds: 30.0,
        trial: |both| in_turns(both, 9, latency::after_idle_gauge) },
    Plan { rows: &["latency_3000_idle_qps"], seconds: 40.0,
        trial: |both| in_turns(both, 51, |it| latency::gauge(it, latency::IDLE_CONNECTIONS)) },
    Plan { rows: &["latency_beside_flood"], seconds: 70.0,
        trial: |both| Ok(vec![flood::worst_of_each(both)?]) },
    Plan { rows: &["latency_while_watched", "rate_while_watched"], seconds: 140.0,
        trial: watching::latency_and_rate },
    Plan { rows: &["message_rate_8b"], seconds: 30.0,
        trial: |both| in_turns(both, 11, throughput::rate_gauge) },
    Plan { rows: &["wakeups_per_message"], seconds: 10.0,
        trial: |both| in_turns(both, 9, |it| quotient(throughput::wakeup_counter(it.clone())?)) },
    Plan { rows: &["bandwidth_64k"], seconds: 20.0,
        trial: |both| in_turns(both, 11, |it| throughput::bandwidth_gauge(it, 64 << 10, Adjacent)) },
    Plan { rows: &["bandwidth_1m"], seconds: 20.0,
        trial: |both| in_turns(both, 11, |it| throughput::bandwidth_gauge(it, MIB, Adjacent)) },
    Plan { rows: &["bandwidth_1m_scattered"], seconds: 20.0,
        trial: |both| in_turns(both, 11, |it| throughput::bandwidth_gauge(it, MIB, Scattered)) },
    Plan { rows: &["bandwidth_two_workers"], seconds: 30.0,
        trial: |both| in_turns(both, 7, |it| workers::two_flows_gauge(it, 2)) },
    Plan { rows: &["latency_behind_bulk"], seconds: 25.0,
        trial: |both| in_turns(both, 3, many_qps::behind_bulk_gauge) },
    Plan { rows: &["rate_1000_qps"], seconds: 20.0,
        trial: |both| in_turns(both, 5, many_qps::rate_gauge) },
    Plan { rows: &["wakeups_1000_qps"], seconds: 10.0,
        trial: |both| in_turns(both, 3, |it| quotient(many_qps::wakeup_counter(it.clone())?)) },
    Plan { rows: &["bandwidth_cold"], seconds: 40.0,
        trial: |both| in_turns(both, 3, cold::gauge) },
    Plan { rows: &["bandwidth_first_pass"], seconds: 20.0,
        trial: |both| in_turns(both, 1, |it| first_pass(it, false)) },
    Plan { rows: &["bandwidth_first_pass_at_once"], seconds: 20.0,
        trial: |both| in_turns(both, 1, |it| first_pass(it, true)) },
    Plan { rows: &["bandwidth_incast"], seconds: 15.0,
        trial: |both| in_turns(both, 5, |it| workers::incast_gauge(it, 2)) },
    Plan { rows: &["bandwidth_all_to_all"], seconds: 15.0,
        trial: |both| in_turns(both, 5, |it| workers::all_to_all_gauge(it, 2)) },
    Plan { rows: &["bandwidth_one_qp_two_workers"], seconds: 40.0,
        trial: |both| in_turns(both, 3, cold::two_workers_gauge) },
    Plan { rows: &["rate_incast"], seconds: 15.0,
        trial: |both| in_turns(both, 5, |it| workers::small_incast_gauge(it, 2)) },
    Plan { rows: &["latency_incast_receiver"], seconds: 20.0,
        trial: |both| in_turns(both, 3, |it| workers::receiver_latency_gauge(it, 2)) },
    Plan { rows: &["connect_vs_tcp"], seconds: 15.0,
        trial: |both| in_turns(both, 5, scale::connect_gauge) },
    Plan { rows: &["register_beside_traffic"], seconds: 15.0,
        trial: |both| in_turns(both, 5, scale::register_beside_traffic_gauge) },
    Plan { rows: &["register_1g"], seconds: 15.0,
        trial: |both| in_turns(both, 15, scale::register_gauge) },
    Plan { rows: &["register_64g"], seconds: 15.0,
        trial: |both| in_turns(both, 15, large_regions::registration_gauge) },
    Plan { rows: &["memory_per_huge_gib"], seconds: 5.0,
        trial: |[x, y]| Ok(vec![[large_regions::bytes_per_gibibyte(x)?, large_regions::bytes_per_gibibyte(y)?].into()]) },
    Plan { rows: &["latency_large_mr"], seconds: 20.0,
        trial: |both| in_turns(both, 21, large_regions::latency_gauge) },
    Plan { rows: &["tcp_latency_64b"], seconds: 15.0,
        trial: |both| in_turns(both, 11, tcp::latency_gauge) },
    Plan { rows: &["tcp_bandwidth_1m"], seconds: 20.0,
        trial: |both| in_turns(both, 7, tcp::bandwidth_gauge) },
    Plan { rows: &["tcp_plain_bandwidth_1m_vs_ucx"], seconds: 20.0,
        trial: |both| in_turns(both, 7, tcp::plain_bandwidth_gauge) },
    Plan { rows: &["tcp_message_rate_8b_vs_ucx"], seconds: 15.0,
        trial: |both| in_turns(both, 7, tcp::rate_gauge) },
    Plan { rows: &["tcp_latency_behind_bulk"], seconds: 20.0,
        trial: |both| in_turns(both, 3, tcp::behind_bulk_gauge) },
    Plan { rows: &["idle_cpu"], seconds: 45.0, trial: idle_cpu },
    Plan { rows: &["setup_30000_qps"], seconds: 80.0, trial: setup },
    Plan { rows: &["memory_per_qp"], seconds: 10.0,
        trial: |[x, y]| Ok(vec![[scale::bytes_per_qp(x)?, scale::bytes_per_qp(y)?].into()]) },
];

/// Rows that differ only in their reference share one measurement.
fn measured_as(row: &str) -> &str {
    match row {
        "latency_64b_vs_bare" | "latency_64b_vs_tcp" | "latency_64b_vs_ucx" => "latency_64b",
        "bandwidth_1m_vs_ucx" => "bandwidth_1m",
        _ => row,
    }
}

fn in_turns(
    [first, second]: [&Subject; 2],
    rounds: usize,
    gauge: fn(&Subject) -> Result<Gauge>,
) -> Result<Vec<Figures>> {
    let (mut first, mut second) = (gauge(first)?, gauge(second)?);
    Ok(vec![median_round(rounds, || Ok([first()?, second()?]))?])
}

fn quotient(mut count: impl FnMut() -> Result<[f64; 2]> + 'static) -> Result<Gauge> {
    Ok(Box::new(move || {
        count().map(|[wakeups, messages]| wakeups / messages)
    }))
}

fn first_pass(subject: &Subject, sends_at_once: bool) -> Result<Gauge> {
    let subject = subject.clone();
    Ok(Box::new(move || {
        Ok(cold::first_and_later_pass(&subject, sends_at_once)?[0])
    }))
}

/// Idle daemons leave each other alone, so several pairs share one long wait.
fn idle_cpu([first, second]: [&Subject; 2]) -> Result<Vec<Figures>> {
    let shares = scale::idle_shares(&[first, second, second, first].repeat(3))?;
    let pairs = |it: &[f64]| [[it[0], it[1]], [it[3], it[2]]].map(Figures::from);
    Ok(shares.chunks(4).flat_map(pairs).collect())
}

fn setup(both: [&Subject; 2]) -> Result<Vec<Figures>> {
    let [first, second] = both.map(|it| scale::setup_gauge(it, scale::MANY_CONNECTIONS));
    let (mut first, mut second) = (first?, second?);
    Ok(vec![sum_of_rounds(scale::SETUP_ROUNDS, || {
        Ok([first()?, second()?])
    })?])
}

/// How sure a ratio is.
#[derive(Clone, Copy, Serialize)]
pub struct Spread {
    /// The true median lies between these two with 95% confidence, given six pairs or more.
    pub ratio_low: f64,
    pub ratio_high: f64,
    /// Of daemons.
    pub pairs: usize,
}

/// The outcome for each of `rows`, after about `seconds` if given.
pub fn run(
    both: [&Subject; 2],
    rows: &[&str],
    seconds: Option<u32>,
) -> Result<Vec<(Figures, Spread)>> {
    let is_wanted = |plan: &&Plan| rows.iter().any(|row| plan.rows.contains(&measured_as(row)));
    let plans: Vec<_> = PLANS.iter().filter(is_wanted).collect();
    let usual: f64 = plans.iter().map(|plan| plan.seconds).sum();
    let stretch = seconds.map_or(1.0, |seconds| f64::from(seconds) / usual);
    let mut outcomes = Vec::new();
    for plan in plans {
        let all = plan.repeat(both, Duration::from_secs_f64(plan.seconds * stretch));
        let all = all.with_context(|| format!("{} failed", plan.rows[0]))?;
        for (index, &row) in plan.rows.iter().enumerate() {
            let of_row = all.iter().skip(index).step_by(plan.rows.len());
            let (median, spread) = summarise(of_row.copied().collect());
            let Spread {
                ratio_low,
                ratio_high,
                pairs,
            } = spread;
            let ratio = median.ratio();
            eprintln!("{row}: ratio {ratio:.3}, {ratio_low:.3} to {ratio_high:.3}, {pairs} pairs");
            outcomes.push((row, (median, spread)));
        }
    }
    let outcome = |row: &&str| {
        let found = outcomes.iter().find(|it| it.0 == measured_as(row));
        Ok(found.with_context(|| format!("{row} has no plan"))?.1)
    };
    rows.iter().map(outcome).collect()
}

impl Plan {
    /// Runs one trial, and more while most of another fits into `time`.
    fn repeat(&self, [ours, theirs]: [&Subject; 2], time: Duration) -> Result<Vec<Figures>> {
        let (start, mut trials, mut all) = (Instant::now(), 0, Vec::new());
        while trials == 0 || start.elapsed() + start.elapsed() / (2 * trials) < time {
            // Going first may help or harm, so the builds take turns at it.
            if trials % 2 == 0 {
                all.extend((self.trial)([ours, theirs])?);
            } else {
                let swapped = (self.trial)([theirs, ours])?.into_iter();
                all.extend(swapped.map(|it| Figures::from([it.reference, it.ours])));
            }
            trials += 1;
        }
        Ok(all)
    }
}

fn summarise(mut all: Vec<Figures>) -> (Figures, Spread) {
    let (median, pairs) = (Figures::median(&mut all), all.len());
    // Each pair falls below the true median like a tossed coin, so their number has a deviation of
    // half the root of all.
    let rank = (pairs as f64 - 1.96 * (pairs as f64).sqrt()) / 2.0;
    let outside = (rank as usize).saturating_sub(1);
    let spread = Spread {
        ratio_low: all[outside].ratio(),
        ratio_high: all[pairs - 1 - outside].ratio(),
        pairs,
    };
    (median, spread)
}
