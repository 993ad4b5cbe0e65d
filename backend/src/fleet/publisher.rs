//! Which writes bring this daemon's keys in etcd up to date, at a pace that no guest can raise.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use super::record::{device_of, is_claim};
use super::wire::{Entry, Transaction};

/// etcd refuses more in one transaction, unless it is configured otherwise.
const MAX_WRITES: usize = 128;
const MAX_BYTES: usize = 512 << 10;
/// A device earns one write in this time, and can save up [`BURST`] of them.
pub(super) const WRITE_INTERVAL: Duration = Duration::from_millis(500);
const BURST: u32 = 64;
/// A large value counts as one more write for each so many bytes.
const BYTES_PER_WRITE: usize = 4096;

#[derive(Default)]
pub(super) struct Publisher {
    /// Our keys in etcd, each with its value and lease, as far as we have seen or asked for them.
    written: BTreeMap<String, (String, i64)>,
    /// By device: when it will have earned the writes that it has made.
    paid_until: HashMap<String, Instant>,
}

impl Publisher {
    pub fn forget_all(&mut self) {
        self.written.clear();
    }

    pub fn saw_put(&mut self, entry: Entry) {
        self.written.insert(entry.key, (entry.value, entry.lease));
    }

    pub fn saw_delete(&mut self, key: &str) {
        self.written.remove(key);
    }

    /// Returns also whether any write has to wait. The others count as made.
    pub fn next(
        &mut self,
        wanted: &BTreeMap<String, String>,
        lease: i64,
        now: Instant,
    ) -> (Transaction, bool) {
        // The claims of the daemon before a restart keep their place until their own lease expires.
        let stale = self.written.iter().filter(|&(key, &(_, its_lease))| {
            !wanted.contains_key(key) && (its_lease == lease || !is_claim(key))
        });
        let fresh = wanted.iter().filter(|&(key, value)| {
            self.written
                .get(key)
                .is_none_or(|(old, its_lease)| old != value || *its_lease != lease)
        });
        let due = stale
            .map(|(key, _)| (key, None))
            .chain(fresh.map(|(key, value)| (key, Some(value))));
        self.paid_until.retain(|_, until| *until > now);
        let (mut writes, mut bytes, mut must_wait) = (Vec::new(), 0, false);
        for (key, value) in due {
            let device = device_of(key).unwrap_or_default();
            let until = self.paid_until.entry(device.into()).or_insert(now);
            if *until >= now + WRITE_INTERVAL * BURST
                || writes.len() == MAX_WRITES
                || bytes > MAX_BYTES
            {
                must_wait = true;
                continue;
            }
            let size = key.len() + value.map_or(0, String::len);
            *until += WRITE_INTERVAL * (1 + size / BYTES_PER_WRITE) as u32;
            bytes += size;
            writes.push((key.clone(), value.cloned()));
        }
        for (key, value) in writes.iter().cloned() {
            match value {
                Some(value) => self.written.insert(key, (value, lease)),
                None => self.written.remove(&key),
            };
        }
        (Transaction(writes), must_wait)
    }

    /// The connection has ended, and etcd may or may not have carried out this transaction.
    pub fn doubt(&mut self, Transaction(writes): Transaction, lease: i64) {
        let unknown = |(key, _)| (key, ("?".into(), lease));
        self.written.extend(writes.into_iter().map(unknown));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claims(device: &str, numbers: std::ops::Range<u32>) -> BTreeMap<String, String> {
        let key = |number| format!("host/devices/{device}/claims/red/{number}");
        numbers.map(|number| (key(number), String::new())).collect()
    }

    #[test]
    fn a_guest_that_runs_through_addresses_is_slowed_and_delays_no_other() {
        let (mut publisher, start, mut writes) = (Publisher::default(), Instant::now(), 0);
        for round in 0..100 {
            let mut wanted = claims("restless", 200 * round..200 * (round + 1));
            wanted.extend(claims("steady", 0..round / 10));
            let now = start + Duration::from_millis(100) * round;
            let (transaction, must_wait) = publisher.next(&wanted, 1, now);
            writes += transaction
                .0
                .iter()
                .filter(|(key, _)| key.contains("restless"))
                .count();
            let steady = publisher
                .written
                .keys()
                .filter(|key| key.contains("steady"));
            assert_eq!((steady.count(), must_wait), (round as usize / 10, true));
        }
        assert_eq!(writes, 64 + 20);
    }

    #[test]
    fn a_new_lease_takes_over_the_wanted_keys_and_lets_old_claims_expire() {
        let (mut publisher, now) = (Publisher::default(), Instant::now());
        let mut old = claims("a", 0..2);
        old.insert("host/devices/a/addresses/7".into(), String::new());
        let (lost, _) = publisher.next(&old, 1, now);
        publisher.doubt(lost, 1);
        assert_eq!(publisher.next(&old, 1, now).0.0.len(), 3);
        assert!(publisher.next(&old, 1, now).0.0.is_empty());
        let (Transaction(writes), _) = publisher.next(&claims("a", 0..1), 2, now);
        let expected = [
            ("host/devices/a/addresses/7".into(), None),
            ("host/devices/a/claims/red/0".into(), Some(String::new())),
        ];
        assert_eq!(writes, expected);
    }
}
