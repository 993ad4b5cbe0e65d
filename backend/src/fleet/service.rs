//! The daemon's side of its connections to etcd, one after the other.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use super::mirror::Mirror;
use super::publisher::{Publisher, WRITE_INTERVAL};
use super::record::{describe, host_of};
use super::wire::{Report, Resume, Transaction};
use crate::link::{Link, Roster};

/// The pause after a failure. It doubles while no connection lasts.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(4);
/// The least time between two transactions. Changes that come meanwhile go together.
const TRANSACTION_INTERVAL: Duration = Duration::from_millis(50);
/// More than the largest value that etcd takes, written as JSON.
const MAX_REPORT_BYTES: u64 = 16 << 20;

/// How the daemon stands with etcd. `pvrdmad status --json` prints this.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FleetState {
    /// Why it is not in step with etcd, unless it is.
    pub problem: Option<String>,
    /// How many other daemons etcd last listed.
    pub daemons: usize,
}

/// Starts the client of etcd for the attempt with this number, and returns a socket to it.
type Connect = dyn Fn(usize) -> io::Result<UnixStream> + Send + Sync;

pub struct Fleet {
    own: SocketAddr,
    roster: Arc<Roster>,
    connect: Box<Connect>,
    state: Mutex<FleetState>,
    outgoing: Mutex<Outgoing>,
    wake: Arc<Wake>,
    /// A copy of the socket to the client, for a stop to shut down.
    client: Mutex<Option<UnixStream>>,
    is_stopped: AtomicBool,
}

/// What etcd has said so far, over all connections.
#[derive(Default)]
pub struct Incoming {
    mirror: Mirror,
    resume: Resume,
}

/// What the thread that reads reports shares with the one that writes.
#[derive(Default)]
struct Outgoing {
    publisher: Publisher,
    /// There is one while this connection has told us all of our own keys.
    lease: Option<i64>,
    under_way: Option<Transaction>,
    is_over: bool,
}

/// Tells the thread that writes to look again.
#[derive(Default)]
struct Wake {
    is_due: Mutex<bool>,
    changed: Condvar,
}

impl Wake {
    fn send(&self) {
        *self.is_due.lock() = true;
        self.changed.notify_one();
    }

    fn wait(&self, timeout: Duration) {
        let mut is_due = self.is_due.lock();
        self.changed
            .wait_while_for(&mut is_due, |is_due| !*is_due, timeout);
        *is_due = false;
    }
}

impl Fleet {
    /// Other daemons are told the address that `link` listens at.
    pub fn new(
        link: Arc<Link>,
        connect: impl Fn(usize) -> io::Result<UnixStream> + Send + Sync + 'static,
    ) -> io::Result<Self> {
        Ok(Self::with_roster(
            link.address()?,
            link.roster.clone(),
            connect,
        ))
    }

    /// The same, for a link that is known by its address and its peers.
    pub fn with_roster(
        own: SocketAddr,
        roster: Arc<Roster>,
        connect: impl Fn(usize) -> io::Result<UnixStream> + Send + Sync + 'static,
    ) -> Self {
        let wake = Arc::<Wake>::default();
        let woken = wake.clone();
        roster.directory.on_listing_change(move || woken.send());
        let problem = Some("it has not been tried yet".into());
        Self {
            own,
            roster,
            connect: Box::new(connect),
            state: Mutex::new(FleetState {
                problem,
                daemons: 0,
            }),
            outgoing: Mutex::default(),
            wake,
            client: Mutex::default(),
            is_stopped: AtomicBool::new(false),
        }
    }

    pub fn state(&self) -> FleetState {
        self.state.lock().clone()
    }

    /// Serves until [`Self::stop`]. While etcd is away, what it last said stays in force.
    pub fn run(&self) {
        let mut incoming = Incoming::default();
        let (mut pause, mut logged) = (RETRY_INTERVAL, Vec::new());
        for attempt in 0.. {
            let started = Instant::now();
            let problem = self.converse(attempt, &mut incoming);
            let problem = problem.unwrap_or_else(|error| error.to_string());
            if self.is_stopped.load(Ordering::Acquire) {
                return;
            }
            let was_well = self.state.lock().problem.replace(problem.clone()).is_none();
            if was_well && started.elapsed() > MAX_RETRY_INTERVAL {
                (pause, logged) = (RETRY_INTERVAL, Vec::new());
            }
            // Each endpoint fails in its own words, again and again.
            if (was_well || !logged.contains(&problem)) && logged.len() < 64 {
                log::warn!("no connection to etcd, still trying: {problem}");
                logged.push(problem);
            }
            let until = Instant::now() + pause;
            while Instant::now() < until && !self.is_stopped.load(Ordering::Acquire) {
                self.wake.wait(until - Instant::now());
            }
            pause = (2 * pause).min(MAX_RETRY_INTERVAL);
        }
    }

    pub fn stop(&self) {
        self.is_stopped.store(true, Ordering::Release);
        if let Some(client) = &*self.client.lock() {
            let _ = client.shutdown(Shutdown::Both);
        }
        self.wake.send();
    }

