//! Host PDs and MRs.
//!
//! A guest gets the host's remote keys, which travel. Its local keys stay the device's own, so
//! they are checked here as on any backend, and the kernel's DMA MR needs nothing of the host.

use std::io;
use std::sync::Arc;

use pvrdma_ring::abi::command::MrKind;
use pvrdma_ring::abi::{Access, PAGE_SIZE, Sge};

use super::by_handle::ByHandle;
use super::host::{self, Context, ContiguousMapping, Pd};
use crate::{Error, Objects, Result};

pub(super) struct Memory {
    pub pds: ByHandle<Arc<Pd>>,
    mrs: ByHandle<host::Mr>,
    /// In a PD that has no QP, so the host refuses its key wherever it is used.
    forbidden: host::Mr,
}

impl Memory {
    pub fn new(context: &Arc<Context>) -> io::Result<Self> {
        let blank = ContiguousMapping::blank().map_err(io::Error::other)?;
        Ok(Self {
            pds: ByHandle::default(),
            mrs: ByHandle::default(),
            forbidden: host::Mr::new(&Pd::new(context)?, &blank, 0, Access::LOCAL_WRITE)?,
        })
    }

    pub fn register(&mut self, objects: &mut Objects, handle: u32, atomics: bool) -> Result<()> {
        let mr = &mut objects.mrs[handle];
        if mr.kind != MrKind::USER {
            return Ok(());
        } else if mr.length == 0 {
            // Hosts refuse such an MR, and no request that has bytes may use it.
            mr.rkey = self.forbidden.rkey;
            return Ok(());
        }
        let mut access = mr.access - Access::MW_BIND;
        if !atomics {
            access -= Access::REMOTE_ATOMIC;
        }
        let pages = mr.pages.addresses();
        let bytes = ContiguousMapping::new(&objects.ram, pages, mr.start % PAGE_SIZE, mr.length)?;
        let registered = host::Mr::new(&self.pds[mr.pd], &bytes, mr.start, access);
        let registered = registered.map_err(|error| match error.raw_os_error() {
            Some(libc::ENOMEM) => Error::host(
                "pin the MR (raise the daemon's RLIMIT_MEMLOCK: `ulimit -l`, or LimitMEMLOCK=)",
                error,
            ),
            _ => Error::host("register the MR", error),
        })?;
        mr.rkey = registered.rkey;
        self.mrs.insert(handle, registered);
        Ok(())
    }

    pub fn deregister(&mut self, handle: u32) {
        self.mrs.remove(handle);
    }

    /// The host's pins would keep pages within a peer's reach after they left the guest.
    pub fn revoke_unplugged(&mut self, objects: &Objects) {
        for (handle, mr) in objects.mrs.iter() {
            let is_gone = |&page: &u64| objects.ram.span(page, PAGE_SIZE).is_err();
            if mr.pages.addresses().iter().any(is_gone) {
                self.deregister(handle);
            }
        }
    }

    /// `sge` under the host's key, if its own is live in `pd`, covers it and grants `access`.
    #[inline]
    pub fn translate(&self, objects: &Objects, pd: u32, sge: &Sge, access: Access) -> Option<Sge> {
        objects.region(pd, sge, access)?;
        let lkey = self.mrs.get(objects.mr_handle(sge.lkey)?)?.lkey;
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
