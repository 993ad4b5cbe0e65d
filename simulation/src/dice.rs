//! The kinds of random choice that a run makes.

use std::ops::RangeInclusive;
use std::time::Duration;

use fastrand::Rng;

pub trait Dice {
    fn one_in(&mut self, count: u32) -> bool;

    /// Each order of magnitude is as likely as the next.
    fn magnitude(&mut self, range: RangeInclusive<usize>) -> usize;

    fn micros(&mut self, range: RangeInclusive<usize>) -> Duration {
        Duration::from_micros(self.magnitude(range) as u64)
    }

    fn millis(&mut self, range: RangeInclusive<usize>) -> Duration {
        self.micros(1000 * range.start()..=1000 * range.end())
    }

    fn pick<T>(&mut self, choices: impl IntoIterator<Item = T>) -> Option<T>;
}

impl Dice for Rng {
    fn one_in(&mut self, count: u32) -> bool {
        self.u32(..count) == 0
    }

    fn magnitude(&mut self, range: RangeInclusive<usize>) -> usize {
        let (least, most) = range.into_inner();
        let bits = self.u32(least.max(1).ilog2()..=most.max(1).ilog2());
        self.usize(least.max(1 << bits & !1)..=most.min((2 << bits) - 1))
    }

    fn pick<T>(&mut self, choices: impl IntoIterator<Item = T>) -> Option<T> {
        self.choice(Vec::from_iter(choices))
    }
}
