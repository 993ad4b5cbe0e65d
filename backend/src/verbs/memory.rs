//! Host PDs and MRs.
//!
//! An MR takes the host's remote key as its own, so the key holds on every path. Local keys are
//! checked here as on any backend, and then exchanged for the host's.

use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use nix::sys::statfs::{HUGETLBFS_MAGIC, TMPFS_MAGIC, fstatfs};
use pvrdma_device::{ById, Error, Mr, MrId, Objects, PdId, Result};
use pvrdma_ring::GuestRam;
use pvrdma_ring::abi::command::MrKind;
use pvrdma_ring::abi::{Access, PAGE_SIZE, Sge};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::Verbs;
use super::host::{self, Context, ContiguousMapping, Pd};
use super::paths::Obstacle;
use super::physical::{PhysicalMemory, PinnedMr};
use super::windows::Windows;

/// Each takes the host's kernel and the adapter a table of all of the guest's pages.
const MOST_PDS_WITH_ALL_RAM: u64 = 64;

pub(super) const PIN_RAM_ON_DISK: &str = "pin the guest's RAM, which is a file on disk (use a \
    memfd, as with libvirt's <source type='memfd'/>, or a file on tmpfs or hugetlbfs)";

/// Since Linux 6.5, the pages of a file that is written back cannot be pinned for writing.
pub(super) fn is_on_disk(ram: &GuestRam) -> bool {
    let files = ram.memory().iter().filter_map(|it| it.file_offset());
    let mut systems = files.filter_map(|backing| fstatfs(backing.file()).ok());
    systems.any(|system| ![TMPFS_MAGIC, HUGETLBFS_MAGIC].contains(&system.filesystem_type()))
}

/// All that it takes to pin an MR with no lock held.
pub(super) struct Region {
    pub ram: GuestRam,
    pub pages: Vec<u64>,
    pub range: Range<u64>,
    pub access: Access,
}

impl Region {
    pub fn of(objects: &Objects, mr: &Mr, rights: Access) -> Self {
        Self {
            ram: objects.ram().clone(),
            pages: mr.pages().to_vec(),
            range: mr.range(),
            access: mr.access() & rights,
        }
    }

    pub fn pin(&self, pd: &Arc<Pd>) -> Result<host::Mr> {
        let Range { start, end } = self.range;
        let bytes = ContiguousMapping::new(&self.ram, &self.pages, start % PAGE_SIZE, end - start)?;
        register(pd, (&self.ram, &bytes), start, self.access)
    }
}

