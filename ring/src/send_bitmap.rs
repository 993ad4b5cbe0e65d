//! The page in which a process marks the send queues that it has posted to.
//!
//! The device watches this one page in place of many queues. Each step on either side stores,
//! fences, then loads what the other side stores, as in [`crate::handshake`].

use std::sync::atomic::AtomicU32;

use crate::abi::PAGE_SIZE;
use crate::abi::extension::{SEND_BITMAP_BITS, word};
use crate::handshake::{WakeRequest, Word};
use crate::{GuestRam, Result};

const BITS: u32 = u32::BITS;
const LEAVES: usize = (SEND_BITMAP_BITS / BITS) as usize;
const SUMMARIES: usize = LEAVES / BITS as usize;

/// A bit for each QP in `leaves`, and a bit for each of those words in `summary`.
pub struct SendBitmap<'a, W> {
    pub wake: &'a W,
    pub summary: &'a [W],
    pub leaves: &'a [W],
}

impl<'a> SendBitmap<'a, AtomicU32> {
    #[inline]
    pub fn at(ram: &'a GuestRam, page: u64) -> Result<Self> {
        let words = ram.span_mut(page, PAGE_SIZE)?.words()?;
        let from = |offset: u64| &words[offset as usize / size_of::<u32>()..];
        Ok(Self {
            wake: &from(word::BITMAP_WAKE)[0],
            summary: &from(word::BITMAP_SUMMARY)[..SUMMARIES],
            leaves: &from(word::BITMAP_LEAVES)[..LEAVES],
        })
    }
}

#[cfg(feature = "guest")]
impl<W: Word> SendBitmap<'_, W> {
    /// The guest's part, after a post and its fence. It then treats `wake` as the queue's wake word.
    #[inline]
    pub fn mark(&self, qp_handle: u32) {
        let bit = qp_handle % SEND_BITMAP_BITS;
        for (words, bit) in [(self.leaves, bit), (self.summary, bit / BITS)] {
            let (word, mask) = (&words[(bit / BITS) as usize], 1 << (bit % BITS));
            // A bit that is still set leaves its cache line shared.
            if word.get() & mask == 0 {
                word.set_bits(mask);
                W::full_fence();
            }
        }
    }
}

/// The device's record of a send bitmap.
#[derive(Clone, Debug, Default)]
pub struct BitmapReader {
    pub wake: WakeRequest,
    /// The leaves that the summary has named, and that are yet to be taken.
    named: [u32; SUMMARIES],
}

impl BitmapReader {
    /// Clears one word of marks, and returns their numbers. Each word gets its turn before any
    /// comes again. None if nothing is marked.
    #[inline]
    pub fn take<W: Word>(
        &mut self,
        bitmap: &SendBitmap<'_, W>,
    ) -> Option<impl Iterator<Item = u32> + use<W>> {
        if self.named == [0; SUMMARIES] {
            if !Self::is_marked(bitmap) {
                return None;
            }
            for (named, word) in self.named.iter_mut().zip(bitmap.summary) {
                if word.get() != 0 {
                    *named = word.take();
                }
            }
            W::full_fence();
        }
        let (index, named) = (0..).zip(&mut self.named).find(|(_, bits)| **bits != 0)?;
        let leaf = index * BITS + take_lowest(named)?;
        let mut marks = bitmap.leaves[leaf as usize].take();
        W::full_fence();
        Some(std::iter::from_fn(move || {
            Some(leaf * BITS + take_lowest(&mut marks)?)
        }))
    }

    /// Asks for a doorbell. False, with the request withdrawn, if there are marks to take first.
    pub fn try_to_sleep<W: Word>(&mut self, bitmap: &SendBitmap<'_, W>) -> bool {
        self.wake.ask(bitmap.wake);
        let may_sleep = self.named == [0; SUMMARIES] && !Self::is_marked(bitmap);
        if !may_sleep {
            self.wake.withdraw(bitmap.wake);
        }
        may_sleep
    }

    #[inline]
    fn is_marked<W: Word>(bitmap: &SendBitmap<'_, W>) -> bool {
        bitmap.summary.iter().fold(0, |all, word| all | word.get()) != 0
    }
}

#[inline]
fn take_lowest(bits: &mut u32) -> Option<u32> {
    let lowest = (*bits != 0).then(|| bits.trailing_zeros())?;
    *bits &= *bits - 1;
    Some(lowest)
}
