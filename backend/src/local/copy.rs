//! The one copy, between two scatter lists.

use pvrdma_ring::Span;
use pvrdma_ring::abi::{Access, Sge};

use crate::Objects;
use crate::objects::Region;

/// Which end of a copy named memory that it may not use, or that left guest RAM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    Source,
    Target,
}

/// A scatter list with the rights under which it is used.
#[derive(Clone, Copy)]
pub(super) struct Buffer<'a> {
    pub objects: &'a Objects,
    pub pd: u32,
    pub access: Access,
    pub sges: &'a [Sge],
}

impl<'a> Buffer<'a> {
    /// Whether every key is good that the first `bytes` need. An empty SGE needs none.
    #[inline]
    pub fn permits(&self, mut bytes: u64) -> bool {
        self.sges.iter().all(|sge| {
            let unused = bytes == 0 || sge.length == 0;
            bytes = bytes.saturating_sub(sge.length.into());
            unused || self.objects.region(self.pd, sge, self.access).is_some()
        })
    }

    #[inline]
    pub fn at(self, offset: u64) -> Cursor<'a> {
        Cursor::Registered {
            rest: self,
            skip: offset,
            region: Region::default(),
        }
    }
}

/// A place in the bytes at one end of a copy.
pub(super) enum Cursor<'a> {
    Registered {
        /// The SGEs after the current one.
        rest: Buffer<'a>,
        skip: u64,
        region: Region<'a>,
    },
    Plain(Option<Span<'a>>),
}

impl<'a> From<Span<'a>> for Cursor<'a> {
    #[inline]
    fn from(span: Span<'a>) -> Self {
        Self::Plain(Some(span))
    }
}

impl<'a> Cursor<'a> {
    /// The next adjacent bytes: at least one, at most `limit`.
    #[inline(always)]
    pub fn next_span(&mut self, limit: u64) -> Option<Span<'a>> {
        match self {
            Self::Plain(span) => {
                let span = span.take().filter(|span| !span.is_empty())?;
                span.part(0, span.len().min(limit as usize)).ok()
            }
            Self::Registered { rest, skip, region } => {
                while region.remaining() == 0 {
                    let sge = rest.sges.split_off_first()?;
                    if *skip >= sge.length.into() {
                        *skip -= u64::from(sge.length);
                    } else {
                        *region = rest.objects.region(rest.pd, sge, rest.access)?;
                        region.skip(std::mem::take(skip));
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
    mut source: Cursor<'_>,
    mut target: Cursor<'_>,
    bytes: u64,
    ends_message: bool,
) -> Result<(), Fault> {
    let mut left = bytes;
    let (mut from, mut to) = (Span::EMPTY, Span::EMPTY);
    // Copying stays a piece behind, so that its first lines arrive while the next is looked up.
    let (mut found_from, mut found_to) = (Span::EMPTY, Span::EMPTY);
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
        (found_from, found_to) = (from, to);
        let length = from.len().min(to.len());
        (from, to) = (from.after(length), to.after(length));
        left -= length as u64;
    }
    if ends_message {
        found_to.copy_last_byte_last(found_from);
    } else {
        found_to.copy_piece(found_from);
    }
    Ok(())
}
