//! Memory regions, and the check that every key goes through.

use getset::CopyGetters;
use pvrdma_ring::abi::command::MrKind;
use pvrdma_ring::abi::{Access, FastRegisterOperands, PAGE_SIZE, Sge, Status};
use pvrdma_ring::{GuestRam, PageList, Span};

use super::{Checked, MrId, Objects, PdId};

/// A key is a name followed by a tag of this many bits, which kernel users vary.
const TAG_BITS: u32 = 8;

#[derive(Debug, CopyGetters)]
pub struct Mr {
    #[getset(get_copy = "pub")]
    pub(crate) pd: PdId,
    pub(crate) kind: MrKind,
    #[getset(get_copy = "pub")]
    pub(crate) access: Access,
    /// The device's own key. Peers may be given another, which a host's device has chosen.
    pub(crate) key: u32,
    pub(crate) start: u64,
    pub(crate) length: u64,
    pub(crate) pages: PageList,
    /// The most pages that it can ever list.
    pub(crate) page_limit: u32,
    /// False only for a fast MR that is not registered now.
    pub(crate) is_valid: bool,
}

impl Mr {
    /// The addresses that work requests use for it.
    pub fn range(&self) -> std::ops::Range<u64> {
        self.start..self.start + self.length
    }

    /// The guest-physical address of each page. A DMA MR lists none.
    pub fn pages(&self) -> &[u64] {
        self.pages.addresses()
    }

    /// How many pages `length` bytes at `start` touch, unless they run past the address space.
    pub(crate) fn pages_spanned(start: u64, length: u64) -> Option<u64> {
        start.checked_add(length)?;
        Some(match length {
            0 => 0,
            _ => (start % PAGE_SIZE + length).div_ceil(PAGE_SIZE),
        })
    }

    /// Whether the device can address an MR with these flags.
    pub(crate) fn is_plain(access: Access) -> bool {
        !access.intersects(Access::ZERO_BASED | Access::ON_DEMAND)
    }

    /// Adapters refuse rights that let a peer write where the owner may not.
    pub(crate) fn is_coherent(access: Access) -> bool {
        access.contains(Access::LOCAL_WRITE)
            || !access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
    }
}

/// Bytes of one MR that a key was found to give access to.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Region<'a> {
    /// Without pages, `offset` is a guest address.
    pages: Option<&'a PageList>,
    offset: u64,
    len: u64,
}

impl Region<'_> {
    #[inline]
    pub fn remaining(&self) -> u64 {
        self.len
    }

    #[inline]
    pub fn skip(&mut self, bytes: u64) {
        let bytes = bytes.min(self.len);
        self.offset += bytes;
        self.len -= bytes;
    }

    /// Removes and returns up to `limit` bytes from the front: as many as are adjacent.
    #[inline(always)]
    pub fn next_span<'r, K>(&mut self, ram: &'r GuestRam, limit: u64) -> Option<Span<'r, K>> {
        let len = self.len.min(limit);
        let span = match self.pages {
            Some(pages) => pages.span_up_to(ram, self.offset, len),
            None => ram.span_up_to(self.offset, len),
        }
        .ok()?;
        self.skip(span.len() as u64);
        Some(span)
    }
}

impl Objects {
    /// Adds `mr` under a new key.
    pub(crate) fn add_mr(&mut self, mr: Mr) -> crate::error::Result<MrId> {
        let id = self.mrs.add(mr)?;
        self.mrs[id].key = self.keys.assign(id) << TAG_BITS | u32::from(self.keys.tag());
        Ok(id)
    }

    pub(crate) fn remove_mr(&mut self, id: MrId) {
        if let Some(mr) = self.mrs.take(id) {
            self.keys.release(mr.key >> TAG_BITS, id);
        }
    }

    #[inline(always)]
    fn mr_with_key(&self, key: u32) -> Option<&Mr> {
        let with_key = |id| self.mrs.get(id).filter(|mr| mr.key == key);
        self.latest_mr.get().and_then(with_key).or_else(|| {
            self.latest_mr.set(self.keys.find(key >> TAG_BITS));
            with_key(self.latest_mr.get()?)
        })
    }

    /// The bytes that `sge` names, if its key is live in `pd`, covers them and grants `access`.
    #[inline]
    pub(crate) fn region(&self, pd: PdId, sge: &Sge, access: Access) -> Option<Region<'_>> {
        let mr = self.mr_with_key(sge.lkey)?;
        if mr.pd != pd || !mr.is_valid || !mr.access.contains(access) {
            return None;
        }
        let len = u64::from(sge.length);
        let within = sge.addr.checked_sub(mr.start)?;
        if within.checked_add(len)? > mr.length {
            return None;
        }
        Some(Region {
            pages: (mr.kind != MrKind::DMA).then_some(&mr.pages),
            offset: mr.start % PAGE_SIZE + within,
            len,
        })
    }

    /// The MR that `sge` lies in, after the same checks.
    #[inline]
    pub fn mr_of(&self, pd: PdId, sge: &Sge, access: Access) -> Option<MrId> {
        self.region(pd, sge, access)?;
        self.keys.find(sge.lkey >> TAG_BITS)
    }

    pub(crate) fn fast_register(
        &mut self,
        pd: PdId,
        request: &FastRegisterOperands,
    ) -> Checked<()> {
        let id = self.fast_mr(pd, request.rkey).ok_or(Status::MEMORY_BIND)?;
        let mr = &mut self.mrs[id];
        let needed = Mr::pages_spanned(request.iova_start, request.length.into());
        // A peer may still be using a valid MR, which must be invalidated first.
        if mr.is_valid
            || !Mr::is_plain(request.access_flags)
            || !Mr::is_coherent(request.access_flags)
            || request.page_shift != PAGE_SIZE.ilog2()
            || request.page_list_len > mr.page_limit
            || needed.is_none_or(|needed| needed > request.page_list_len.into())
        {
            return Err(Status::MEMORY_BIND);
        }
        mr.pages
            .reload(&self.ram, request.pl_pdir_dma, request.page_list_len.into())
            .map_err(|_| Status::MEMORY_BIND)?;
        (mr.key, mr.access) = (request.rkey, request.access_flags & Access::all());
        (mr.start, mr.length) = (request.iova_start, request.length.into());
        mr.is_valid = true;
        Ok(())
    }

    fn fast_mr(&self, pd: PdId, key: u32) -> Option<MrId> {
        let is_fast = |mr: &Mr| mr.kind == MrKind::FAST && mr.pd == pd;
        (self.keys.find(key >> TAG_BITS)).filter(|&id| is_fast(&self.mrs[id]))
    }

    /// The MR that `key` can invalidate: a fast one, and only from within its PD.
    pub(crate) fn invalidatable(&self, pd: PdId, key: u32) -> Option<MrId> {
        let answers = |mr: &Mr| mr.key == key || !mr.is_valid;
        self.fast_mr(pd, key).filter(|&id| answers(&self.mrs[id]))
    }
}
