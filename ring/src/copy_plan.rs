//! A copy between two guests that is looked up now and carried out later, by any thread.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use crate::{GuestRam, Span, SpanMut, StreamingStores};

/// Longer pieces are cut, so that threads can share them.
const LONGEST_PIECE: u64 = 64 << 10;

/// Keeps the count of references out of the cache lines that copies read.
#[derive(Debug, Default)]
#[repr(align(128))]
struct Aligned(GuestRam);

/// A memory map that knows whether any [`CopyPlan`] still uses it.
#[derive(Debug, Default)]
pub struct PinnableRam(Arc<Aligned>);

impl PinnableRam {
    pub fn new(ram: GuestRam) -> Self {
        Self(Arc::new(Aligned(ram)))
    }

    /// Unless this holds, the stores of all earlier plans are visible.
    #[inline]
    pub fn is_pinned(&self) -> bool {
        let is_pinned = Arc::strong_count(&self.0) > 1;
        fence(Ordering::Acquire);
        is_pinned
    }
}

/// How a piece is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stores {
    Cached,
    /// See [`StreamingStores`].
    Streamed,
    /// Whoever sees its last byte also sees all earlier pieces.
    LastByteLast,
}

/// Between two guest addresses.
#[derive(Clone, Copy, Debug)]
struct Piece {
    from: u64,
    to: u64,
    len: u64,
    stores: Stores,
}

#[derive(Debug, Default)]
pub struct CopyPlan {
    /// The source's RAM and the target's.
    pins: Option<[Arc<Aligned>; 2]>,
    pieces: Vec<Piece>,
    bytes: u64,
}

impl CopyPlan {
    /// Pins both memory maps until [`Self::clear`].
    pub fn begin(&mut self, source: &PinnableRam, target: &PinnableRam) {
        self.clear();
        self.pins = Some([source.0.clone(), target.0.clone()]);
    }

    /// Adds a copy between two spans of one length, which lie in the pinned maps.
    #[inline]
    pub fn push(&mut self, source: Span<'_>, target: &SpanMut<'_>, stores: Stores) {
        let addresses = (self.pins.as_ref())
            .and_then(|[from, to]| Some((from.0.address_of(&source)?, to.0.address_of(target)?)));
        let (from, to) = addresses.expect("the spans lie in the pinned maps");
        let len = source.len() as u64;
        let piece = |at| Piece {
            from: from + at,
            to: to + at,
            len: LONGEST_PIECE.min(len - at),
            stores,
        };
        (self.pieces).extend((0..len).step_by(LONGEST_PIECE as usize).map(piece));
        self.bytes += len;
    }

    /// Whether its shares can go in any order, and at once.
    pub fn is_divisible(&self) -> bool {
        (self.pieces.iter()).all(|piece| piece.stores != Stores::LastByteLast)
    }

    #[inline]
    pub fn is_begun(&self) -> bool {
        self.pins.is_some()
    }

    #[inline]
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Carries out share number `index` of `count`. See [`Self::is_divisible`].
    pub fn run_share(&self, index: usize, count: usize) {
        let Some([source, target]) = &self.pins else {
            return;
        };
        let bound = |index| index * self.pieces.len() / count;
        let mut streaming = None;
        for piece in &self.pieces[bound(index)..bound(index + 1)] {
            let spans = (source.0.span(piece.from, piece.len))
                .and_then(|from| Ok((from, target.0.span_mut(piece.to, piece.len)?)));
            let (from, mut to) = spans.expect("a pinned map does not change");
            match piece.stores {
                Stores::Cached => to.copy_piece(from),
                Stores::Streamed => {
                    (streaming.get_or_insert_with(StreamingStores::default)).copy(from, &mut to)
                }
                Stores::LastByteLast => {
                    drop(streaming.take());
                    to.copy_last_byte_last(from)
                }
            };
        }
    }

    /// Carries out all of it, and clears it.
    pub fn run(&mut self) {
        self.run_share(0, 1);
        self.clear();
    }

    #[inline]
    pub fn clear(&mut self) {
        self.pieces.clear();
        (self.pins, self.bytes) = (None, 0);
    }
}
