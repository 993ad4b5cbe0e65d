//! A guest that goes on in another VM: by live migration, or from a snapshot.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pvrdma_driver::Guest;
use pvrdma_driver::abi::PAGE_SIZE;

use crate::cluster::{DirtyPages, HOSTS, VmId};
use crate::dice::Dice;
use crate::faults::Step;
use crate::model::{GuestId, Program};
use crate::run::Run;
use crate::trace::trace;

const PAGE: usize = PAGE_SIZE as usize;

pub struct Migration {
    guest: GuestId,
    target: VmId,
    dirty_pages: Arc<DirtyPages>,
    /// What the target has of each region, by its address.
    copy: BTreeMap<u64, Vec<u8>>,
    rounds_left: u32,
    has_stopped: bool,
}

pub struct Snapshot {
    guest: Guest,
    vm: VmId,
    program: Program,
}

impl Migration {
    fn copy_dirty_pages(&mut self, guest: &Guest) -> Result<()> {
        for page in std::mem::take(&mut *self.dirty_pages.0.lock()) {
            let address = page * PAGE_SIZE;
            let (start, bytes) = (self.copy.range_mut(..=address).next_back())
                .context("a page lies in no region")?;
            let offset = (address - start) as usize;
            bytes.extend(vec![0; (offset + PAGE).saturating_sub(bytes.len())]);
            (guest.ram().span(address, PAGE_SIZE)?)
                .read_payload(0, &mut bytes[offset..][..PAGE])?;
        }
        Ok(())
    }

    fn compare(&self, guest: &mut Guest) -> Result<()> {
        for (start, bytes) in guest.memory().snapshot()? {
            let mut copied = self.copy[&start].chunks(PAGE);
            let mut pages = bytes.chunks(PAGE);
            let stale = pages.position(|page| page != copied.next().unwrap_or(&[0; PAGE]));
            ensure!(
                stale.is_none(),
                "the dirty log lacks page {stale:?} of region {start:#x}"
            );
        }
        Ok(())
    }
}

impl Run {
    /// One guest only, since two that went back apart could meet in a past that neither has had.
    pub const SNAPSHOT_GUEST: GuestId = 0;

    pub fn begin_migration(&mut self, guest: GuestId, host: usize) -> Result<()> {
        let (machine, mut cluster) = (&mut self.model.machines[guest], self.cluster.lock());
        let (target, dirty_pages) = (
            cluster.add_vm(host, machine.network),
            Arc::<DirtyPages>::default(),
        );
        trace!("guest {guest} begins to migrate to vm{target} on host {host}");
        machine.is_busy = true;
        cluster.log_dirty_pages(machine.vm, Some(dirty_pages.clone()));
        drop(cluster);
        machine
            .guest
            .memory()
            .log_stores(Some(dirty_pages.clone()))?;
        let migration = Migration {
            guest,
            target,
            dirty_pages,
            copy: BTreeMap::from_iter(machine.guest.memory().snapshot()?),
            rounds_left: self.random.u32(1..6),
            has_stopped: false,
        };
        self.migrate(migration.into())
    }

