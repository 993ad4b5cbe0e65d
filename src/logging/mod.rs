//! The log: one line per event on stderr, which no guest can flood and no guest waits for.
//!
//! A line about a device has the device's name as its target. The limit is applied here, per
//! call site and target, so it covers dependencies too, and one guest cannot mute another.

mod c_streams;
mod queue;

use std::collections::HashMap;
use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use log::{LevelFilter, Log, Metadata, Record};
use parking_lot::{Mutex, RwLock};
use pvrdma_device::Throttle;

pub use self::c_streams::capture_c_streams;
use self::queue::LineQueue;

/// A call site that has been silent for so long is forgotten, since its device may be gone.
const SITE_TIMEOUT: Duration = Duration::from_secs(3600);
/// How long the daemon's end waits for a reader of the log.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

static LOGGER: OnceLock<ThrottledLogger> = OnceLock::new();
static QUEUE: LineQueue = LineQueue::new();
static HAS_WRITER: AtomicBool = AtomicBool::new(false);

type CallSite = (Option<&'static str>, Option<u32>, String);

#[derive(Default)]
struct Throttles(HashMap<CallSite, Throttle>);

impl Throttles {
    fn admit(&mut self, site: CallSite, now: Instant) -> Option<u64> {
        if !self.0.contains_key(&site) && self.0.len() == self.0.capacity() {
            (self.0).retain(|_, throttle| !throttle.has_been_idle_for(SITE_TIMEOUT, now));
        }
        self.0.entry(site).or_default().admit(now)
    }
}

struct ThrottledLogger {
    output: RwLock<env_logger::Logger>,
    throttles: Mutex<Throttles>,
}

impl Log for ThrottledLogger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        self.output.read().enabled(metadata)
    }

    fn log(&self, record: &Record<'_>) {
        let output = self.output.read();
        if !output.matches(record) {
            return;
        }
        let site = (record.file_static(), record.line(), record.target().into());
        let admitted = self.throttles.lock().admit(site, Instant::now());
        match admitted {
            None => {}
            Some(0) => output.log(record),
            Some(dropped) => output.log(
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

    fn flush(&self) {}
}

/// Logs at `level` if given, else as `RUST_LOG` says, else at `info`. Lines wait for
/// [`start_writer`].
pub fn set_level(level: Option<LevelFilter>) {
    let build = || {
        let mut builder =
            env_logger::Builder::from_env(env_logger::Env::new().default_filter_or("info"));
        builder.target(env_logger::Target::Pipe(Box::new(&QUEUE)));
        if let Some(level) = level {
            builder.filter_level(level);
        }
        builder.build()
    };
    let logger = LOGGER.get_or_init(|| ThrottledLogger {
        output: build().into(),
        throttles: Mutex::default(),
    });
    let output = build();
    log::set_max_level(output.filter());
    *logger.output.write() = output;
    // This fails on a reload, when the logger is set already.
    let _ = log::set_logger(logger);
}

/// Starts the thread that writes the log, which is confined as the caller is.
pub fn start_writer() -> io::Result<()> {
    let thread = std::thread::Builder::new().name("log".into());
    thread.spawn(|| QUEUE.write_for_ever(io::stderr()))?;
    HAS_WRITER.store(true, Ordering::Release);
    Ok(())
}

/// How many lines standard error did not take. Those that the throttle dropped are not among them.
pub fn lost_lines() -> u64 {
    QUEUE.lost_lines()
}

/// Gives the log a moment to get out before the process ends, with `last_words` whatever its level.
pub fn finish(last_words: Option<String>) {
    if let Some(words) = last_words {
        QUEUE.push(format!("pvrdmad: {words}\n").into());
    }
    if HAS_WRITER.load(Ordering::Acquire) {
        QUEUE.await_drained(FLUSH_TIMEOUT);
    } else {
        // Nothing has been served yet.
        QUEUE.write_waiting(&mut io::stderr());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_that_come_and_go_leave_nothing_behind() {
        let (mut throttles, mut now) = (Throttles::default(), Instant::now());
        let site = |device: &str| (None, None, device.to_owned());
        for job in 0..1000 {
            now += SITE_TIMEOUT / 2;
            let lines = (0..20).filter_map(|_| throttles.admit(site("lasting"), now));
            assert_eq!(lines.sum::<u64>(), if job == 0 { 0 } else { 10 });
            assert_eq!(throttles.admit(site(&format!("job{job}")), now), Some(0));
        }
        assert!(throttles.0.len() < 20);
    }
}
