//! Copies whose stores go past the caches, straight to memory.

use super::{Span, SpanMut};

/// For targets that are in no cache, whose old bytes a plain store would first have to fetch.
///
/// Such stores are unordered. Other threads see them, before any later store, once this is dropped.
#[derive(Debug, Default)]
pub struct StreamingStores(());

impl StreamingStores {
    /// Like [`SpanMut::copy_piece`].
    #[inline]
    pub fn copy(&mut self, source: Span<'_>, target: &mut SpanMut<'_>) -> usize {
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        {
            let len = target.len.min(source.len);
            let apart = target.start.addr().abs_diff(source.start.addr()) >= len;
            if len >= 1024 && apart && is_x86_feature_detected!("avx") {
                // SAFETY: both are valid for the length, they do not overlap, and AVX is there.
                unsafe { x86::copy(source.start, target.start, len) };
                return len;
            }
        }
        target.copy_piece(source)
    }
}

impl Drop for StreamingStores {
    #[inline]
    fn drop(&mut self) {
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        // SAFETY: every x86-64 processor has this instruction.
        unsafe {
            std::arch::x86_64::_mm_sfence();
        }
    }
}

#[cfg(all(target_arch = "x86_64", not(miri)))]
mod x86 {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch, _mm256_loadu_si256, _mm256_stream_si256};
    use std::ptr::copy_nonoverlapping;

    use crate::ram::{FAULT_AROUND, processor};

    const LINE: usize = 64;
    const PAGE: usize = 4096;
    const BLOCK: usize = 4 * PAGE;
    /// The processor's own prefetching stops at the end of each page.
    const PREFETCH_DISTANCE: usize = PAGE / 2;

    /// # Safety
    ///
    /// Both must be valid for `len` bytes, which are at least a line, and must not overlap.
    #[target_feature(enable = "avx")]
    pub unsafe fn copy(source: *const u8, target: *mut u8, len: usize) {
        let copy_line = |start: usize| {
            // SAFETY: each line lies within `len`, and starts where the target is aligned.
            unsafe {
                let halves = [start, start + LINE / 2];
                let vectors = halves.map(|at| _mm256_loadu_si256(source.add(at).cast()));
                for (at, vector) in halves.into_iter().zip(vectors) {
                    _mm256_stream_si256(target.add(at).cast(), vector);
                }
            }
        };
        if len >= BLOCK {
            for at in (0..len).step_by(FAULT_AROUND).chain([len - 1]) {
                // SAFETY: the offset is below `len`.
                unsafe { target.add(at).read_volatile() };
            }
        }
        let mut done = target.addr().wrapping_neg() % LINE;
        // SAFETY: that is less than a line.
        unsafe { copy_nonoverlapping(source, target, done) };
        while len - done >= BLOCK && processor::streams_pages_in_turns() {
            for within in (done..done + PAGE).step_by(2 * LINE) {
                for start in [0, 1, 2, 3].map(|page| within + page * PAGE) {
                    copy_line(start);
                    copy_line(start + LINE);
                }
            }
            done += BLOCK;
        }
        while len - done >= LINE {
            if len - done > PREFETCH_DISTANCE {
                _mm_prefetch::<_MM_HINT_T0>(source.wrapping_add(done + PREFETCH_DISTANCE).cast());
            }
            copy_line(done);
            done += LINE;
        }
        // SAFETY: this is the rest of `len`.
        unsafe { copy_nonoverlapping(source.add(done), target.add(done), len - done) };
    }
}
