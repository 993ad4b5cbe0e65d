//! Memory regions, and the check that every key goes through.

use pvrdma_ring::abi::command::MrKind;
use pvrdma_ring::abi::{Access, FastRegisterOperands, PAGE_SIZE, Sge, Status};
use pvrdma_ring::{GuestRam, PageList, Span};

use super::Objects;
use crate::work::Checked;

/// A key is a name followed by a tag of this many bits, which kernel users vary.
const TAG_BITS: u32 = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    FromGuest,
    ToGuest,
}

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
    /// How many pages `length` bytes at `start` touch, unless they run past the address space.
    pub fn pages_spanned(start: u64, length: u64) -> Option<u64> {
        start.checked_add(length)?;
        Some(match length {
            0 => 0,
            _ => (start % PAGE_SIZE + length).div_ceil(PAGE_SIZE),
        })
    }

    /// Whether the device can address an MR with these flags.
    pub fn is_plain(access: Access) -> bool {
        !access.intersects(Access::ZERO_BASED | Access::ON_DEMAND)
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
    /// Adds `mr` under a new key.
    pub fn add_mr(&mut self, mr: Mr) -> crate::Result<u32> {
        let handle = self.mrs.insert(mr)?;
        let key = self.keys.assign(handle) << TAG_BITS | u32::from(self.keys.tag());
        let mr = &mut self.mrs[handle];
        (mr.lkey, mr.rkey) = (key, key);
        Ok(handle)
    }

    pub fn remove_mr(&mut self, handle: u32) {
        if let Some(mr) = self.mrs.remove(handle) {
            self.keys.release(mr.lkey >> TAG_BITS, handle);
        }
    }

    /// The handle of the MR that has this local key, or the same with another tag.
    #[inline(always)]
    pub(crate) fn mr_handle(&self, key: u32) -> Option<u32> {
        self.keys.find(key >> TAG_BITS)
    }

    /// The bytes that `sge` names, if its key is live in `pd`, covers them and grants `access`.
    #[inline]
    pub fn region(&self, pd: u32, sge: &Sge, access: Access) -> Option<Region<'_>> {
        let mr = self.mrs.get(self.mr_handle(sge.lkey)?)?;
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
        let handle = self.fast_mr(pd, request.rkey).ok_or(Status::MEMORY_BIND)?;
        let mr = &mut self.mrs[handle];
        let needed = Mr::pages_spanned(request.iova_start, request.length.into());
        // A peer may still be using a valid MR, which must be invalidated first.
        if mr.valid
            || !Mr::is_plain(request.access_flags)
            || request.page_shift != PAGE_SIZE.ilog2()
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
        mr.access = request.access_flags & Access::all();
        mr.valid = true;
        Ok(())
    }

    fn fast_mr(&self, pd: u32, key: u32) -> Option<u32> {
        let is_fast = |mr: &Mr| mr.kind == MrKind::FAST && mr.pd == pd;
        self.mr_handle(key)
            .filter(|&handle| is_fast(&self.mrs[handle]))
    }

    /// The handle of the MR that `key` can invalidate: a fast one, and only from within its PD.
    pub fn invalidatable(&self, pd: u32, key: u32) -> Option<u32> {
        let answers = |mr: &Mr| mr.rkey == key || !mr.valid;
        self.fast_mr(pd, key)
            .filter(|&handle| answers(&self.mrs[handle]))
    }

    pub fn invalidate(&mut self, pd: u32, key: u32) -> Checked<()> {
        let handle = self.invalidatable(pd, key).ok_or(Status::MEMORY_BIND)?;
        self.mrs[handle].valid = false;
        Ok(())
    }

    /// Copies between `bytes` and the start of a scatter list. `None` if a key is bad or it is
    /// short. It serves headers and management datagrams, never a program's payload.
    pub(crate) fn copy(
        &self,
        (pd, sges): (u32, &[Sge]),
        bytes: &mut [u8],
        direction: Direction,
    ) -> Option<()> {
        let mut access = Access::empty();
        access.set(Access::LOCAL_WRITE, direction == Direction::ToGuest);
        let mut rest = Span::from(bytes);
        let mut sges = sges.iter().filter(|sge| sge.length > 0);
        while !rest.is_empty() {
            let mut region = self.region(pd, sges.next()?, access)?;
            while region.remaining() > 0 && !rest.is_empty() {
                let span = region.next_span(&self.ram, rest.len() as u64)?;
                rest = rest.after(match direction {
                    Direction::FromGuest => rest.copy_from(span),
                    Direction::ToGuest => span.copy_from(rest),
                });
            }
        }
        Some(())
    }
}