/// Pins `bytes` of `ram`, and says what to change if the host will not.
pub(super) fn register(
    pd: &Arc<Pd>,
    (ram, bytes): (&GuestRam, &ContiguousMapping<'_>),
    iova: u64,
    access: Access,
) -> Result<host::Mr> {
    host::Mr::new(pd, bytes, iova, access).map_err(|error| match error.raw_os_error() {
        Some(libc::ENOMEM) => Error::host(
            "pin the MR (raise the daemon's RLIMIT_MEMLOCK: `ulimit -l`, or LimitMEMLOCK=)",
            error,
        ),
        Some(libc::EFAULT) if is_on_disk(ram) => Error::host(PIN_RAM_ON_DISK, error),
        _ => Error::host("register the MR", error),
    })
}

/// An adapter's stores pass the VMM's dirty log by, so all that it could write counts as written.
pub(super) fn log_as_written(ram: &GuestRam, pages: &[u64]) {
    if let Some(log) = ram.store_log() {
        (pages.iter()).for_each(|&page| log.before_store(page, PAGE_SIZE));
    }
}

fn blank_mr(pd: &Arc<Pd>) -> io::Result<host::Mr> {
    let blank = ContiguousMapping::blank(PAGE_SIZE).map_err(io::Error::other)?;
    host::Mr::new(pd, &blank, 0, Access::LOCAL_WRITE)
}

fn allocate_pd(context: &Arc<Context>) -> Result<Arc<Pd>> {
    Pd::new(context).map_err(|error| Error::host("allocate a PD", error))
}

struct HostPd {
    pd: Arc<Pd>,
    /// How many of its QPs are on the adapter, and whether any ever was.
    users: u32,
    was_used: bool,
    /// With both, it needs its physical memory.
    has_dma_mr: bool,
    has_queues: bool,
    physical: Option<PhysicalMemory>,
}

/// The outcome of pinning an MR: the host's remote key, if peers may use it.
struct Pinned(Result<Option<u32>>);

pub(super) struct Memory {
    pds: ById<PdId, HostPd>,
    /// For each PD that was not restored.
    obstacles: ById<PdId, Option<Obstacle>>,
    mrs: ById<MrId, PinnedMr>,
    pub windows: Windows,
    /// No guest's QP is in this PD, so the host refuses its MR's key wherever that is used.
    pub spare_pd: Arc<Pd>,
    forbidden: host::Mr,
}

impl Verbs {
    pub(super) fn create_pd(&mut self, objects: &Objects, id: PdId) -> Result<()> {
        let mut obstacle = self.obstacle_to_new_pd(objects, id);
        if obstacle.is_none() {
            let context = self.shared.addresses.context.clone();
            match self.commands.run(move || allocate_pd(&context))? {
                Ok(pd) => self.shared.memory.add_pd(id, pd),
                Err(error) => {
                    obstacle = Some(self.do_without(objects, error, Obstacle::Refused)?)
                }
            }
        }
        self.shared.memory.obstacles.insert(id, obstacle);
        Ok(())
    }

    pub(super) fn destroy_pd(&mut self, id: PdId) {
        self.shared.memory.obstacles.remove(id);
        self.commands.discard(self.shared.memory.pds.remove(id));
    }

    /// A restored PD gets a host PD only when a UD QP needs one. Its MRs then serve as local buffers.
    pub(super) fn host_pd(&mut self, objects: &Objects, id: PdId) -> Result<Arc<Pd>> {
        type Mirrored = Result<(Arc<Pd>, Vec<(MrId, host::Mr)>)>;
        let memory = &mut self.shared.memory;
        if let Some(host) = memory.pds.get(id) {
            return Ok(host.pd.clone());
        } else if let Some(mirrored) = self.commands.take_outcome::<Mirrored>() {
            let (pd, mrs) = mirrored?;
            memory.add_pd(id, pd.clone());
            for (id, mr) in mrs {
                memory.mrs.insert(id, Arc::new(mr.into()));
            }
            let mut all = objects.mrs().ids().map(|id| &objects.mrs()[id]);
            memory.pds[id].has_dma_mr = all.any(|mr| mr.pd() == id && mr.kind() == MrKind::DMA);
            self.follow_memory_map(objects);
            return Ok(pd);
        }
        let all = objects.mrs().ids().map(|id| (id, &objects.mrs()[id]));
        let own = all
            .filter(|(_, mr)| mr.pd() == id && mr.kind() == MrKind::USER && !mr.pages().is_empty());
        let regions = own.map(|(id, mr)| (id, Region::of(objects, mr, Access::LOCAL_WRITE)));
        let (regions, context) = (
            Vec::from_iter(regions),
            self.shared.addresses.context.clone(),
        );
        Err(self.commands.defer(move || -> Mirrored {
            let pd = allocate_pd(&context)?;
            let mrs = (regions.iter()).map(|(id, region)| Ok((*id, region.pin(&pd)?)));
            Ok((pd.clone(), mrs.collect::<Result<_>>()?))
        }))
    }

    /// A host QP is about to use the PD's keys.
    pub(super) fn prepare_for_queue(&mut self, objects: &Objects, pd: PdId) -> Result<()> {
        if self.shared.memory.pds[pd].has_dma_mr {
            self.pin_all_ram(objects, pd)?;
        }
        self.shared.memory.pds[pd].has_queues = true;
        Ok(())
    }

    fn pin_all_ram(&mut self, objects: &Objects, id: PdId) -> Result<()> {
        let pds = &mut self.shared.memory.pds;
        if pds[id].physical.is_some() {
            return Ok(());
        } else if let Some(pinned) = self.commands.take_outcome::<Result<PhysicalMemory>>() {
            pds[id].physical = Some(pinned?);
            return Ok(());
        }
        let copies = 1 + pds.ids().filter(|&pd| pds[pd].physical.is_some()).count() as u64;
        if copies > MOST_PDS_WITH_ALL_RAM {
            return Err(Error::Exhausted(
                "the kernel's PDs that pin all of the guest's RAM",
            ));
        } else if (objects.registered_quota()).is_some_and(|it| copies * objects.ram().size() > it)
        {
            return Err(Error::OverQuota("max-registered"));
        }
        let mut physical = PhysicalMemory::default();
        let pin = physical.extend(&pds[id].pd, objects.ram());
        Err(self.commands.defer(move || pin().map(|()| physical)))
    }

    /// Its key is the window's from the start, since the guest changes only the key's last byte.
    fn make_window(&mut self, objects: &mut Objects, id: MrId, pd: Arc<Pd>) -> Result<()> {
        self.shared.background.start()?;
        let make = |pd: Arc<Pd>| move || host::Mw::new(&pd);
        let made = self.commands.run(make(pd.clone()))?;
        let mw = made.map_err(|error| Error::host("make a memory window", error))?;
        if objects.rename_mr(id, mw.key()) {
            (self.shared.memory.windows).add(id, mw, pd, &self.shared.background);
            return Ok(());
        }
        self.commands.discard(mw);
        Err((self.commands).skip_names(make(self.shared.memory.spare_pd.clone())))
    }

    /// The host's pins would keep pages within a peer's reach after they left the guest.
    pub(super) fn follow_memory_map(&mut self, objects: &Objects) {
        let (memory, ram) = (&mut self.shared.memory, objects.ram());
        let is_gone = |&page: &u64| ram.span(page, PAGE_SIZE).is_err();
        let (mut gone, mut pins) = (Vec::new(), Vec::new());
        for id in objects.mrs().ids() {
            if objects.mrs()[id].pages().iter().any(is_gone) {
                gone.extend(memory.mrs.remove(id).map(|mr| *mr));
            }
        }
        for id in Vec::from_iter(memory.pds.ids()) {
            if let HostPd {
                pd,
                physical: Some(physical),
                ..
            } = &mut memory.pds[id]
            {
                gone.extend(physical.take_unplugged(ram));
                pins.push(physical.extend(pd, ram));
            }
        }
        let windows = memory.windows.withdraw_unplugged(objects, &gone);
        self.commands.discard((windows, gone));
        let name = objects.name().to_owned();
        self.commands.queue(move || {
            for error in pins.into_iter().filter_map(|pin| pin().err()) {
                log::warn!(target: &name, "the guest's kernel cannot use its new RAM: {error}");
            }
        });
    }

    pub(super) fn pin_mr(&mut self, objects: &mut Objects, id: MrId) -> Result<()> {
        let (mr, memory) = (&objects.mrs()[id], &mut self.shared.memory);
        let is_matched = memory.obstacle(mr.pd()).is_none();
        match (mr.kind(), memory.pds.get_mut(mr.pd())) {
            (MrKind::DMA, Some(host)) => {
                host.has_dma_mr = true;
                match host.has_queues {
                    true => self.pin_all_ram(objects, mr.pd()),
                    false => Ok(()),
                }
            }
            (MrKind::FAST, Some(host)) if is_matched => {
                let pd = host.pd.clone();
                self.make_window(objects, id, pd)
            }
            _ => self.pin_user_mr(objects, id),
        }
    }

    fn pin_user_mr(&mut self, objects: &mut Objects, id: MrId) -> Result<()> {
        let error = match self.commands.take_outcome() {
            None => return self.start_pinning(objects, id),
            Some(Pinned(Ok(key))) if key.is_none_or(|key| objects.rename_mr(id, key)) => {
                return Ok(());
            }
            Some(Pinned(Ok(_))) => {
                self.commands.discard(self.shared.memory.mrs.remove(id));
                let pd = self.shared.memory.spare_pd.clone();
                self.commands.skip_names(move || blank_mr(&pd))
            }
            Some(Pinned(Err(error))) => error,
        };
        let pd = objects.mrs()[id].pd();
        // The peer of a QP on the adapter could not use the key.
        if self.shared.memory.pds[pd].users > 0 {
            return Err(error);
        }
        let obstacle = self.do_without(objects, error, Obstacle::Unpinned)?;
        self.shared.memory.obstacles.insert(pd, Some(obstacle));
        for qp in objects.qps().ids() {
            if objects.qps()[qp].pd() == pd && self.obstacles.get(qp).is_none() {
                self.rule_out_adapter(objects, qp, obstacle);
            }
        }
        Ok(())
    }

    fn start_pinning(&mut self, objects: &Objects, id: MrId) -> Result<()> {
        let (mr, may_do_without) = (&objects.mrs()[id], self.may_do_without());
        let memory = &mut self.shared.memory;
        let mut rights = match memory.obstacle(mr.pd()) {
            None => Access::LOCAL_WRITE | host::REMOTE_RIGHTS,
            Some(_) if may_do_without => return Ok(()),
            Some(_) => Access::LOCAL_WRITE,
        };
        if !self.shared.addresses.adapter.limits.atomics {
            rights -= Access::REMOTE_ATOMIC;
        }
        // Hosts refuse an empty MR. Its key is that of no host MR in its PD.
        let Some(host) = memory.pds.get(mr.pd()).filter(|_| !mr.pages().is_empty()) else {
            return Ok(());
        };
        let (region, pd) = (Region::of(objects, mr, rights), host.pd.clone());
        let place = Arc::new(OnceLock::new());
        memory.mrs.insert(id, place.clone());
        Err(self.commands.defer(move || {
            let key = (region.pin(&pd)).map(|pinned| place.get_or_init(|| pinned).rkey);
            Pinned(key.map(|key| region.access.intersects(host::REMOTE_RIGHTS).then_some(key)))
        }))
    }

    pub(super) fn destroy_mr(&mut self, objects: &Objects, id: MrId) {
        let memory = &mut self.shared.memory;
        let (pages, ram) = (
            memory.unlogged_pages(objects, id).to_vec(),
            objects.ram().clone(),
        );
        self.commands.discard(memory.windows.withdraw(objects, id));
        if let Some(mr) = memory.mrs.remove(id) {
            self.commands.queue(move || {
                drop(mr);
                log_as_written(&ram, &pages);
            });
        }
    }
}

impl Memory {
    pub fn new(context: &Arc<Context>) -> io::Result<Self> {
        let spare_pd = Pd::new(context)?;
        Ok(Self {
            pds: ById::default(),
            obstacles: ById::default(),
            mrs: ById::default(),
            windows: Windows::default(),
            forbidden: blank_mr(&spare_pd)?,
            spare_pd,
        })
    }

    fn add_pd(&mut self, id: PdId, pd: Arc<Pd>) {
        let host = HostPd {
            pd,
            users: 0,
            was_used: false,
            has_dma_mr: false,
            has_queues: false,
            physical: None,
        };
        self.pds.insert(id, host);
    }

    pub fn windows_and_physical(&mut self, pd: PdId) -> (&mut Windows, Option<&PhysicalMemory>) {
        (&mut self.windows, self.pds[pd].physical.as_ref())
    }

    /// Why the keys of the PD's MRs are not all the adapter's, unless they are.
    pub fn obstacle(&self, pd: PdId) -> Option<Obstacle> {
        (self.obstacles.get(pd).copied()).unwrap_or(Some(Obstacle::Restored))
    }

    /// One of the PD's QPs has gone onto the adapter, or has left it.
    pub fn count_user(&mut self, pd: PdId, change: i32) {
        let host = &mut self.pds[pd];
        (host.users, host.was_used) = (host.users.strict_add_signed(change), true);
    }

    /// An SRQ's buffers are written through the QPs of any PD.
    pub fn note_srq(&mut self, pd: PdId) {
        self.pds[pd].was_used = true;
    }

    /// Those of the MR's pages that the adapter may have written, while the VMM keeps a dirty log.
    fn unlogged_pages<'a>(&self, objects: &'a Objects, id: MrId) -> &'a [u64] {
        let mr = &objects.mrs()[id];
        let is_exposed = objects.ram().store_log().is_some()
            && self.mrs.get(id).is_some()
            && mr.access().contains(Access::LOCAL_WRITE)
            && self.pds[mr.pd()].was_used;
        if is_exposed { mr.pages() } else { &[] }
    }

    /// The adapter has stopped, and the VMM is about to send the last of the guest's pages.
    pub fn complete_dirty_log(&self, objects: &Objects) {
        self.windows.complete_dirty_log(objects.ram());
        for id in objects.mrs().ids() {
            log_as_written(objects.ram(), self.unlogged_pages(objects, id));
        }
    }

    /// `sge` under the host's key, if its own is live in `pd`, covers it and grants `access`.
    #[inline]
    pub fn translate(&self, objects: &Objects, pd: PdId, sge: &Sge, access: Access) -> Option<Sge> {
        let id = objects.mr_of(pd, sge, access)?;
        let lkey = match (self.mrs.get(id), objects.mrs()[id].kind()) {
            (Some(mr), _) => mr.get()?.lkey,
            (None, MrKind::DMA) => {
                let range = sge.addr..sge.addr.checked_add(sge.length.into())?;
                self.pds
                    .get(pd)?
                    .physical
                    .as_ref()?
                    .find(&range)?
                    .get()?
                    .lkey
            }
            (None, _) => self.windows.local_key(id)?,
        };
        Some(Sge { lkey, ..*sge })
    }

    /// An SGE that fails the request which uses it.
    pub fn forbidden(&self, length: u32) -> Sge {
        Sge {
            addr: 0,
            length,
            lkey: self.forbidden.lkey,
        }
    }
}
