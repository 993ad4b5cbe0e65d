//! Memory regions, and the check that every key goes through.

use std::mem::swap;

use getset::CopyGetters;
use pvrdma_ring::abi::command::MrKind;
use pvrdma_ring::abi::extension::Features;
use pvrdma_ring::abi::{Access, FastRegisterOperands, PAGE_SIZE, Sge, Status};
use pvrdma_ring::{ChunkList, GuestRam, PageList, Span, SpanKind};

use super::window::Binding;
use super::{Checked, MrId, Objects, PdId, Qp, QpId};

/// A key is a name followed by a tag of this many bits, which kernel users vary.
const TAG_BITS: u32 = 8;

/// Where an MR's bytes lie.
#[derive(Debug)]
pub(crate) enum Pages {
    Listed(PageList),
    Chunked(ChunkList),
    /// Those of a DMA MR, whose addresses are the guest's own.
    Physical,
    /// Those of a window, which are another MR's while it is bound.
    Window(Option<Binding>),
}

#[derive(Debug, CopyGetters)]
pub struct Mr {
    #[getset(get_copy = "pub")]
    pub(crate) pd: PdId,
    #[getset(get_copy = "pub")]
    pub(crate) kind: MrKind,
    #[getset(get_copy = "pub")]
    pub(crate) access: Access,
    /// Both local and remote.
    #[getset(get_copy = "pub")]
    pub(crate) key: u32,
    pub(crate) start: u64,
    pub(crate) length: u64,
    pub(crate) pages: Pages,
    /// The most pages that it can ever list.
    pub(crate) page_limit: u64,
    /// False for a fast MR that is not registered now, a chunked one that lacks pages, and a window.
    #[getset(get_copy = "pub")]
    pub(crate) is_valid: bool,
    /// A fast MR that a QP on an adapter has registered, and that only such a QP can invalidate.
    #[getset(get_copy = "pub")]
    pub(crate) is_on_adapter: bool,
    /// How often it was re-registered, which each time ends the windows on it.
    pub(crate) registration: u32,
    /// The windows that are bound to this registration.
    pub(crate) windows: u32,
}

impl Mr {
    /// The addresses that work requests use for it.
    pub fn range(&self) -> std::ops::Range<u64> {
        self.start..self.start + self.length
    }

    /// The guest-physical address of each page. Only plain and fast MRs list theirs.
    pub fn pages(&self) -> &[u64] {
        match &self.pages {
            Pages::Listed(list) => list.addresses(),
            _ => &[],
        }
    }

    /// How far into it `len` bytes at `address` lie, if it is in `pd`, has them and grants `access`.
    #[inline(always)]
    pub(super) fn offset_of(
        &self,
        pd: PdId,
        address: u64,
        len: u64,
        access: Access,
    ) -> Option<u64> {
        if self.pd != pd || !self.access.contains(access) {
            return None;
        }
        let within = address.checked_sub(self.start)?;
        (within.checked_add(len)? <= self.length).then_some(within)
    }

