//! What befalls the network, the daemons and the VMs.

use std::time::{Duration, Instant};

use anyhow::Result;
use pvrdma_backend::link::Versions;

use crate::cluster::network::Purpose;
use crate::cluster::{HOSTS, Restart, VmId};
use crate::dice::Dice;
use crate::history::Outage;
use crate::migration::Migration;
use crate::model::GuestId;
use crate::run::Run;
use crate::trace::trace;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Delay,
    Reset,
    Partition,
    LinkAway,
    EtcdAway,
    Starvation,
    Restart,
    OtherVersion,
    Crash,
    Pause,
    Reboot,
    Migration,
    Snapshot,
    Unplug,
    Hostile,
}

/// The later steps of a fault.
pub enum Step {
    Resume(GuestId),
    /// A daemon that has not got to its last store by now.
    Kill(usize),
    /// A daemon that has no version in common with the others.
    RollBack(usize),
    Migrate(Box<Migration>),
    Revert {
        times: u32,
    },
    EndVm(VmId),
    RemoveDevice(VmId),
}

impl Fault {
    pub const ALL: [Self; 15] = [
        Self::Delay,
        Self::Reset,
        Self::Partition,
        Self::LinkAway,
        Self::EtcdAway,
        Self::Starvation,
        Self::Restart,
        Self::OtherVersion,
        Self::Crash,
        Self::Pause,
        Self::Reboot,
        Self::Migration,
        Self::Snapshot,
        Self::Unplug,
        Self::Hostile,
    ];
}

impl Run {
    pub fn plan(&mut self, delay: Duration, step: Step) {
        self.agenda.push((Instant::now() + delay, step));
    }

    /// Now and then it is longer than anything waits.
    fn duration(&mut self, usual_millis: usize) -> Duration {
        match self.random.one_in(12) {
            true => self.random.millis(2000..=40_000),
            false => self.random.millis(1..=usual_millis),
        }
    }

    pub fn inject(&mut self, fault: Fault) -> Result<()> {
        let host = self.random.usize(..HOSTS);
        let hosts = [host, (host + self.random.usize(1..HOSTS)) % HOSTS];
        let guest = self.random.usize(..self.model.machines.len());
        let (is_free, is_steady) = (
            !self.model.machines[guest].is_busy,
            self.cluster.lock().is_steady(host),
        );
        match fault {
            Fault::Delay if self.random.bool() => self.slow_down(hosts),
            Fault::Delay | Fault::Reset => self.hit_connection(fault),
            Fault::Partition => self.cut(hosts, &[Purpose::Link, Purpose::Payloads]),
            Fault::LinkAway => self.cut(hosts, &[Purpose::Link]),
            Fault::EtcdAway if self.cluster.lock().etcd.is_some() => self.lose_etcd(host),
            Fault::Starvation => {
                let (duration, mut cluster) = (self.random.millis(1..=300), self.cluster.lock());
                trace!("daemon {host} gets no time for {duration:?}");
                cluster.starve(host, duration);
                cluster.history.note(Outage::Network, &[host], duration);
            }
            Fault::Restart if is_steady => {
                let restart = self.next_daemon();
                self.cluster.lock().restart(host, restart);
            }
            Fault::OtherVersion if is_steady => self.change_version(host),
            Fault::Crash if is_steady => {
                let (stores, restart) = (self.random.magnitude(0..=400) as u32, self.next_daemon());
                trace!("daemon {host} is to crash after {stores} stores");
                self.cluster.lock().crash_after(host, stores, restart);
                let delay = self.random.millis(10..=3000);
                self.plan(delay, Step::Kill(host));
            }
            Fault::Pause if is_free => {
                let duration = self.duration(10_000);
                self.pause(guest, duration);
                self.plan(duration, Step::Resume(guest));
            }
            Fault::Reboot if !self.model.has_room(guest, 0) => return Ok(()),
            Fault::Reboot if is_free && self.model.is_served(guest) => self.reboot(guest)?,
            Fault::Migration if is_free => self.begin_migration(guest, host)?,
            Fault::Snapshot if !self.model.machines[Self::SNAPSHOT_GUEST].is_busy => {
                self.take_snapshot()?
            }
            _ => return Ok(()),
        }
        *self.injected.entry(fault).or_default() += 1;
        Ok(())
    }

    pub fn pause(&mut self, guest: GuestId, duration: Duration) {
        trace!("guest {guest} is paused for {duration:?}");
        let (machine, mut cluster) = (&mut self.model.machines[guest], self.cluster.lock());
        machine.is_busy = true;
        cluster.pause(machine.vm);
        let host = cluster.vms[machine.vm].host;
        cluster.history.note(Outage::Absence, &[host], duration);
    }

    /// With a new token it is another guest, whose address a device that it has left would keep.
    pub fn reboot(&mut self, guest: GuestId) -> Result<()> {
        for vm in std::mem::take(&mut self.left_behind) {
            self.cluster.lock().remove_device(vm);
        }
        self.model.reboot(guest)
    }

