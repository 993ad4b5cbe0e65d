//! Host PDs and MRs.
//!
//! A guest gets the host's remote keys, which travel. Its local keys stay the device's own, so
//! they are checked here as on any backend, and the kernel's DMA MR needs nothing of the host.

use std::io;
use std::sync::{Arc, OnceLock};

use nix::sys::statfs::{HUGETLBFS_MAGIC, TMPFS_MAGIC, fstatfs};
use pvrdma_device::{ById, Error, MrId, Objects, PdId, Pinning};
use pvrdma_ring::GuestRam;
use pvrdma_ring::abi::{Access, PAGE_SIZE, Sge};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::host::{self, Context, ContiguousMapping, Pd};

pub(super) const PIN_RAM_ON_DISK: &str = "pin the guest's RAM, which is a file on disk (use a \
    memfd, as with libvirt's <source type='memfd'/>, or a file on tmpfs or hugetlbfs)";

/// Since Linux 6.5, the pages of a file that is written back cannot be pinned for writing.
pub(super) fn is_on_disk(ram: &GuestRam) -> bool {
    let files = ram.memory().iter().filter_map(|it| it.file_offset());
    let mut systems = files.filter_map(|backing| fstatfs(backing.file()).ok());
    systems.any(|system| ![TMPFS_MAGIC, HUGETLBFS_MAGIC].contains(&system.filesystem_type()))
}

pub(super) struct Memory {
    pub pds: ById<PdId, Arc<Pd>>,
    /// Each is filled in once its pages are pinned.
    mrs: ById<MrId, Arc<OnceLock<host::Mr>>>,
    /// In a PD that has no QP, so the host refuses its key wherever it is used.
    forbidden: host::Mr,
}

impl Memory {
    pub fn new(context: &Arc<Context>) -> io::Result<Self> {
        let blank = ContiguousMapping::blank().map_err(io::Error::other)?;
        Ok(Self {
            pds: ById::default(),
            mrs: ById::default(),
            forbidden: host::Mr::new(&Pd::new(context)?, &blank, 0, Access::LOCAL_WRITE)?,
        })
    }

    pub fn pinning(&mut self, objects: &Objects, id: MrId, atomics: bool) -> Pinning {
        let mr = &objects.mrs()[id];
        if mr.pages().is_empty() {
            // Hosts refuse an empty MR, and no peer may use that or the DMA MR.
            let rkey = self.forbidden.rkey;
            return Box::new(move || Ok(rkey));
        }
        let mut access = mr.access() - Access::MW_BIND;
        if !atomics {
            access -= Access::REMOTE_ATOMIC;
        }
        let (ram, pages, range) = (objects.ram().clone(), mr.pages().to_vec(), mr.range());
        let (pd, place) = (self.pds[mr.pd()].clone(), Arc::new(OnceLock::new()));
        self.mrs.insert(id, place.clone());
        Box::new(move || {
            let bytes = ContiguousMapping::new(
                &ram,
                &pages,
                range.start % PAGE_SIZE,
                range.end - range.start,
            )?;
            let registered = host::Mr::new(&pd, &bytes, range.start, access);
            let registered = registered.map_err(|error| match error.raw_os_error() {
                Some(libc::ENOMEM) => Error::host(
                    "pin the MR (raise the daemon's RLIMIT_MEMLOCK: `ulimit -l`, or LimitMEMLOCK=)",
                    error,
                ),
                Some(libc::EFAULT) if is_on_disk(&ram) => Error::host(PIN_RAM_ON_DISK, error),
                _ => Error::host("register the MR", error),
            })?;
            Ok(place.get_or_init(|| registered).rkey)
        })
    }

    /// The host's MR ends when the result is dropped.
    pub fn withdraw(&mut self, id: MrId) -> impl Send + use<> {
        self.mrs.remove(id)
    }

    /// The host's pins would keep pages within a peer's reach after they left the guest.
    pub fn revoke_unplugged(&mut self, objects: &Objects) {
        let is_gone = |&page: &u64| objects.ram().span(page, PAGE_SIZE).is_err();
        for id in objects.mrs().ids() {
            if objects.mrs()[id].pages().iter().any(is_gone) {
                self.mrs.remove(id);
            }
        }
    }

    /// `sge` under the host's key, if its own is live in `pd`, covers it and grants `access`.
    #[inline]
    pub fn translate(&self, objects: &Objects, pd: PdId, sge: &Sge, access: Access) -> Option<Sge> {
        let lkey = self.mrs.get(objects.mr_of(pd, sge, access)?)?.get()?.lkey;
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
