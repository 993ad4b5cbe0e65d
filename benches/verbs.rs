//! Two guests on the verbs backend, beside two endpoints directly on the same RDMA device.
//!
//! One thread drives both ends through the same code. `cargo xtask bench` runs this on rxe.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use clap::builder::PossibleValuesParser;
use pvrdma_conformance::end::{Area, End, pair_with, usual};
use pvrdma_conformance::endpoint::{Endpoint, GuestEndpoint};
use pvrdma_driver::abi::{Mtu, Status};
use pvrdma_driver::{Connection, Qp, SendWr, TIMEOUT};
use pvrdma_testkit::Daemon;
use pvrdma_testkit::method::{Samples, mebibytes_per_second, median_round, timed};
use pvrdma_testkit::native::NativeEndpoint;
use serde_json::json;

const ROUNDS: usize = 15;
const LARGE: usize = 64 << 10;
const SAMPLES: Samples = Samples {
    warm_up: 10,
    timed: 100,
};

/// The name, the unit, and how one round is measured on the guests and on the bare device.
type Benchmark = (
    &'static str,
    &'static str,
    fn(&mut Pair, &mut Pair) -> Result<[f64; 2]>,
);

const BENCHMARKS: &[Benchmark] = &[
    ("verbs_latency_64b", "us", |ours, bare| {
        Ok([ours.latency()?, bare.latency()?])
    }),
    ("floor_verbs_latency", "us", |_, bare| {
        Ok([bare.relayed_latency()?, bare.latency()?])
    }),
    ("verbs_bandwidth_64k", "MiB/s", |ours, bare| {
        Ok([ours.bandwidth()?, bare.bandwidth()?])
    }),
];

#[derive(Parser)]
struct Options {
    /// The benchmarks to run; all by default
    #[arg(value_parser = PossibleValuesParser::new(BENCHMARKS.iter().map(|row| row.0)))]
    names: Vec<String>,
    /// The host's RDMA device
    #[arg(long, value_name = "NAME")]
    ib_device: String,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

struct Pair {
    ends: [End; 2],
    qps: (Qp, Qp),
    from: Area,
    into: Area,
}

impl Pair {
    fn new(ends: [Box<dyn Endpoint>; 2]) -> Result<Self> {
        let [a, b] = ends.map(End::new);
        let (mut a, mut b) = (a?, b?);
        let mtu = Mtu((a.mtu()? / 128).ilog2());
        let widest = |connection| Connection { mtu, ..connection };
        Ok(Self {
            qps: pair_with(&mut a, &mut b, usual, widest)?,
            from: a.source(LARGE)?.0,
            into: b.area(LARGE)?,
            ends: [a, b],
        })
    }

    /// The median time from the post of a send to the receiver's completion.
    fn latency(&mut self) -> Result<f64> {
        let [a, b] = &mut self.ends;
        SAMPLES.median(|| {
            b.receive(self.qps.1, self.into, 0)?;
            let time = timed(|| {
                a.post(self.qps.0, SendWr::send(self.from.sge(0, 64)))?;
                complete(b)
            });
            complete(a).and(time)
        })
    }

    /// The same for another thread, for which this one does no more than any daemon must.
    fn relayed_latency(&mut self) -> Result<f64> {
        const READY: u8 = 1;
        const POSTED: u8 = 2;
        const ARRIVED: u8 = 3;
        const OVER: u8 = 4;
        let ([a, b], step) = (&mut self.ends, AtomicU8::new(0));
        let await_step = |wanted| {
            while step.load(SeqCst) != wanted && step.load(SeqCst) != OVER {
                std::thread::yield_now();
            }
            step.load(SeqCst) == wanted
        };
        let advance = |from, to| _ = step.compare_exchange(from, to, SeqCst, SeqCst);
        let time_each = || {
            let median = SAMPLES.median(|| {
                await_step(READY);
                let time = timed(|| {
                    advance(READY, POSTED);
                    ensure!(await_step(ARRIVED), "the relay has failed");
                    Ok(())
                });
                advance(ARRIVED, 0);
                time
            });
            step.store(OVER, SeqCst);
            median
        };
        let mut relay = || {
            while await_step(0) {
                advance(0, READY);
                if await_step(POSTED) {
                    b.receive(self.qps.1, self.into, 0)?;
                    a.post(self.qps.0, SendWr::send(self.from.sge(0, 64)))?;
                    complete(b)?;
                    advance(POSTED, ARRIVED);
                    complete(a)?;
                }
            }
            anyhow::Ok(())
        };
        std::thread::scope(|scope| {
            let timer = scope.spawn(time_each);
            let relayed = relay();
            step.store(OVER, SeqCst);
            relayed.and(timer.join().expect("it does not panic"))
        })
    }

    /// RDMA writes, several at a time.
    fn bandwidth(&mut self) -> Result<f64> {
        const MESSAGES: usize = 64;
        const DEPTH: usize = 8;
        let write = SendWr::write(self.from.sge(0, LARGE), self.into.remote(0));
        let writer = &mut self.ends[0];
        let time = timed(|| {
            writer.post_sends(self.qps.0, &[write; DEPTH])?;
            for _ in DEPTH..MESSAGES {
                complete(writer)?;
                writer.post(self.qps.0, write)?;
            }
            (0..DEPTH).try_for_each(|_| complete(writer))
        })?;
        Ok(mebibytes_per_second(MESSAGES * LARGE, time))
    }
}

/// Polls, but gives way: a software device needs the CPU too.
fn complete(end: &mut End) -> Result<()> {
    let (start, cq) = (Instant::now(), end.cq);
    loop {
        if let Some(cqe) = end.poll(cq)? {
            ensure!(cqe.status == Status::SUCCESS, "work failed: {cqe:?}");
            return Ok(());
        }
        ensure!(start.elapsed() < TIMEOUT, "no completion came");
        std::thread::yield_now();
    }
}

fn main() -> Result<()> {
    let Options {
        names, ib_device, ..
    } = Options::parse();
    let daemon = Daemon::start(2, &["--backend=verbs", "--ib-device", &ib_device])?;
    let guest = |device| {
        daemon
            .node(device)
            .map(|node| Box::new(GuestEndpoint::new(node, None)))
    };
    let bare = || NativeEndpoint::open(&ib_device).map(Box::new);
    let mut ours = Pair::new([guest(0)?, guest(1)?])?;
    let mut reference = Pair::new([bare()?, bare()?])?;

    let mut rows = Vec::new();
    for &(name, unit, measure) in BENCHMARKS {
        if names.is_empty() || names.iter().any(|wanted| wanted == name) {
            let figures = median_round(ROUNDS, || measure(&mut ours, &mut reference))?;
            rows.push(json!({
                "name": name,
                "unit": unit,
                "ours": figures.ours,
                "reference": figures.reference,
                "reference_name": format!("the same directly on {ib_device}"),
                "ratio": figures.ratio(),
            }));
        }
    }
    println!("{}", serde_json::to_string(&rows)?);
    Ok(())
}
