//! Watching the command queue for a moment after a command, since commands come in bursts and
//! waking this thread takes longer than most of them.

use std::time::{Duration, Instant};

/// Long enough for a guest to wake, which has fallen asleep while this thread woke.
const LONGEST_WATCH: Duration = Duration::from_micros(100);
/// About what a guest needs to send a command that follows from the last one's answer.
const BEFORE_YIELDING: Duration = Duration::from_micros(3);
/// The most commands to serve unwatched after watches in which none came.
const MAX_BACKOFF: u32 = 15;
/// The same after a watch that lost its core, which a thread that sleeps would have won back at once.
const MAX_BACKOFF_WHEN_CROWDED: u32 = 1023;

pub(super) struct CommandWatch {
    window: Duration,
    backoff: u32,
    commands_to_skip: u32,
}

impl CommandWatch {
    pub fn new(spin_time: Duration) -> Self {
        Self {
            window: spin_time.min(LONGEST_WATCH),
            backoff: 0,
            commands_to_skip: 0,
        }
    }

    /// Follows a command. Returns whether the next has come.
    pub fn awaits_next(&mut self, has_come: impl Fn() -> bool) -> bool {
        if self.skips() {
            return false;
        }
        let start = Instant::now();
        loop {
            let (has_come, waited) = (has_come(), start.elapsed());
            if has_come || waited >= self.window {
                self.learn(waited);
                return has_come;
            } else if waited >= BEFORE_YIELDING {
                // The other end of a new connection often has its thread on this core too.
                std::thread::yield_now();
            }
        }
    }

    fn skips(&mut self) -> bool {
        let skips = self.window.is_zero() || self.commands_to_skip > 0;
        self.commands_to_skip = self.commands_to_skip.saturating_sub(1);
        skips
    }

    fn learn(&mut self, waited: Duration) {
        self.backoff = if waited < self.window {
            self.backoff / 2
        } else if waited < 2 * LONGEST_WATCH {
            (2 * self.backoff + 1).min(MAX_BACKOFF)
        } else {
            (8 * self.backoff + 7).min(MAX_BACKOFF_WHEN_CROWDED)
        };
        if waited >= self.window {
            self.commands_to_skip = self.backoff / 2;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of so many commands, those that are followed by a watch, which ends after `waited`.
    fn watched(watch: &mut CommandWatch, commands: u32, waited: Duration) -> Vec<u32> {
        let is_watched = |_: &u32| (!watch.skips()).then(|| watch.learn(waited)).is_some();
        (0..commands).filter(is_watched).collect()
    }

    #[test]
    fn watching_backs_off_while_it_does_not_pay_and_further_on_a_crowded_core() {
        let mut watch = CommandWatch::new(Duration::from_secs(1));
        assert_eq!(watched(&mut watch, 31, LONGEST_WATCH), [0, 1, 3, 7, 15, 23]);
        assert_eq!(watched(&mut watch, 9, Duration::ZERO).len(), 9);
        let tick = Duration::from_millis(1);
        assert_eq!(watched(&mut watch, 1000, tick), [0, 4, 36, 292, 804]);
    }

    #[test]
    fn with_no_spin_time_nothing_is_watched() {
        assert!(!CommandWatch::new(Duration::ZERO).awaits_next(|| true));
    }
}
