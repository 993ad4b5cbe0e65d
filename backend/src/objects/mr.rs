//! Memory regions, and the check that every key goes through.

use pvrdma_ring::abi::command::MrKind;
use pvrdma_ring::abi::{Access, FastRegisterOperands, PAGE_SIZE, Sge, Status};
use pvrdma_ring::{GuestRam, PageList, Span};

use super::Objects;
use crate::work::Checked;

#[derive(Debug)]
pub struct Mr {
    pub pd: u32,
    pub kind: MrKind,
    pub access: Access,
    pub lkey: u32,
    pub rkey: u32,
    pub start: u64,
    pub length: u64,
    pub pages: PageList,
    /// The most pages that it can ever list.
    pub page_limit: u32,
    /// False only for a fast MR that is not registered now.
    pub valid: bool,
}

impl Mr {
    /// The device's own keys are the handle and a tag, which kernel users vary.
    pub fn key(handle: u32, tag: u8) -> u32 {
        handle << 8 | u32::from(tag)
    }

    #[inline]
    pub(crate) fn handle_of(key: u32) -> u32 {
        key >> 8
    }

    /// How many pages `length` bytes at `start` touch, unless they run past the address space.
    pub fn pages_spanned(start: u64, length: u64) -> Option<u64> {
        start.checked_add(length)?;
        Some((start % PAGE_SIZE + length).div_ceil(PAGE_SIZE))
    }

    /// Adapters refuse rights that let a peer write where the owner may not.
    pub fn is_coherent(access: Access) -> bool {
        access.contains(Access::LOCAL_WRITE)
            || !access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
    }
}

/// Bytes of one MR that a key was found to give access to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Region<'a> {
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
    pub fn next_span<'r>(&mut self, ram: &'r GuestRam, limit: u64) -> Option<Span<'r>> {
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
    /// The bytes that `sge` names, if its key is live in `pd`, covers them and grants `access`.
    #[inline]
    pub fn region(&self, pd: u32, sge: &Sge, access: Access) -> Option<Region<'_>> {
        let mr = self.mrs.get(Mr::handle_of(sge.lkey))?;
        if mr.lkey != sge.lkey || mr.pd != pd || !mr.valid || !mr.access.contains(access) {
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

    pub fn fast_register(&mut self, pd: u32, request: &FastRegisterOperands) -> Checked<()> {
        let mr = self
            .mrs
            .get_mut(Mr::handle_of(request.rkey))
            .filter(|mr| mr.kind == MrKind::FAST && mr.pd == pd)
            .ok_or(Status::MEMORY_BIND)?;
        mr.valid = false;
        let needed = Mr::pages_spanned(request.iova_start, request.length.into());
        if request.page_shift != PAGE_SIZE.ilog2()
            || request.page_list_len > mr.page_limit
            || needed.is_none_or(|needed| needed > request.page_list_len.into())
            || !Mr::is_coherent(request.access_flags)
        {
            return Err(Status::MEMORY_BIND);
        }
        mr.pages
            .reload(&self.ram, request.pl_pdir_dma, request.page_list_len.into())
            .map_err(|_| Status::MEMORY_BIND)?;
        (mr.lkey, mr.rkey) = (request.rkey, request.rkey);
        (mr.start, mr.length) = (request.iova_start, request.length.into());
        mr.access = request.access_flags;
        mr.valid = true;
        Ok(())
    }

    /// Only a fast MR can be invalidated, and only from within its PD.
    pub fn can_invalidate(&self, pd: u32, key: u32) -> bool {
        self.mrs.get(Mr::handle_of(key)).is_some_and(|mr| {
            mr.kind == MrKind::FAST && mr.pd == pd && (mr.rkey == key || !mr.valid)
        })
    }

    pub fn invalidate(&mut self, pd: u32, key: u32) -> Checked<()> {
        if !self.can_invalidate(pd, key) {
            return Err(Status::MEMORY_BIND);
        }
        self.mrs[Mr::handle_of(key)].valid = false;
        Ok(())
    }
}
