//! The one copy, between two scatter lists.

use std::cell::Cell;

use pvrdma_ring::abi::{Access, Sge};
use pvrdma_ring::{Readable, Span, SpanKind, SpanMut, Writable};

use crate::objects::{Objects, PdId, Region};

/// Which end of a copy named memory that it may not use, or that left guest RAM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    Source,
    Target,
}

/// The requester's side of a message: what is sent, or where the result of a read goes.
#[derive(Clone, Copy)]
pub enum Payload<'a> {
    /// The bytes of the request's slice, in the daemon's own memory.
    Bytes(&'a [u8]),
    /// Room there for a slice of a read.
    Room(&'a [Cell<u8>]),
    /// A guest's registered memory. Without an `owner`, that guest is the responder's own.
    Registered {
        owner: Option<&'a Objects>,
        pd: PdId,
        sges: &'a [Sge],
    },
}

impl<'a> Payload<'a> {
    #[inline(always)]
    pub(super) fn source(self, responder: &'a Objects, offset: u32) -> Cursor<'a, Readable> {
        match self {
            Self::Bytes(bytes) => Span::from(bytes).into(),
            Self::Room(_) => Span::EMPTY.into(),
            Self::Registered { owner, pd, sges } => {
                (owner.unwrap_or(responder).buffer(pd, sges, Access::empty())).at(offset)
            }
        }
    }

    #[inline(always)]
    pub(super) fn target(self, responder: &'a Objects, offset: u32) -> Cursor<'a, Writable> {
        match self {
            Self::Bytes(_) => Span::EMPTY.into(),
            Self::Room(room) => SpanMut::from(room).into(),
            Self::Registered { owner, pd, sges } => {
                (owner
                    .unwrap_or(responder)
                    .buffer(pd, sges, Access::LOCAL_WRITE))
                .at(offset)
            }
        }
    }

    /// Whether a copy that was just made may have met blank pages in place of the requester's.
    #[inline]
    pub(super) fn is_lost(self) -> bool {
        matches!(self, Self::Registered { owner: Some(owner), .. } if owner.ram.is_lost())
    }
}

/// A scatter list with the rights under which it is used.
#[derive(Clone, Copy)]
pub(super) struct Buffer<'a> {
    objects: &'a Objects,
    pd: PdId,
    access: Access,
    sges: &'a [Sge],
}

impl Objects {
    #[inline]
    pub(super) fn buffer<'a>(&'a self, pd: PdId, sges: &'a [Sge], access: Access) -> Buffer<'a> {
        let objects = self;
        Buffer {
            objects,
            pd,
            access,
            sges,
        }
    }

    /// Fills `bytes` from the start of a payload of this guest. False if that cannot be done.
    pub fn read_payload(&self, payload: Payload<'_>, bytes: &mut [u8]) -> bool {
        self.read_payload_at(payload, 0, bytes)
    }

    pub(super) fn read_payload_at(
        &self,
        payload: Payload<'_>,
        offset: u32,
        bytes: &mut [u8],
    ) -> bool {
        let (len, target) = (bytes.len() as u32, SpanMut::from(bytes).into());
        copy(payload.source(self, offset), target, len, false).is_ok() && !self.ram.is_lost()
    }

    /// Stores `bytes` at the start of a payload of this guest. False if that cannot be done.
    pub fn write_payload(&self, payload: Payload<'_>, bytes: &[u8]) -> bool {
        self.write_payload_at(payload, 0, bytes)
    }

    pub(super) fn write_payload_at(&self, payload: Payload<'_>, offset: u32, bytes: &[u8]) -> bool {
        let (len, source) = (bytes.len() as u32, Span::from(bytes).into());
        copy(source, payload.target(self, offset), len, true).is_ok() && !self.ram.is_lost()
    }
}

impl<'a> Buffer<'a> {
    /// Whether every key is good that the first `bytes` need. An empty SGE needs none.
    #[inline]
    pub fn permits(&self, mut bytes: u32) -> bool {
        self.sges.iter().all(|sge| {
            let unused = bytes == 0 || sge.length == 0;
            bytes = bytes.saturating_sub(sge.length);
            unused || self.objects.region(self.pd, sge, self.access).is_some()
        })
    }

    #[inline]
    pub fn at<K>(self, offset: u32) -> Cursor<'a, K> {
        Cursor::Registered {
            rest: self,
            skip: offset,
            region: Region::default(),
        }
    }
}

/// A place in the bytes at one end of a copy.
pub(super) enum Cursor<'a, K> {
    Registered {
        /// The SGEs after the current one.
        rest: Buffer<'a>,
        skip: u32,
        region: Region<'a>,
    },
    Plain(Span<'a, K>),
}

impl<'a, K> From<Span<'a, K>> for Cursor<'a, K> {
    #[inline]
    fn from(span: Span<'a, K>) -> Self {
        Self::Plain(span)
    }
}

