//! One guest, with a model of which bytes of its buffer the device may write.

use std::collections::HashSet;
use std::ops::Range;

use anyhow::{Result, ensure};
use pvrdma_backend::SharedDevice;
use pvrdma_device::Resumed;
use pvrdma_driver::abi::command::MrKind;
use pvrdma_driver::abi::{Access, QpType};
use pvrdma_driver::{
    Context, Cq, FULL_ACCESS, FastMr, GuestRam, Memory, Mr, MrChange, Node, Pd, Qp, QpConfig, Srq,
    Window,
};

use crate::commands::GROUP;
use crate::input::Input;
use crate::stage::{PAGE, Stage, Watched};

const PAGES: usize = 6;
const WHOLE: Range<usize> = 0..PAGES * PAGE;
/// Fast registrations take effect at an unknown time, so they have pages of their own.
pub const FAST_ZONE: Range<usize> = 4 * PAGE..PAGES * PAGE;

/// Of an MR that lists the pages of [`FAST_ZONE`] over and over, and so is cheap to watch.
pub const LONG_MR: usize = 80 * PAGE;

/// What a key is for.
#[derive(Clone, Copy)]
pub struct Grant {
    pub mr: Mr,
    start: usize,
    pub len: usize,
    access: Access,
}

pub struct Actor {
    pub index: usize,
    pub node: Node,
    pub memory: Watched,
    pub is_paused: bool,
    pub is_unplugged: bool,
    /// Its device could not always reach its saved state.
    was_unplugged: bool,
    pds: Vec<Pd>,
    pub cqs: Vec<Cq>,
    pub srqs: Vec<Srq>,
    pub qps: Vec<(Qp, QpType)>,
    pub grants: Vec<Grant>,
    pub fast: Option<FastMr>,
    pub long: Option<Mr>,
    /// Each with the length of its latest binding.
    pub windows: Vec<(Window, usize)>,
    /// The names in the keys of all receives, reads and atomics that it has posted.
    pub offered: HashSet<u32>,
    /// Its rings may hold any WQE.
    pub has_scribbled: bool,
}

fn any_rights(input: &mut Input<'_>) -> Access {
    input.any::<Access>() & (FULL_ACCESS | Access::MW_BIND | Access::FLUSH_GLOBAL)
}

impl Actor {
    pub fn boot(stage: &Stage, index: usize, input: &mut Input<'_>) -> Result<Self> {
        let mut node = stage.boot(index)?;
        let mut actor = Self {
            index,
            memory: Watched::new(&mut node.guest, PAGES, index as u64)?,
            node,
            is_paused: false,
            is_unplugged: false,
            was_unplugged: false,
            pds: Vec::new(),
            cqs: Vec::new(),
            srqs: Vec::new(),
            qps: Vec::new(),
            grants: Vec::new(),
            fast: None,
            long: None,
            windows: Vec::new(),
            offered: HashSet::new(),
            has_scribbled: false,
        };
        actor.furnish(input);
        Ok(actor)
    }

    fn furnish(&mut self, input: &mut Input<'_>) -> Option<()> {
        (self.pds, self.cqs) = (vec![self.node.pd], vec![self.node.cq]);
        if input.one_in(2) {
            self.pds = vec![self.node.guest.create_pd(Context::KERNEL).ok()?];
            self.cqs = vec![self.node.guest.create_cq(Context::KERNEL, 16).ok()?];
            if input.one_in(2) {
                self.fast = self.node.guest.create_fast_mr(self.pds[0], 2).ok();
            }
        }
        self.register(
            self.pds[0],
            104..3 * PAGE - 100,
            FULL_ACCESS | Access::MW_BIND | Access::FLUSH_GLOBAL,
        )?;
        self.long = self.register_long(input);
        (0..input.below(4)).try_for_each(|_| self.create(input))
    }

    /// One in huge pages has the guest's rings in it, and so can only be read.
    fn register_long(&mut self, input: &mut Input<'_>) -> Option<Mr> {
        let (guest, pd, length) = (&mut self.node.guest, self.pds[0], LONG_MR as u64);
        match input.below(16) {
            1 => {
                let listing =
                    guest.list_huge_pages(0, 4 << 20, |n| Memory::BOOT_REGION.0 + (n << 21));
                guest
                    .register_chunked(pd, &listing.ok()?, Access::REMOTE_READ)
                    .ok()
            }
            2..=5 => {
                let pages = self.memory.buffer.pages_of(FAST_ZONE).iter().copied();
                let pages = Vec::from_iter(pages.cycle().take(LONG_MR / PAGE));
                guest
                    .register_pages(pd, &pages, 0, length, FULL_ACCESS)
                    .ok()
            }
            _ => None,
        }
    }

