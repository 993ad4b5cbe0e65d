//! Stands in for etcd and for `pvrdmad-etcd`: keys under leases, with revisions and watches. What a
//! daemon writes and makes of them is the real [`Fleet`]'s.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use parking_lot::Mutex;
use pvrdma_backend::directory::Directory;
use pvrdma_backend::fleet::wire::{Entry, Report, Transaction};
use pvrdma_backend::fleet::{Fleet, Incoming};
use pvrdma_backend::link::Roster;

use super::HOSTS;
use super::network::address_of;
use crate::dice::Dice;

const LEASE: Duration = Duration::from_secs(30);
pub const LONGEST_RETRY: Duration = Duration::from_secs(4);
const TRANSACTION_INTERVAL: Duration = Duration::from_millis(50);

/// With its lease, and the revision at which its key was made.
type Value = (String, i64, i64);
/// Keys that were put, or without a value deleted.
type Changes = Vec<(String, Option<Value>)>;

pub struct Etcd {
    keys: BTreeMap<String, Value>,
    /// The changes of each revision from 1 on, and when watchers hear of them.
    revisions: Vec<(Instant, Changes)>,
    /// When each expires, by its number.
    leases: Vec<Instant>,
    out_of_reach_until: [Instant; HOSTS],
    random: Rng,
}

pub struct Client {
    etcd: Arc<Mutex<Etcd>>,
    host: usize,
    fleet: Fleet,
    incoming: Incoming,
    directory: Arc<Directory>,
    /// While it is connected: its lease, and the last revision that it has reported.
    session: Option<(i64, usize)>,
    /// That of its write which has yet to be confirmed.
    written: Option<usize>,
    /// The directory's version when it last had nothing to write.
    published: Option<u64>,
    next_write: Instant,
    /// When it connects, or renews its lease.
    next_contact: Instant,
}

fn report(key: &str, value: Option<&Value>) -> Report {
    match value.cloned() {
        Some((value, lease, created)) => Report::Put(Entry {
            key: key.into(),
            value,
            lease,
            created,
        }),
        None => Report::Delete(key.into()),
    }
}

impl Etcd {
    pub fn new(random: Rng) -> Self {
        Self {
            keys: BTreeMap::new(),
            revisions: Vec::new(),
            leases: Vec::new(),
            out_of_reach_until: [Instant::now(); HOSTS],
            random,
        }
    }

    pub fn cut_off(&mut self, host: usize, duration: Duration) {
        let until = &mut self.out_of_reach_until[host];
        *until = (*until).max(Instant::now() + duration);
    }

    pub fn check_that_no_guest_is_listed(&self) -> Result<()> {
        let key = self.keys.keys().find(|key| key.contains("/addresses/"));
        ensure!(key.is_none(), "etcd still has {key:?}");
        Ok(())
    }

    fn write(&mut self, Transaction(writes): Transaction, lease: i64) {
        let (revision, mut changes) = (self.revisions.len() as i64 + 1, Vec::new());
        for (key, value) in writes {
            let created = self.keys.remove(&key).map_or(revision, |old| old.2);
            let value = value.map(|value| (value, lease, created));
            self.keys.extend(value.clone().map(|it| (key.clone(), it)));
            changes.push((key, value));
        }
        (self.revisions).push((Instant::now() + self.random.micros(200..=20_000), changes));
    }

    fn is_alive(&self, lease: i64) -> bool {
        Instant::now() < self.leases[lease as usize]
    }

    fn expire_leases(&mut self) {
        let expired = self.keys.iter().filter(|(_, it)| !self.is_alive(it.1));
        let deletions = Vec::from_iter(expired.map(|(key, _)| (key.clone(), None)));
        if !deletions.is_empty() {
            self.write(Transaction(deletions), 0);
        }
    }
}

impl Client {
    pub fn new(
        etcd: Arc<Mutex<Etcd>>,
        host: usize,
        roster: &Arc<Roster>,
        directory: &Arc<Directory>,
    ) -> Self {
        let no_process = |_| Err(ErrorKind::Unsupported.into());
        let next_contact = Instant::now() + etcd.lock().random.millis(1..=50);
        Self {
            etcd,
            host,
            fleet: Fleet::with_roster(address_of(host), roster.clone(), no_process),
            incoming: Incoming::default(),
            directory: directory.clone(),
            session: None,
            written: None,
            published: None,
            next_write: Instant::now(),
            next_contact,
        }
    }

    pub fn due(&self) -> Instant {
        let Some((_, seen)) = self.session else {
            return self.next_contact;
        };
        let news = self.etcd.lock().revisions.get(seen).map(|it| it.0);
        let has_changed = self.published != Some(self.directory.version());
        let dues = news
            .into_iter()
            .chain(has_changed.then_some(self.next_write));
        dues.fold(self.next_contact, Instant::min)
    }

    fn take(&mut self, reports: impl IntoIterator<Item = Report>) {
        for report in reports {
            self.fleet.take_report(&mut self.incoming, report);
        }
        self.published = None;
    }

    pub fn serve(&mut self) {
        let (now, etcd) = (Instant::now(), self.etcd.clone());
        if now < self.due() {
            return;
        }
        let etcd = &mut *etcd.lock();
        etcd.expire_leases();
        if now < etcd.out_of_reach_until[self.host] {
            (self.session, self.written) = (None, None);
            self.next_contact = now + etcd.random.millis(250..=LONGEST_RETRY.as_millis() as usize);
            return;
        }
        let (lease, mut seen) = self.session.unwrap_or_else(|| self.connect(etcd));
        if now >= self.next_contact {
            (etcd.leases[lease as usize], self.next_contact) = (now + LEASE, now + LEASE / 4);
        }
        while let Some((_, changes)) = etcd.revisions.get(seen).filter(|it| it.0 <= now) {
            seen += 1;
            self.take(changes.iter().map(|(key, it)| report(key, it.as_ref())));
            let written = self
                .written
                .take_if(|it| *it == seen)
                .map(|_| Report::Written);
            self.take([Report::Revision(seen as i64)].into_iter().chain(written));
        }
        self.session = Some((lease, seen));
        if now >= self.next_write {
            self.next_write = now + TRANSACTION_INTERVAL;
            match self.fleet.next_transaction() {
                Some((transaction, _)) if !transaction.0.is_empty() => {
                    etcd.write(transaction, lease);
                    self.written = Some(etcd.revisions.len());
                }
                Some((_, false)) => self.published = Some(self.directory.version()),
                _ => {}
            }
        }
    }

    fn connect(&mut self, etcd: &mut Etcd) -> (i64, usize) {
        let resume = self.fleet.begin_connection(&self.incoming);
        let old = resume.lease.filter(|&lease| etcd.is_alive(lease));
        let lease = old.unwrap_or_else(|| {
            etcd.leases.push(Instant::now() + LEASE);
            etcd.leases.len() as i64 - 1
        });
        self.take([Report::Lease(lease)]);
        let is_compacted = etcd.random.one_in(3);
        let seen = old.and(resume.revision).filter(|_| !is_compacted);
        if seen.is_none() {
            self.take([Report::BeginAll]);
            self.take(etcd.keys.iter().map(|(key, it)| report(key, Some(it))));
        }
        let seen = seen.unwrap_or(etcd.revisions.len() as i64);
        self.take([Report::Revision(seen)]);
        (lease, seen as usize)
    }
}