    pub fn migrate(&mut self, mut migration: Box<Migration>) -> Result<()> {
        let (guest, target) = (migration.guest, migration.target);
        let machine = &mut self.model.machines[guest];
        migration.copy_dirty_pages(&machine.guest)?;
        let is_cancelled = self
            .random
            .one_in(if migration.has_stopped { 4 } else { 20 });
        if !is_cancelled && !migration.has_stopped {
            let mut delay = self.random.millis(1..=100);
            migration.has_stopped = migration.rounds_left == 0;
            migration.rounds_left = migration.rounds_left.saturating_sub(1);
            if migration.has_stopped {
                delay = self.random.millis(1..=2000);
                self.pause(guest, delay);
            }
            self.plan(delay, Step::Migrate(migration));
            return Ok(());
        }
        migration.compare(&mut machine.guest)?;
        machine.guest.memory().log_stores(None)?;
        machine.is_busy = false;
        let source = machine.vm;
        if is_cancelled {
            self.cluster.lock().log_dirty_pages(source, None);
            trace!("the migration of guest {guest} is cancelled");
            if migration.has_stopped {
                self.cluster.lock().resume(source);
            }
            self.plan(Duration::ZERO, Step::EndVm(target));
            return Ok(());
        }
        trace!("guest {guest} goes on in vm{target}");
        let copy = self.model.machines[guest]
            .guest
            .copy_to(self.model.transport(target))?;
        self.go_on_in(guest, copy, [source, target]);
        self.left_behind.push(source);
        let mut delay = self.random.micros(100..=2_000_000);
        // cloud-hypervisor's source hangs up before its target starts.
        if self.random.one_in(3) {
            self.pause(guest, delay);
            self.plan(std::mem::take(&mut delay), Step::Resume(guest));
        } else {
            self.cluster.lock().resume(target);
        }
        self.plan(delay, Step::EndVm(source));
        Ok(())
    }

    /// `copy` has the RAM of `origin`. The target does not run yet.
    fn go_on_in(&mut self, guest: GuestId, copy: Guest, [origin, target]: [VmId; 2]) {
        let (machine, mut cluster) = (&mut self.model.machines[guest], self.cluster.lock());
        (machine.guest, machine.vm) = (copy, target);
        machine.hosts |= 1 << cluster.vms[target].host;
        cluster.copy_vm(origin, target);
        cluster.set_ram(target, machine.guest.ram());
    }

    pub fn take_snapshot(&mut self) -> Result<()> {
        if self
            .agenda
            .iter()
            .any(|(_, step)| matches!(step, Step::Revert { .. }))
        {
            return Ok(());
        }
        trace!("guest {} is saved", Self::SNAPSHOT_GUEST);
        let duration = self.random.millis(1..=100);
        self.pause(Self::SNAPSHOT_GUEST, duration);
        self.plan(duration, Step::Resume(Self::SNAPSHOT_GUEST));
        self.model.follow_cluster();
        let (machine, mut cluster) = (
            &self.model.machines[Self::SNAPSHOT_GUEST],
            self.cluster.lock(),
        );
        let vm = cluster.add_vm(0, machine.network);
        cluster.remove_device(vm);
        cluster.copy_vm(machine.vm, vm);
        drop(cluster);
        self.snapshot = Some(Snapshot {
            guest: machine.guest.copy_to(self.model.transport(vm))?,
            vm,
            program: machine.program.clone(),
        });
        let (delay, times) = (
            duration + self.random.millis(1..=5000),
            self.random.u32(1..=2),
        );
        self.plan(delay, Step::Revert { times });
        Ok(())
    }

    /// In the VM that runs it now, or in a new one.
    pub fn revert(&mut self, mut times: u32) -> Result<()> {
        let (guest, machine) = (
            Self::SNAPSHOT_GUEST,
            &self.model.machines[Self::SNAPSHOT_GUEST],
        );
        if !machine.is_busy {
            self.model.audit(guest)?;
            let (mut vm, mut cluster) = (machine.vm, self.cluster.lock());
            cluster.pause(vm);
            for vm in std::mem::take(&mut self.left_behind) {
                cluster.remove_device(vm);
            }
            if self.random.bool() {
                cluster.remove_device(vm);
                vm = cluster.add_vm(self.random.usize(..HOSTS), machine.network);
            }
            drop(cluster);
            trace!("guest {guest} goes back to its snapshot, in vm{vm}");
            let snapshot = self.snapshot.as_ref().context("it was saved")?;
            let (copy, origin) = (
                snapshot.guest.copy_to(self.model.transport(vm))?,
                snapshot.vm,
            );
            self.model.revert(guest, snapshot.program.clone());
            self.go_on_in(guest, copy, [origin, vm]);
            self.cluster.lock().resume(vm);
            times -= 1;
        }
        if times > 0 {
            let delay = self.random.millis(1..=2000);
            self.plan(delay, Step::Revert { times });
        }
        Ok(())
    }
}