    /// All of its pages, unless it has none now.
    pub(crate) fn whole_pages(&self) -> Option<Region<'_>> {
        Some(Region {
            pages: Some(self.is_valid.then_some(&self.pages)?),
            offset: 0,
            len: Self::pages_spanned(self.start, self.length)?.checked_mul(PAGE_SIZE)?,
        })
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
    pages: Option<&'a Pages>,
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
    pub fn next_span<'r, K: SpanKind>(
        &mut self,
        ram: &'r GuestRam,
        limit: u64,
    ) -> Option<Span<'r, K>> {
        let len = self.len.min(limit);
        let span = match self.pages? {
            Pages::Listed(list) => list.span_up_to(ram, self.offset, len),
            Pages::Chunked(list) => list.span_up_to(ram, self.offset, len),
            Pages::Physical => ram.span_up_to(self.offset, len),
            Pages::Window(_) => return None,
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
        self.window_count += usize::from(self.mrs[id].is_window());
        if !self.is_restoring {
            self.mrs[id].key = self.keys.assign(id) << TAG_BITS | u32::from(self.keys.tag());
        }
        Ok(id)
    }

    /// Gives a new MR its old key, or an adapter's. False if no MR could have that now.
    pub fn rename_mr(&mut self, id: MrId, key: u32) -> bool {
        let old = self.mrs[id].key;
        let is_renamed = self.keys.rename(id, old >> TAG_BITS, key >> TAG_BITS);
        self.mrs[id].key = if is_renamed { key } else { old };
        is_renamed
    }

    pub(crate) fn remove_mr(&mut self, id: MrId) {
        if self.mrs.get(id).is_some_and(Mr::is_window) {
            self.set_binding(id, None);
        }
        if let Some(mr) = self.mrs.take(id) {
            self.keys.release(mr.key >> TAG_BITS, id);
            self.window_count -= usize::from(mr.is_window());
        }
    }

    /// Has two MRs exchange their ranges and pages.
    pub(crate) fn exchange_pages(&mut self, id: MrId, other: MrId) {
        if let Some([a, b]) = self.mrs.pair_mut(id, other) {
            swap(&mut a.pages, &mut b.pages);
            (a.kind, b.kind) = (b.kind, a.kind);
            (a.start, b.start) = (b.start, a.start);
            (a.length, b.length) = (b.length, a.length);
            (a.page_limit, b.page_limit) = (b.page_limit, a.page_limit);
            b.end_windows();
        }
    }

    /// The rights among `flags`. Bits that mean nothing to this driver's device are hints.
    pub(crate) fn known_rights(&self, flags: Access) -> Access {
        match self.features.contains(Features::FLUSH) {
            true => flags & Access::all(),
            false => flags & (Access::all() - Access::FLUSH_GLOBAL - Access::FLUSH_PERSISTENT),
        }
    }

    /// The MR whose key is `key` but for the tag.
    pub fn named_by(&self, key: u32) -> Option<MrId> {
        self.keys.find(key >> TAG_BITS)
    }

    #[inline(always)]
    pub(crate) fn mr_with_key(&self, key: u32) -> Option<&Mr> {
        let with_key = |id| self.mrs.get(id).filter(|mr| mr.key == key);
        self.latest_mr.get().and_then(with_key).or_else(|| {
            self.latest_mr.set(self.keys.find(key >> TAG_BITS));
            with_key(self.latest_mr.get()?)
        })
    }

    /// The bytes that `sge` names, if its key is live in `pd`, covers them and grants `access`.
    #[inline]
    pub(crate) fn region(&self, pd: PdId, sge: &Sge, access: Access) -> Option<Region<'_>> {
        let mr = self.mr_with_key(sge.lkey).filter(|mr| mr.is_valid)?;
        let len = u64::from(sge.length);
        let within = mr.offset_of(pd, sge.addr, len, access)?;
        Some(Region {
            pages: Some(&mr.pages),
            offset: mr.start % PAGE_SIZE + within,
            len,
        })
    }

    /// The MR that `sge` lies in, after the same checks.
    #[inline]
    pub fn mr_of(&self, pd: PdId, sge: &Sge, access: Access) -> Option<MrId> {
        self.region(pd, sge, access)?;
        self.latest_mr.get()
    }

    pub(crate) fn fast_register(
        &mut self,
        qp: QpId,
        request: &FastRegisterOperands,
    ) -> Checked<()> {
        let (pd, is_on_adapter) = (self.qps[qp].pd, self.qps[qp].is_on_adapter);
        let id = self.fast_register_from(pd, request, |list, ram| {
            list.reload(ram, request.pl_pdir_dma, request.page_list_len.into())
        })?;
        self.mrs[id].is_on_adapter = is_on_adapter;
        Ok(())
    }

    /// The same, with the pages that `load` lists.
    pub(crate) fn fast_register_from(
        &mut self,
        pd: PdId,
        request: &FastRegisterOperands,
        load: impl FnOnce(&mut PageList, &GuestRam) -> pvrdma_ring::Result<()>,
    ) -> Checked<MrId> {
        let id = self.fast_mr(pd, request.rkey).ok_or(Status::MEMORY_BIND)?;
        let access = self.known_rights(request.access_flags);
        let mr = &mut self.mrs[id];
        let needed = Mr::pages_spanned(request.iova_start, request.length.into());
        // A peer may still be using a valid MR, which must be invalidated first.
        if mr.is_valid
            || !Mr::is_plain(request.access_flags)
            || !Mr::is_coherent(request.access_flags)
            || access.contains(Access::FLUSH_PERSISTENT)
            || request.page_shift != PAGE_SIZE.ilog2()
            || u64::from(request.page_list_len) > mr.page_limit
            || needed.is_none_or(|needed| needed > request.page_list_len.into())
        {
            return Err(Status::MEMORY_BIND);
        }
        let Pages::Listed(list) = &mut mr.pages else {
            return Err(Status::MEMORY_BIND);
        };
        load(list, &self.ram).map_err(|_| Status::MEMORY_BIND)?;
        (mr.key, mr.access) = (request.rkey, access);
        (mr.start, mr.length) = (request.iova_start, request.length.into());
        mr.is_valid = true;
        Ok(id)
    }

    fn fast_mr(&self, pd: PdId, key: u32) -> Option<MrId> {
        let is_fast = |mr: &Mr| mr.kind == MrKind::FAST && mr.pd == pd;
        (self.keys.find(key >> TAG_BITS)).filter(|&id| is_fast(&self.mrs[id]))
    }

    /// What `key` can invalidate: a fast MR or a window of type 2, and only from within its PD.
    pub(crate) fn invalidatable(&self, qp: &Qp, key: u32) -> Option<MrId> {
        let id = self.named_by(key)?;
        let mr = &self.mrs[id];
        let is_in_use = mr.is_valid || matches!(mr.pages, Pages::Window(Some(_)));
        let is_its_key = mr.key == key && (qp.is_on_adapter || !mr.is_on_adapter);
        let answers = mr.pd == qp.pd && (is_its_key || !is_in_use);
        (answers && matches!(mr.kind, MrKind::FAST | MrKind::WINDOW_2)).then_some(id)
    }

    /// A peer has had the adapter invalidate `key`. False if it had no right to.
    pub fn invalidate_for_peer(&mut self, qp: QpId, key: u32) -> bool {
        let found = self.invalidatable(&self.qps[qp], key);
        if let Some(id) = found {
            self.invalidate(id);
            self.save_invalidation(id);
        }
        found.is_some()
    }

    pub(crate) fn invalidate(&mut self, id: MrId) {
        self.await_copies();
        self.mrs[id].is_valid = false;
        if self.mrs[id].is_window() {
            self.set_binding(id, None);
        }
    }
}
