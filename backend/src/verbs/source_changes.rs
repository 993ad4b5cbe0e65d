//! How often a guest's UD QPs may change the address that they send from. Each change takes the
//! directory's lock, and is told to every peer.

use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_millis(1);
/// How far a burst may run ahead of one change in each interval.
const BURST: Duration = Duration::from_millis(64);

#[derive(Default)]
pub(super) struct SourceChanges {
    /// When the changes so far would have been over, at one in each interval.
    paid_until: Option<Instant>,
}

impl SourceChanges {
    /// Counts a change, or says when to ask again.
    pub fn admit(&mut self, now: Instant) -> Result<(), Instant> {
        let paid_until = self.paid_until.map_or(now, |then| then.max(now));
        if paid_until >= now + BURST {
            return Err(now + INTERVAL);
        }
        self.paid_until = Some(paid_until + INTERVAL);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_passes_and_then_one_in_each_interval() {
        let (mut changes, start) = (SourceChanges::default(), Instant::now());
        let mut admitted = |at| (0..1000).filter(|_| changes.admit(at).is_ok()).count();
        assert_eq!(admitted(start), 64);
        assert_eq!(admitted(start + 3 * INTERVAL), 3);
        assert_eq!(admitted(start + 100 * BURST), 64);
    }
}
