//! Several daemons and their guests under seeded faults, on a simulated clock and network.
//!
//! The `cluster` runs the product's devices, directories, links, TCP paths and saved state. The
//! `model` plays the guests' programs and judges all that they see. `docs/simulation.md` has more.

mod ambient;
mod cluster;
mod dice;
mod faults;
mod history;
mod hostile;
mod migration;
mod model;
mod run;
mod trace;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub use crate::faults::Fault;
use crate::run::Run;

pub struct Outcome {
    /// The promise that was broken, if any.
    pub violation: Option<String>,
    pub trace: Vec<String>,
    pub faults: BTreeMap<Fault, u64>,
    /// How many requests have succeeded, and were checked.
    pub successes: u64,
}

impl Outcome {
    /// The violation with the last `lines` of the trace, unless all has held.
    pub fn report(&self, seed: u64, lines: usize) -> Option<String> {
        let tail = self.trace[self.trace.len().saturating_sub(lines)..].join("\n");
        (self.violation.as_ref()).map(|violation| format!("{tail}\nseed {seed} fails: {violation}"))
    }
}

/// The same seed gives the same outcome, with the same build.
pub fn simulate(seed: u64) -> Outcome {
    trace::follow_log();
    let simulate = move || {
        ambient::begin(seed);
        let mut run = Run::new(seed);
        let violation = match catch_unwind(AssertUnwindSafe(|| run.play())) {
            Ok(played) => played.err().map(|error| format!("{error:#}")),
            Err(_) => Some("it has panicked".into()),
        };
        Outcome {
            violation,
            trace: trace::take(),
            faults: std::mem::take(&mut run.injected),
            successes: run.model.successes,
        }
    };
    (std::thread::spawn(simulate).join()).expect("a run catches its panics")
}
