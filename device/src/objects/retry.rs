//! How long a request that is held up is tried, by the QP's timers.

use std::time::{Duration, Instant};

use pvrdma_ring::abi::QpAttributes;

/// The `rnr_retry` that means "for ever".
const ENDLESS: u8 = 7;
/// Between tries that only a change in the peer's state makes useful: a receive wakes the sender.
pub(crate) const SLOW_PROBE: Duration = Duration::from_millis(100);
const FIRST_PROBE: Duration = Duration::from_millis(1);
/// Guests lose their CPU for longer than the timeouts that programs choose for a wire.
const MIN_ACK_TIMEOUT: Duration = Duration::from_millis(16);
/// Stands in for the endless timeout 0 where nobody is there to answer.
const ABSENT_ACK_TIMEOUT: Duration = Duration::from_secs(1);

/// The state of one request's retries. Each method gives the next time to try, if any is left.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Retries {
    rnr_count: u8,
    /// When the responder's RNR timer runs out, or since when nothing has answered.
    time: Option<Instant>,
    is_unanswered: bool,
    /// While nothing answers: the last try, and since when the peer is paused.
    last_try: Option<Instant>,
    paused_since: Option<Instant>,
}

impl Retries {
    /// The responder has no receive. A try before the timer ran out is free.
    pub fn receiver_not_ready(&mut self, now: Instant, limit: u8, timer: u8) -> Option<Instant> {
        if std::mem::take(&mut self.is_unanswered) {
            (self.time, self.last_try, self.paused_since) = (None, None, None);
        }
        if limit == ENDLESS {
            return Some(now + SLOW_PROBE);
        }
        if self.time.is_none_or(|due| now >= due) {
            if self.rnr_count >= limit {
                return None;
            }
            self.rnr_count += 1;
            self.time = Some(now + rnr_delay(timer));
        }
        self.time
    }

    /// Nothing answers. Tries are cheap, so they start at once and slow down. A peer that is paused
    /// comes with a `pause_limit`, and stops the clock for up to that long.
    pub fn unanswered(
        &mut self,
        now: Instant,
        qp: &QpAttributes,
        pause_limit: Option<Duration>,
    ) -> Option<Instant> {
        if !std::mem::replace(&mut self.is_unanswered, true) {
            self.time = None;
        }
        // While this guest was paused itself, it has made no try.
        let idle = (self.last_try.replace(now)).map_or(Duration::ZERO, |last| now - last);
        if let (Some(since), true) = (&mut self.time, idle > 2 * SLOW_PROBE) {
            *since += idle - SLOW_PROBE;
        }
        if let Some(limit) = pause_limit {
            let paused_for = now - *self.paused_since.get_or_insert(now);
            if paused_for < limit || qp.timeout == 0 {
                self.time = None;
                return Some(now + paused_for.clamp(FIRST_PROBE, SLOW_PROBE));
            }
        }
        let since = *self.time.get_or_insert(now);
        let next = now + (now - since).clamp(FIRST_PROBE, SLOW_PROBE);
        let deadline = since + patience(qp);
        (now < deadline).then(|| next.min(deadline))
    }
}

/// How long a request waits for an answer, over all of its tries.
pub(crate) fn patience(qp: &QpAttributes) -> Duration {
    let timeout = match qp.timeout {
        0 => ABSENT_ACK_TIMEOUT,
        exponent => Duration::from_nanos(4096 << exponent).max(MIN_ACK_TIMEOUT),
    };
    timeout * (u32::from(qp.retry_cnt) + 1)
}

/// InfiniBand's encoding of `min_rnr_timer`: 10 µs, 20, 30, 40, 60, 80, 120…, with 0 the longest.
fn rnr_delay(code: u8) -> Duration {
    let code = if code == 0 { 32 } else { code };
    let tens_of_microseconds = match code {
        1 => 1,
        even if even.is_multiple_of(2) => 1 << (even / 2),
        odd => 3 << (odd / 2 - 1),
    };
    Duration::from_micros(10 * tens_of_microseconds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_delays_are_those_of_the_specification() {
        let micros = [0, 1, 2, 3, 4, 5, 12, 13, 31].map(|code| rnr_delay(code).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 40, 60, 640, 960, 491_520]);
    }

    #[test]
    fn early_tries_do_not_use_up_rnr_retries() {
        let (start, delay) = (Instant::now(), rnr_delay(12));
        let mut retries = Retries::default();
        for _ in 0..10 {
            assert_eq!(
                retries.receiver_not_ready(start, 2, 12),
                Some(start + delay)
            );
        }
        let second = retries.receiver_not_ready(start + delay, 2, 12);
        assert_eq!(second, Some(start + 2 * delay));
        assert_eq!(retries.receiver_not_ready(start + 2 * delay, 2, 12), None);
    }

    fn time_to_give_up(timeout: u8, retry_cnt: u8, paused: bool) -> Option<Duration> {
        let qp = QpAttributes {
            timeout,
            retry_cnt,
            ..QpAttributes::default()
        };
        let (start, mut retries) = (Instant::now(), Retries::default());
        let mut now = start;
        while now - start < Duration::from_secs(60) {
            match retries.unanswered(now, &qp, paused.then_some(Duration::ZERO)) {
                Some(next) => now = next,
                None => return Some(now - start),
            }
        }
        None
    }

    #[test]
    fn only_a_paused_peer_is_awaited_for_ever() {
        let one_try = Duration::from_nanos(4096 << 14);
        assert_eq!(time_to_give_up(14, 7, false), Some(8 * one_try));
        assert_eq!(time_to_give_up(14, 7, true), Some(8 * one_try));
        assert_eq!(time_to_give_up(1, 0, false), Some(MIN_ACK_TIMEOUT));
        assert_eq!(time_to_give_up(0, 2, false), Some(3 * ABSENT_ACK_TIMEOUT));
        assert_eq!(time_to_give_up(0, 2, true), None);
    }
}
