//! The log: one line per event on stderr, which no guest can flood.
//!
//! A line about a device has the device's name as its target. The limit is applied here, per
//! call site and target, so it covers dependencies too, and one guest cannot mute another.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use log::{LevelFilter, Log, Metadata, Record};
use parking_lot::Mutex;

const LINES_PER_WINDOW: u32 = 10;
const WINDOW: Duration = Duration::from_secs(5);

/// Admits a few lines per window, and counts the rest.
#[derive(Debug, Default)]
pub struct Throttle {
    window_end: Option<Instant>,
    admitted: u32,
    dropped: u64,
}

impl Throttle {
    /// If a line may be written now, how many were dropped since the last.
    pub fn admit(&mut self, now: Instant) -> Option<u64> {
        if self.window_end.is_none_or(|end| now >= end) {
            (self.window_end, self.admitted) = (Some(now + WINDOW), 0);
        }
        if self.admitted == LINES_PER_WINDOW {
            self.dropped += 1;
            return None;
        }
        self.admitted += 1;
        Some(std::mem::take(&mut self.dropped))
    }
}

type CallSite = (Option<&'static str>, Option<u32>, String);

struct ThrottledLogger {
    output: env_logger::Logger,
    throttles: Mutex<HashMap<CallSite, Throttle>>,
}

impl Log for ThrottledLogger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        self.output.enabled(metadata)
    }

    fn log(&self, record: &Record<'_>) {
        if !self.output.matches(record) {
            return;
        }
        let site = (record.file_static(), record.line(), record.target().into());
        let admitted = self
            .throttles
            .lock()
            .entry(site)
            .or_default()
            .admit(Instant::now());
        match admitted {
            None => {}
            Some(0) => self.output.log(record),
            Some(dropped) => self.output.log(
                &Record::builder()
                    .metadata(record.metadata().clone())
                    .args(format_args!(
                        "{} ({dropped} similar lines were dropped)",
                        record.args()
                    ))
                    .build(),
            ),
        }
    }

    fn flush(&self) {
        self.output.flush();
    }
}

/// Logs at `level` if given, else as `RUST_LOG` says, else at `info`.
pub fn start(level: Option<LevelFilter>) -> anyhow::Result<()> {
    let mut builder =
        env_logger::Builder::from_env(env_logger::Env::new().default_filter_or("info"));
    if let Some(level) = level {
        builder.filter_level(level);
    }
    let output = builder.build();
    log::set_max_level(output.filter());
    let throttles = Mutex::default();
    Ok(log::set_boxed_logger(Box::new(ThrottledLogger {
        output,
        throttles,
    }))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ten_lines_pass_per_window_and_the_next_tells_of_the_rest() {
        let (mut throttle, start) = (Throttle::default(), Instant::now());
        assert_eq!((0..1000).filter_map(|_| throttle.admit(start)).count(), 10);
        assert_eq!(throttle.admit(start + WINDOW), Some(990));
        assert_eq!(throttle.admit(start + WINDOW), Some(0));
    }
}
