//! Who holds a MAC or a GID that several devices of one network claim, on whichever hosts.
//!
//! Every daemon has every claim, and applies the same rule. `docs/security.md` has it in words.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::moves::Tenant;

/// Nanoseconds since 1970, by a [`Clock`].
pub type Stamp = u64;

/// A stamp that is further ahead than this comes of a broken clock, which ours does not follow.
const MAX_SKEW: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Use {
    #[default]
    Active,
    Suspended,
    /// It stands back for claims that were last made after this.
    Yielded(Stamp),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    /// When the device first made it, and when last.
    pub first: Stamp,
    pub last: Stamp,
    /// The operator has named the address for this device.
    pub is_granted: bool,
    pub usage: Use,
    /// Unless its guest saves no state.
    pub tenant: Option<Tenant>,
}

/// The latest of the granted claims, or else the first of all. It may not be in use now.
/// `claims` are in the order in which they were first made.
pub(super) fn holder<T: Copy>(claims: &[(T, Claim)]) -> Option<T> {
    let stands = |claim: &Claim| claim.is_granted && !matches!(claim.usage, Use::Yielded(_));
    let granted = claims.iter().filter(|(_, claim)| stands(claim));
    if let Some(&(latest, _)) =
        granted.max_by_key(|(_, claim)| (claim.usage == Use::Active, claim.last))
    {
        return Some(latest);
    }
    let mut yielded_until = 0;
    for &(claimant, claim) in claims {
        match claim.usage {
            Use::Yielded(until) => yielded_until = yielded_until.max(until),
            _ if claim.last > yielded_until => return Some(claimant),
            _ => {}
        }
    }
    None
}

/// A hybrid logical clock: the host's time, but always past every stamp that it has seen. So a claim
/// comes after those that its daemon knew of, however the hosts' clocks differ.
#[derive(Default)]
pub(super) struct Clock(Stamp);

fn host_time() -> Stamp {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |time| time.as_nanos() as Stamp)
}

impl Clock {
    pub fn tick(&mut self) -> Stamp {
        self.0 = match host_time() {
            now if now > self.0 => now,
            // Two daemons that follow a third's clock must not arrive at the same stamp.
            _ => self.0 + 1 + RandomState::new().hash_one(()) % (1 << 20),
        };
        self.0
    }

    pub fn observe(&mut self, claim: &Claim) {
        let latest = match claim.usage {
            Use::Yielded(until) => until.max(claim.last),
            _ => claim.last,
        };
        if latest > self.0 && latest < host_time() + MAX_SKEW.as_nanos() as Stamp {
            self.0 = latest;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claims_do_not_take_the_clock_ahead_of_the_hosts() {
        let mut clock = Clock::default();
        for _ in 0..100 {
            std::thread::sleep(Duration::from_micros(1));
            assert!(clock.tick() <= host_time());
        }
    }

    #[test]
    fn the_clock_passes_a_fast_hosts_stamps_and_not_a_broken_ones() {
        let (mut clock, fast) = (Clock::default(), host_time() + 3_600_000_000_000);
        for last in [fast, Stamp::MAX] {
            clock.observe(&Claim {
                last,
                ..Claim::default()
            });
        }
        assert!((fast + 1..fast + 1_000_000_000).contains(&clock.tick()));
    }
}
