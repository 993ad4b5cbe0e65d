//! One seed's run: guests at work under faults, and then the checks that need calm.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use parking_lot::Mutex;
use pvrdma_driver::abi::{QpType, SendFlags};

use crate::cluster::{Cluster, HOSTS, VmId};
use crate::dice::Dice;
use crate::faults::{Fault, Step};
use crate::history::Outage;
use crate::hostile::Hostile;
use crate::migration::Snapshot;
use crate::model::{GuestId, MAX_GUESTS, Model};
use crate::trace::trace;

const ACTIONS: usize = 500;
/// The pause limit and the longest of the QPs' timeouts, with some to spare.
const DRAIN_TIME: Duration = Duration::from_secs(35);
/// After the faults, a new connection has carried its requests within this time.
const RECOVERY_TIME: Duration = Duration::from_secs(1);

pub struct Run {
    pub cluster: Arc<Mutex<Cluster>>,
    pub model: Model,
    hostile: Option<Hostile>,
    /// Each run has only some kinds, so that one does not always hide another.
    pub faults: Vec<Fault>,
    pub injected: BTreeMap<Fault, u64>,
    pub agenda: Vec<(Instant, Step)>,
    pub snapshot: Option<Snapshot>,
    /// The VMs that guests have migrated from.
    pub left_behind: Vec<VmId>,
    pub random: Rng,
}