    pub fn take_step(&mut self, step: Step) -> Result<()> {
        match step {
            Step::Resume(guest) => {
                trace!("guest {guest} goes on");
                self.model.machines[guest].is_busy = false;
                self.cluster.lock().resume(self.model.machines[guest].vm);
            }
            Step::Kill(host) => self.cluster.lock().kill(host),
            Step::RollBack(host) => self.cluster.lock().restart(host, Restart::PROMPT),
            Step::Migrate(migration) => self.migrate(migration)?,
            Step::Revert { times } => self.revert(times)?,
            Step::EndVm(vm) => {
                trace!("vm{vm} ends");
                self.cluster.lock().end_vm(vm);
                let delay = self.random.millis(1..=5000);
                self.plan(delay, Step::RemoveDevice(vm));
            }
            Step::RemoveDevice(vm) => {
                trace!("the device of vm{vm} is removed");
                self.cluster.lock().remove_device(vm);
            }
        }
        Ok(())
    }

    fn next_daemon(&mut self) -> Restart {
        let crashes_too = self.faults.contains(&Fault::Crash) && self.random.one_in(4);
        Restart {
            after: self.duration(2000),
            versions: Versions::OURS,
            stores_to_crash: crashes_too.then(|| self.random.magnitude(0..=60) as u32),
        }
    }

    /// The next release still speaks ours, and the one after that does not.
    fn change_version(&mut self, host: usize) {
        let (ours, is_stranger) = (Versions::OURS.newest, self.random.one_in(3));
        let oldest = ours + u16::from(is_stranger);
        let restart = Restart {
            versions: Versions {
                oldest,
                newest: oldest + 1,
            },
            ..self.next_daemon()
        };
        self.cluster.lock().restart(host, restart);
        if is_stranger {
            let duration = restart.after + self.random.millis(100..=5000);
            // The others try again only every second.
            let outage = duration + Duration::from_secs(1);
            (self.cluster.lock().history).note(Outage::Network, &[host], outage);
            self.plan(duration, Step::RollBack(host));
        }
    }

    /// For one host or for all.
    fn lose_etcd(&mut self, host: usize) {
        let hosts = if self.random.bool() {
            host..host + 1
        } else {
            0..HOSTS
        };
        let (duration, mut cluster) = (self.duration(10_000), self.cluster.lock());
        trace!("hosts {hosts:?} cannot reach etcd for {duration:?}");
        for host in hosts {
            cluster
                .etcd
                .iter()
                .for_each(|etcd| etcd.lock().cut_off(host, duration));
            cluster.history.note(Outage::Etcd, &[host], duration);
        }
    }

    fn slow_down(&mut self, hosts: [usize; 2]) {
        let (delay, duration) = (self.random.millis(1..=100), self.random.millis(1..=3000));
        trace!(
            "from host {} to {} takes {delay:?} more, for {duration:?}",
            hosts[0], hosts[1]
        );
        let mut cluster = self.cluster.lock();
        cluster.wires.lock().paths[hosts[0]][hosts[1]].slowness =
            Some((delay, Instant::now() + duration));
        // A new connection crosses the path several times before its first answer.
        cluster
            .history
            .note_slowness(&hosts, duration + delay, 4 * delay);
    }

    fn hit_connection(&mut self, fault: Fault) {
        let mut cluster = self.cluster.lock();
        let wires = cluster.wires.clone();
        let mut wires = wires.lock();
        let Some((end, hosts, purpose)) = self.random.pick(wires.open_ends()) else {
            return;
        };
        let delay = self.random.millis(1..=250);
        trace!("{fault:?} of {delay:?} on a connection of hosts {hosts:?} for {purpose:?}");
        match fault {
            Fault::Reset => wires.reset(end),
            _ => wires.stall(end, delay),
        }
        match (fault, purpose) {
            (Fault::Reset, Purpose::Payloads) => {}
            (Fault::Reset, Purpose::Link) => {
                (cluster.history).note(Outage::Directory, &hosts, Duration::from_secs(1))
            }
            (_, Purpose::Link) => cluster.history.note(Outage::Directory, &hosts, delay),
            (_, Purpose::Payloads) => cluster.history.note(Outage::Network, &hosts, delay),
        }
    }

    fn cut(&mut self, [a, b]: [usize; 2], purposes: &[Purpose]) {
        let is_partition = purposes.contains(&Purpose::Payloads);
        let duration = self.duration(10_000);
        let directions = &[(a, b), (b, a)][..self.random.usize(1..=2)];
        trace!("{purposes:?} do not pass {directions:?} for {duration:?}");
        let mut cluster = self.cluster.lock();
        for &(from, to) in directions {
            for &purpose in purposes {
                let until = &mut cluster.wires.lock().paths[from][to].cut_until[purpose as usize];
                *until = (*until).max(Some(Instant::now() + duration));
            }
        }
        let kind = if is_partition {
            Outage::Network
        } else {
            Outage::Directory
        };
        cluster.history.note(kind, &[a, b], duration);
    }
}
