//! Keeps a guest from flooding the log.

use std::time::{Duration, Instant};

const LINES_PER_PERIOD: u32 = 10;
const PERIOD: Duration = Duration::from_secs(5);

/// Admits a few lines per period, and counts the rest.
#[derive(Debug, Default)]
pub struct Throttle {
    period_end: Option<Instant>,
    admitted: u32,
    dropped: u64,
}

impl Throttle {
    /// If a line may be written now, how many were dropped since the last.
    pub fn admit(&mut self, now: Instant) -> Option<u64> {
        if self.period_end.is_none_or(|end| now >= end) {
            (self.period_end, self.admitted) = (Some(now + PERIOD), 0);
        }
        if self.admitted == LINES_PER_PERIOD {
            self.dropped += 1;
            return None;
        }
        self.admitted += 1;
        Some(std::mem::take(&mut self.dropped))
    }

    /// Whether it has been asked nothing for `time`, or a little longer.
    pub fn has_been_idle_for(&self, time: Duration, now: Instant) -> bool {
        self.period_end.is_none_or(|end| now >= end + time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ten_lines_pass_per_period_and_the_next_tells_of_the_rest() {
        let (mut throttle, start) = (Throttle::default(), Instant::now());
        assert_eq!((0..1000).filter_map(|_| throttle.admit(start)).count(), 10);
        assert_eq!(throttle.admit(start + PERIOD), Some(990));
        assert_eq!(throttle.admit(start + PERIOD), Some(0));
    }
}