impl Run {
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let cluster = Arc::new(Mutex::new(Cluster::new(random.fork())));
        let odds = random.u32(2..=5);
        Self {
            model: Model::new(cluster.clone(), random.fork()),
            cluster,
            hostile: None,
            faults: Vec::from_iter(Fault::ALL.into_iter().filter(|_| random.one_in(odds))),
            injected: BTreeMap::new(),
            agenda: Vec::new(),
            snapshot: None,
            left_behind: Vec::new(),
            random,
        }
    }

    pub fn play(&mut self) -> Result<()> {
        let has_etcd = self.cluster.lock().etcd.is_some();
        trace!("the faults are {:?}; etcd: {has_etcd}", self.faults);
        self.boot()?;
        let (fault_odds, longest_gap) = (
            self.random.u32(8..60),
            self.random.magnitude(1000..=200_000),
        );
        for action in 0..ACTIONS {
            let gap = self.random.micros(0..=longest_gap);
            self.pass(gap)?;
            // The first fault may meet connections that have carried nothing yet.
            let odds = if action == 0 { 2 } else { fault_odds };
            let fault = self.random.choice(self.faults.clone());
            let outcome = match fault.filter(|_| self.random.one_in(odds)) {
                Some(fault) => self.inject(fault).and_then(|()| self.stir()),
                None => self.act(),
            };
            self.allow_for_lost_devices(outcome)?;
        }
        if let count @ 1.. = self.model.unplugged.len() {
            self.injected.insert(Fault::Unplug, count as u64);
        }
        self.calm_down()?;
        self.check_recovery()?;
        self.wind_up()
    }

    fn guests(&self) -> std::ops::Range<GuestId> {
        0..self.model.machines.len()
    }

    fn boot(&mut self) -> Result<()> {
        for network in &["red", "red", "red", "blue", "blue"][..self.random.usize(2..=MAX_GUESTS)] {
            self.model.add_guest(self.random.usize(..HOSTS), network)?;
        }
        if self.faults.contains(&Fault::Hostile) {
            let (host, network) = (
                self.random.usize(..HOSTS),
                ["red", "green"][self.random.usize(..2)],
            );
            self.hostile = Some(Hostile::new(
                &mut self.model,
                host,
                network,
                self.random.fork(),
            )?);
            self.injected.insert(Fault::Hostile, 1);
        }
        self.pass(Duration::from_millis(200))?;
        (self.guests().chain(self.guests()))
            .try_for_each(|guest| self.model.connect_at_random(guest))
    }

    /// A command fails if its guest's state was lost meanwhile, which the cluster judges.
    fn allow_for_lost_devices(&self, outcome: Result<()>) -> Result<()> {
        outcome.or_else(|error| match error.downcast_ref() {
            Some(pvrdma_driver::Error::Disconnected) => Ok(()),
            _ => Err(error),
        })
    }

    fn pass(&mut self, duration: Duration) -> Result<()> {
        let end = Instant::now() + duration;
        loop {
            let next = (0..self.agenda.len()).min_by_key(|&index| self.agenda[index].0);
            let next = next.filter(|&index| self.agenda[index].0 <= end);
            let (time, step) = next.map(|index| self.agenda.remove(index)).unzip();
            let mut cluster = self.cluster.lock();
            cluster.run_until(time.unwrap_or(end));
            // A command that has waited for its daemon has made every pause longer.
            let lateness = time.map_or(Duration::ZERO, |time| time.elapsed());
            if !lateness.is_zero() {
                cluster.history.note(Outage::Absence, &[], lateness);
            }
            cluster.check()?;
            drop(cluster);
            self.model.follow_cluster();
            match step {
                Some(step) => self.take_step(step)?,
                None => return self.model.close_overdue_areas(),
            }
        }
    }

    /// Returns whether it had lost its device, and has got a new one.
    fn recover(&mut self, guest: GuestId) -> Result<bool> {
        let machine = &self.model.machines[guest];
        let is_due = machine.program.objects.is_none() && self.cluster.lock().is_served(machine.vm);
        is_due
            .then(|| self.reboot(guest))
            .transpose()
            .map(|_| is_due)
    }

    fn act(&mut self) -> Result<()> {
        if let Some(hostile) = self.hostile.as_mut().filter(|_| self.random.one_in(8)) {
            hostile.act(&self.model);
            return Ok(());
        }
        let guest = self.random.usize(self.guests());
        if self.recover(guest)? || !self.model.is_running(guest) {
            return Ok(());
        }
        let (is_served, model) = (self.model.is_served(guest), &mut self.model);
        // A snapshot would bring back memory that the model has seen go.
        let may_plug = self.faults.contains(&Fault::Unplug)
            && !(self.faults.contains(&Fault::Snapshot) && guest == Self::SNAPSHOT_GUEST);
        match (self.random.u8(..100), self.random.pick(model.ends(guest))) {
            (0..36, Some(end)) => model.post_burst(end, self.random.magnitude(1..=20)),
            (36..60, _) => model.post_receives(guest, self.random.magnitude(1..=8)),
            (60..64, _) if is_served => model.connect_at_random(guest),
            (64..70, _) if is_served => model.close_at_random(guest),
            (70..78, Some(end)) if is_served => model.lend(end, may_plug),
            (78..82, Some(end)) if is_served => model.revoke(end),
            (82..85, _) => model.arm(guest),
            (85, _) => model.audit(guest),
            _ => model.poll(guest),
        }
    }

    /// A fault shows most where it meets work under way.
    fn stir(&mut self) -> Result<()> {
        for guest in self.guests() {
            let end = self.random.pick(self.model.ends(guest));
            if let Some(end) = end.filter(|_| self.model.is_running(guest)) {
                self.model.post_burst(end, self.random.usize(..6))?;
            }
        }
        Ok(())
    }

    /// Guests take their completions and post receives, until `is_done` or for at most `limit`.
    fn serve_until(
        &mut self,
        limit: Duration,
        mut is_done: impl FnMut(&mut Self) -> Result<bool>,
    ) -> Result<bool> {
        let (start, mut gap) = (Instant::now(), Duration::from_micros(200));
        while !is_done(self)? {
            if start.elapsed() > limit {
                return Ok(false);
            }
            let successes = self.model.successes;
            self.pass(gap)?;
            for guest in self.guests() {
                if self.model.is_running(guest) {
                    self.model.poll(guest)?;
                    self.model.post_receives(guest, usize::MAX)?;
                }
            }
            gap = if self.model.successes > successes {
                gap / 2
            } else {
                gap * 2
            };
            gap = gap.clamp(Duration::from_micros(200), limit / 50);
        }
        Ok(true)
    }

    fn calm_down(&mut self) -> Result<()> {
        trace!("no more faults begin");
        let is_calm = self.serve_until(Duration::from_secs(200), |run| {
            for guest in run.guests() {
                let outcome = run.recover(guest).map(drop);
                run.allow_for_lost_devices(outcome)?;
            }
            let is_served = run.guests().all(|guest| run.model.is_served(guest));
            let mut cluster = run.cluster.lock();
            (0..HOSTS).for_each(|host| cluster.kill(host));
            let is_steady = (0..HOSTS).all(|host| cluster.is_steady(host));
            Ok(is_served && is_steady && run.agenda.is_empty() && cluster.history.is_calm())
        })?;
        ensure!(is_calm, "the guests do not get their devices back");
        self.drain(DRAIN_TIME)
    }

    fn drain(&mut self, limit: Duration) -> Result<()> {
        let outstanding = |run: &Self| run.guests().find_map(|guest| run.model.outstanding(guest));
        self.serve_until(limit, |run| Ok(outstanding(run).is_none()))?;
        outstanding(self).map_or(Ok(()), |it| {
            anyhow::bail!("request {it} has not completed after {limit:?}")
        })
    }

    fn close_all(&mut self, is_chosen: impl Fn(QpType) -> bool) -> Result<()> {
        let is_closed = self.serve_until(RECOVERY_TIME, |run| {
            let mut ends = Vec::from_iter(run.guests().flat_map(|guest| run.model.ends(guest)));
            ends.retain(|&end| is_chosen(run.model.kind(end)));
            ends.iter().try_for_each(|&end| run.model.close(end))?;
            Ok(ends.is_empty())
        })?;
        ensure!(is_closed, "a QP is never flushed");
        Ok(())
    }

    fn check_recovery(&mut self) -> Result<()> {
        trace!("all is calm");
        self.close_all(|kind| kind.is_connected())?;
        let pairs = self
            .guests()
            .flat_map(|a| self.model.neighbours(a).into_iter().map(move |b| [a, b]));
        let pairs = Vec::from_iter(pairs.filter(|[a, b]| a != b));
        let mut ends = Vec::new();
        for &pair in &pairs {
            let end = self.model.connect(QpType::RC, pair)?;
            self.model.post_burst(end, 3)?;
            ends.push(end);
        }
        self.drain(RECOVERY_TIME)?;
        let failed = ends.into_iter().find(|&end| self.model.has_failed(end));
        ensure!(failed.is_none(), "the new {failed:?} has failed");
        for [from, to] in pairs {
            let end = (self.model.datagram_end(from, QpType::UD)).context("it has a UD QP")?;
            // One may find a connection whose other end has gone.
            let mut sent = Vec::new();
            let has_arrived = self.serve_until(RECOVERY_TIME, |run| {
                let has_arrived = sent.iter().any(|&it| run.model.has_received(to, it));
                if !has_arrived {
                    sent.push(
                        run.model
                            .post_datagram(end, Some(to), SendFlags::SIGNALLED)?,
                    );
                }
                Ok(has_arrived)
            })?;
            ensure!(
                has_arrived,
                "no datagram gets from guest {from} to guest {to}"
            );
        }
        Ok(())
    }

    fn wind_up(&mut self) -> Result<()> {
        self.close_all(|_| true)?;
        for guest in self.guests() {
            self.model.audit(guest)?;
            self.model.check_for_leaks(guest)?;
        }
        self.cluster.lock().wind_up()
    }
}
