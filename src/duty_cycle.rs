//! Limits the share of time that inspecting queues, and encoding the findings, take from workers.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use pvrdma_backend::Pace;

/// After each slice, the device is left alone for this many times as long.
const REST: u32 = 9;
/// A slice that took longer than this was preempted, which is no reason to rest or to sample less.
const LONGEST_SLICE: Duration = Duration::from_micros(250);
/// On a crowded host a rest can last far longer than was asked. This much of the excess counts
/// towards the next ones, or thousands of them would take minutes.
const MOST_CREDIT: Duration = Duration::from_millis(20);
const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
/// Samples are this many times as far apart as one takes.
const SPACING: u32 = 2000;

#[derive(Default)]
pub struct DutyCycle {
    spent: Duration,
    credit: Duration,
}

impl DutyCycle {
    pub fn sampling_interval(&self) -> Duration {
        SHORTEST_INTERVAL.max(self.spent * SPACING)
    }
}

impl Pace for DutyCycle {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn slice_ended(&mut self, began: Instant, is_last: bool) {
        let took = began.elapsed().min(LONGEST_SLICE);
        self.spent += took;
        let (owed, start) = (took * REST, Instant::now());
        if !is_last && owed > self.credit {
            std::thread::sleep(owed - self.credit);
        }
        self.credit = (self.credit + start.elapsed())
            .saturating_sub(owed)
            .min(MOST_CREDIT);
    }
}

/// Collects bytes, and rests after each write as after a slice, since a worker may want the core.
pub struct PacedWriter {
    pub bytes: Vec<u8>,
    pace: DutyCycle,
    began: Instant,
}

impl PacedWriter {
    pub fn new() -> Self {
        Self {
            bytes: Vec::new(),
            pace: DutyCycle::default(),
            began: Instant::now(),
        }
    }
}

impl Write for PacedWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // Doubling would take up to 16 MB more than the answer about one full device needs.
        self.bytes.reserve_exact(bytes.len());
        self.bytes.extend(bytes);
        self.pace.slice_ended(self.began, false);
        self.began = Instant::now();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
