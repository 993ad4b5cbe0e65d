//! Which way of copying an x86 processor is good at. No feature bit tells.

use std::arch::x86_64::{__cpuid, _mm256_loadu_si256, _mm256_storeu_si256};
use std::sync::LazyLock;
use std::sync::atomic::{Ordering, compiler_fence};

const ZEN_5: u32 = 0x1a;

/// Its family, or 0 if the processor is another vendor's.
static AMD_FAMILY: LazyLock<u32> = LazyLock::new(|| {
    let signature = __cpuid(1).eax;
    match &__cpuid(0).ebx.to_le_bytes() {
        b"Auth" => (signature >> 8 & 0xf) + (signature >> 20 & 0xff),
        _ => 0,
    }
});

/// Intel's prefetch within a page, so several pages at once keep more lines under way. That halves
/// the speed of AMD's.
#[inline]
pub fn streams_pages_in_turns() -> bool {
    *AMD_FAMILY == 0
}

#[inline]
pub fn starts_string_copies_at_once() -> bool {
    *AMD_FAMILY >= ZEN_5
}

/// # Safety
///
/// Both must be valid for `len` bytes, and must not overlap.
#[inline(always)]
pub unsafe fn copy_as_string(source: *const u8, target: *mut u8, len: usize) {
    // SAFETY: it touches only those bytes, since Rust keeps the direction flag clear.
    unsafe {
        std::arch::asm!(
            "rep movsb",
            inout("rsi") source => _,
            inout("rdi") target => _,
            inout("rcx") len => _,
            options(nostack, preserves_flags),
        );
    }
}

/// # Safety
///
/// Both must be valid for `len` bytes, which are at least 128, and must not overlap.
#[target_feature(enable = "avx")]
pub unsafe fn copy_by_vectors(source: *const u8, target: *mut u8, len: usize) {
    const STEP: usize = 128;
    let copy_block = |start: usize| {
        let places = [0, 32, 64, 96].map(|offset| start + offset);
        // SAFETY: no block starts after `len - STEP`.
        let vectors = places.map(|at| unsafe { _mm256_loadu_si256(source.add(at).cast()) });
        for (at, vector) in places.into_iter().zip(vectors) {
            // SAFETY: as for the loads.
            unsafe { _mm256_storeu_si256(target.add(at).cast(), vector) };
            // Keeps the stores in ascending order, and the loop from becoming a call of memcpy.
            compiler_fence(Ordering::SeqCst);
        }
    };
    (0..len - STEP).step_by(STEP).for_each(copy_block);
    // The last block may repeat bytes of the one before.
    copy_block(len - STEP);
}