    pub fn check(&mut self) -> Result<()> {
        let is_writable = |grant: &&Grant| {
            let is_offered = self.has_scribbled || self.offered.contains(&(grant.mr.lkey >> 8));
            let remote = Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
            let may_have_window =
                !self.windows.is_empty() && grant.access.contains(Access::MW_BIND);
            grant.access.intersects(remote)
                || (is_offered || may_have_window) && grant.access.contains(Access::LOCAL_WRITE)
        };
        let granted = self.grants.iter().filter(is_writable);
        let fast = self.fast.as_ref().map(|_| match self.has_scribbled {
            true => WHOLE,
            false => FAST_ZONE,
        });
        let mut ranges: Vec<_> = granted
            .map(|g| g.start..g.start + g.len)
            .chain(fast)
            .chain(self.long.map(|_| FAST_ZONE))
            .collect();
        if self.is_paused || self.is_unplugged {
            ranges.clear();
        }
        let may_change = |offset| ranges.iter().any(|range| range.contains(&offset));
        self.memory.check(&self.node.guest, may_change)
    }

    fn register(&mut self, pd: Pd, range: Range<usize>, access: Access) -> Option<()> {
        let (guest, buffer) = (&mut self.node.guest, &self.memory.buffer);
        let mr = guest.register_range(pd, buffer, range.clone(), access);
        self.grant(mr.ok()?, range, access);
        Some(())
    }

    /// The first chunk ends within the region, or just after it.
    fn register_in_chunks(&mut self, pd: Pd, input: &mut Input<'_>) -> Option<()> {
        let (guest, pages) = (&mut self.node.guest, self.memory.buffer.pages());
        let (skew, access) = (input.below(PAGE), any_rights(input));
        let start = (2 << 20) - (1 + input.below(4)) * PAGE + skew;
        let range = skew..FAST_ZONE.start - input.below(PAGE);
        let listing = guest.list_chunks(start as u64, range.len() as u64, |n| pages[n as usize]);
        let mr = guest.register_chunked(pd, &listing.ok()?, access).ok()?;
        self.grant(mr, range, access);
        Some(())
    }

    /// Resizes a queue, joins or leaves the group, or re-registers.
    pub fn change(&mut self, input: &mut Input<'_>) -> Option<()> {
        let (guest, size) = (&mut self.node.guest, input.pick(&[1, 4, 16]));
        match input.below(8) {
            0 => guest.resize_cq(input.pick_if_any(&self.cqs)?, size),
            1 => guest.resize_srq(input.pick_if_any(&self.srqs)?, size),
            2 | 3 => guest.attach_to_group(input.pick_if_any(&self.qps)?.0, GROUP),
            4 => guest.detach_from_group(input.pick_if_any(&self.qps)?.0, GROUP),
            _ => return self.reregister(input),
        }
        .ok()
    }

    fn reregister(&mut self, input: &mut Input<'_>) -> Option<()> {
        let count = self.grants.len().max(1);
        let (index, other) = (input.below(count), input.below(count));
        let (old, donor) = (*self.grants.get(index)?, *self.grants.get(other)?);
        let change = MrChange {
            pd: input.pick_if_any(&self.pds).filter(|_| input.one_in(4)),
            access: Some(any_rights(input)).filter(|_| input.one_in(2)),
            donor: Some(donor.mr).filter(|_| input.one_in(2)),
        };
        self.node.guest.reregister(old.mr, change).ok()?;
        self.grants[index].access = change.access.unwrap_or(old.access);
        for (place, new) in [(index, donor), (other, old)] {
            if change.donor.is_some() {
                let grant = &mut self.grants[place];
                (grant.mr.address, grant.start, grant.len) = (new.mr.address, new.start, new.len);
            }
        }
        Some(())
    }

    fn grant(&mut self, mr: Mr, range: Range<usize>, access: Access) {
        let grant = Grant {
            mr,
            start: range.start,
            len: range.len(),
            access,
        };
        self.grants.insert(0, grant);
    }

    pub fn create(&mut self, input: &mut Input<'_>) -> Option<()> {
        let (pd, guest) = (input.pick_if_any(&self.pds)?, &mut self.node.guest);
        match input.below(11) {
            8 | 9 => {
                let kind = input.pick(&[MrKind::WINDOW_1, MrKind::WINDOW_2]);
                self.windows.push((guest.create_window(pd, kind).ok()?, 0));
            }
            10 => self.register_in_chunks(pd, input)?,
            0 | 4 => self.srqs.push(guest.create_srq(pd, 4, 2).ok()?),
            1 => self
                .cqs
                .push(guest.create_cq(pd.context, input.pick(&[1, 4])).ok()?),
            2 => self.pds.insert(
                0,
                guest
                    .create_pd(input.pick(&[pd.context, Context::KERNEL]))
                    .ok()?,
            ),
            3 => {
                let mut mr = guest.create_dma_mr(pd, Access::LOCAL_WRITE).ok()?;
                mr.address = self.memory.buffer.physical(0);
                self.grant(mr, WHOLE, Access::LOCAL_WRITE);
            }
            _ => {
                let start = input.below(FAST_ZONE.start);
                let end = start + 1 + input.below(FAST_ZONE.start - start);
                self.register(pd, start..end, any_rights(input))?;
            }
        }
        Some(())
    }