impl<'a, K: SpanKind> Cursor<'a, K> {
    /// Of a cursor that has not moved yet.
    #[inline]
    pub fn first_sge(&self) -> Option<&'a Sge> {
        match self {
            Self::Registered { rest, .. } => rest.sges.first(),
            Self::Plain(_) => None,
        }
    }

    /// The next adjacent bytes: at least one, at most `limit`.
    #[inline(always)]
    pub fn next_span(&mut self, limit: u64) -> Option<Span<'a, K>> {
        match self {
            Self::Plain(span) => {
                let (first, _) = std::mem::replace(span, Span::EMPTY).split_at(limit as usize);
                (!first.is_empty()).then_some(first)
            }
            Self::Registered { rest, skip, region } => {
                while region.remaining() == 0 {
                    let sge = rest.sges.split_off_first()?;
                    if *skip >= sge.length {
                        *skip -= sge.length;
                    } else {
                        *region = rest.objects.region(rest.pd, sge, rest.access)?;
                        region.skip(std::mem::take(skip).into());
                    }
                }
                region.next_span(&rest.objects.ram, limit)
            }
        }
    }
}

/// Copies `bytes`. Where they end a message, its last byte is stored last: programs poll on it.
#[inline(always)]
pub(super) fn copy(
    mut source: Cursor<'_, Readable>,
    mut target: Cursor<'_, Writable>,
    bytes: u32,
    ends_message: bool,
) -> Result<(), Fault> {
    let mut left = u64::from(bytes);
    let (mut from, mut to) = (Span::EMPTY, SpanMut::EMPTY);
    // Copying stays a piece behind, so that its first lines arrive while the next is looked up.
    let (mut found_from, mut found_to) = (Span::EMPTY, SpanMut::EMPTY);
    while left > 0 {
        found_from.prefetch_start();
        found_to.prefetch_start();
        if from.is_empty() {
            from = source.next_span(left).ok_or(Fault::Source)?;
        }
        if to.is_empty() {
            to = target.next_span(left).ok_or(Fault::Target)?;
        }
        if !found_to.is_empty() {
            found_to.copy_piece(found_from);
        }
        let length = from.len().min(to.len());
        ((found_from, from), (found_to, to)) = (from.split_at(length), to.split_at(length));
        left -= length as u64;
    }
    if ends_message {
        found_to.copy_last_byte_last(found_from);
    } else {
        found_to.copy_piece(found_from);
    }
    Ok(())
}

/// Hands `visit` the next `bytes` of both ends, in pieces that are adjacent at both.
#[inline(always)]
pub(super) fn for_each_piece<'s, 't>(
    source: &mut Cursor<'s, Readable>,
    target: &mut Cursor<'t, Writable>,
    bytes: u32,
    mut visit: impl FnMut(Span<'s>, SpanMut<'t>),
) -> Result<(), Fault> {
    let mut left = u64::from(bytes);
    let (mut from, mut to) = (Span::EMPTY, SpanMut::EMPTY);
    while left > 0 {
        if from.is_empty() {
            from = source.next_span(left).ok_or(Fault::Source)?;
        }
        if to.is_empty() {
            to = target.next_span(left).ok_or(Fault::Target)?;
        }
        let length = from.len().min(to.len());
        let (piece_from, piece_to);
        ((piece_from, from), (piece_to, to)) = (from.split_at(length), to.split_at(length));
        visit(piece_from, piece_to);
        left -= length as u64;
    }
    Ok(())
}