    /// Returns why the client has given up.
    fn converse(&self, attempt: usize, incoming: &mut Incoming) -> io::Result<String> {
        let client = (self.connect)(attempt)?;
        *self.client.lock() = Some(client.try_clone()?);
        if self.is_stopped.load(Ordering::Acquire) {
            return Ok(String::new());
        }
        send(&client, &self.begin_connection(incoming))?;
        thread::scope(|scope| {
            let writer = thread::Builder::new().name("etcd-out".into());
            writer.spawn_scoped(scope, || self.send_loop(&client))?;
            let ended = self.receive_loop(&client, incoming);
            let _ = client.shutdown(Shutdown::Both);
            self.outgoing.lock().is_over = true;
            self.wake.send();
            ended
        })
    }

    fn receive_loop(&self, client: &UnixStream, incoming: &mut Incoming) -> io::Result<String> {
        let (mut reader, mut line) = (BufReader::new(client), String::new());
        loop {
            line.clear();
            if (&mut reader).take(MAX_REPORT_BYTES).read_line(&mut line)? == 0 {
                return Ok("pvrdmad-etcd has ended".into());
            }
            if let Some(cause) = self.take_report(incoming, serde_json::from_str(&line)?) {
                return Ok(cause);
            }
        }
    }

    /// Returns what a new client is told first.
    pub fn begin_connection(&self, incoming: &Incoming) -> Resume {
        let mut outgoing = self.outgoing.lock();
        if let Some((transaction, lease)) = outgoing.under_way.take().zip(incoming.resume.lease) {
            outgoing.publisher.doubt(transaction, lease);
        }
        (outgoing.lease, outgoing.is_over) = (None, false);
        incoming.resume
    }

    /// Returns why the client has given up, if it has.
    pub fn take_report(&self, incoming: &mut Incoming, report: Report) -> Option<String> {
        let Incoming { mirror, resume } = incoming;
        let is_ours = |key: &str| host_of(key) == Some(self.own);
        match report {
            Report::Lease(lease) if resume.lease == Some(lease) => {}
            Report::Lease(lease) => {
                if resume.lease.replace(lease).is_some() {
                    log::warn!("the lease in etcd has expired; joining the fleet again");
                }
                resume.revision = None;
            }
            Report::Compacted => {
                log::info!("etcd has compacted changes that were missed; reading all keys again")
            }
            Report::BeginAll => {
                resume.revision = None;
                mirror.begin_all();
                let mut outgoing = self.outgoing.lock();
                outgoing.lease = None;
                outgoing.publisher.forget_all();
            }
            Report::Put(entry) => {
                mirror.put(&entry);
                if is_ours(&entry.key) {
                    self.update(|outgoing| outgoing.publisher.saw_put(entry));
                }
            }
            Report::Delete(key) => {
                mirror.delete(&key);
                if is_ours(&key) {
                    self.update(|outgoing| outgoing.publisher.saw_delete(&key));
                }
            }
            Report::Revision(revision) => {
                resume.revision = Some(revision);
                mirror.apply(self.own, &self.roster);
                if std::mem::replace(&mut self.outgoing.lock().lease, resume.lease).is_none() {
                    self.wake.send();
                }
                let mut state = self.state.lock();
                state.daemons = mirror.peers;
                if state.problem.take().is_some() {
                    log::info!("in step with etcd, as {}", self.own);
                }
            }
            Report::Written => self.update(|outgoing| outgoing.under_way = None),
            // The words may be the server's, and go to terminals.
            Report::Failed(cause) => return Some(cause.replace(char::is_control, " ")),
        }
        None
    }

    fn update(&self, change: impl FnOnce(&mut Outgoing)) {
        change(&mut self.outgoing.lock());
        self.wake.send();
    }

    /// What to write now, which may be nothing, and whether more has to wait. None while the client
    /// is not ready for it.
    pub fn next_transaction(&self) -> Option<(Transaction, bool)> {
        let wanted = describe(self.own, self.roster.directory.listings());
        let mut outgoing = self.outgoing.lock();
        let lease = outgoing.lease.filter(|_| outgoing.under_way.is_none())?;
        let (transaction, must_wait) = outgoing.publisher.next(&wanted, lease, Instant::now());
        outgoing.under_way = (!transaction.0.is_empty()).then(|| transaction.clone());
        Some((transaction, must_wait))
    }

    fn send_loop(&self, client: &UnixStream) {
        let mut timeout = Duration::MAX;
        loop {
            self.wake.wait(timeout);
            if self.outgoing.lock().is_over {
                return;
            }
            let Some((transaction, must_wait)) = self.next_transaction() else {
                thread::sleep(TRANSACTION_INTERVAL);
                continue;
            };
            timeout = if must_wait {
                WRITE_INTERVAL
            } else {
                Duration::MAX
            };
            // The other thread hears of a client that has gone.
            if !transaction.0.is_empty() && send(client, &transaction).is_err() {
                return;
            }
            thread::sleep(TRANSACTION_INTERVAL);
        }
    }
}

fn send(mut client: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    client.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}