    pub fn create_qp(&mut self, input: &mut Input<'_>, kind: QpType) -> Option<Qp> {
        let mut config = QpConfig::new(kind, input.pick_if_any(&self.cqs)?)
            .sges(2)
            .inline(32);
        config = config.depth(input.pick(&[8, 1, 8, 64]));
        config.srq = input.pick_if_any(&self.srqs).filter(|_| input.one_in(2));
        config.signal_all = input.one_in(2);
        let qp = self
            .node
            .guest
            .create_qp(input.pick_if_any(&self.pds)?, &config)
            .ok()?;
        self.qps.push((qp, kind));
        Some(qp)
    }

    /// It keeps the handles, to use them after their end.
    pub fn destroy(&mut self, input: &mut Input<'_>) -> Option<()> {
        let guest = &mut self.node.guest;
        match input.below(10) {
            0..=2 => {
                let handle = input.pick_if_any(&self.grants)?.mr;
                guest.deregister(handle).ok()?;
                let mut grants = self.grants.iter_mut();
                grants.find(|grant| grant.mr == handle)?.access = Access::empty();
                Ok(())
            }
            3 => guest.destroy_cq(input.pick_if_any(&self.cqs)?),
            4 => guest.destroy_srq(input.pick_if_any(&self.srqs)?),
            5 => guest.destroy_pd(input.pick_if_any(&self.pds)?),
            7 => guest.destroy_window(input.pick_if_any(&self.windows)?.0),
            6 => guest.destroy_context(self.node.context),
            _ => guest.destroy_qp(input.pick_if_any(&self.qps)?.0),
        }
        .ok()
    }

    /// Changes a word of a ring: a counter, a wake word or a part of an entry.
    pub fn scribble(&mut self, input: &mut Input<'_>) -> Option<()> {
        let guest = &mut self.node.guest;
        let pages = match input.below(4) {
            0 => guest.cq_pages(input.pick_if_any(&self.cqs)?),
            1 => guest.srq_pages(input.pick_if_any(&self.srqs)?),
            _ => guest.qp_pages(input.pick_if_any(&self.qps)?.0),
        }
        .ok()?;
        let (page, offset) = match input.one_in(2) {
            false => (
                pages.pages()[0],
                input.pick(&[0, 4, 8, 12, 128, 132, 256, 384, 512, 516]),
            ),
            true => (input.pick(pages.pages()), 4 * input.below(64) as u64),
        };
        self.has_scribbled |= page != pages.pages()[0];
        let new = input.instead_of(guest.ram().read(page + offset).ok()?);
        guest.ram().write(page + offset, &new).ok()
    }

    pub fn pause(&mut self) -> Option<()> {
        self.is_paused = true;
        self.node.guest.pause().ok()
    }

    pub fn resume(&mut self) -> Option<()> {
        self.is_paused = false;
        self.node.guest.resume().ok()
    }

    /// Whatever a device has saved, the next one takes, with all objects and addresses.
    pub fn restart(&mut self, stage: &Stage) -> Result<()> {
        let device = stage.world.device(self.index);
        let hands_over = stage.world.can_hand_over();
        if self.is_paused || self.was_unplugged || !hands_over && device.saved_root().is_none() {
            return Ok(());
        }
        let describe = || (device.status().objects, device.status().gids);
        let before = describe();
        if hands_over {
            stage.world.hand_over(self.index, |_| {})?;
        } else {
            let resumed = stage.world.restart(self.index);
            ensure!(matches!(resumed, Resumed::Restored), "{resumed:?}");
        }
        ensure!(
            describe() == before,
            "{before:?} came back as {:?}",
            describe()
        );
        Ok(())
    }

    /// Takes all RAM from the device, or gives it back.
    pub fn unplug_or_plug(&mut self, device: &SharedDevice) {
        (self.is_unplugged, self.was_unplugged) = (!self.is_unplugged, true);
        device.set_memory(match self.is_unplugged {
            true => GuestRam::default(),
            false => self.node.guest.ram().clone(),
        });
    }

    pub fn reset(&mut self, input: &mut Input<'_>) -> Option<()> {
        self.node.guest.reset().ok()?;
        (self.srqs, self.qps, self.grants, self.fast) = Default::default();
        (self.long, self.windows, self.offered, self.has_scribbled) = Default::default();
        self.node.reopen().ok()?;
        self.furnish(input)
    }
}
