//! Choices made from a fuzzer's bytes. Once those run out, they are zeros.

use zerocopy::{FromBytes, IntoBytes};

const EDGES: [u32; 12] = [
    0,
    1,
    2,
    3,
    17,
    255,
    512,
    4095,
    4096,
    1 << 24,
    1 << 31,
    u32::MAX,
];

pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let (taken, rest) = self.0.split_at(most.min(self.0.len()));
        self.0 = rest;
        taken
    }

    pub fn any<T: FromBytes + IntoBytes>(&mut self) -> T {
        let (mut value, bytes) = (T::new_zeroed(), self.bytes(size_of::<T>()));
        value.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
        value
    }

    pub fn below(&mut self, bound: usize) -> usize {
        match bound {
            ..=256 => usize::from(self.any::<u8>()) % bound,
            _ => usize::from(self.any::<u16>()) % bound,
        }
    }

    /// False on zeros.
    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 1
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Mostly the last, so that one step tends to build on another.
    pub fn pick_if_any<T: Copy>(&mut self, choices: &[T]) -> Option<T> {
        let index = self.below(4 * choices.len().max(1));
        let index = index.saturating_sub(3 * choices.len());
        choices.iter().rev().nth(index).copied()
    }

    /// A value near `old`, at an edge, or anywhere.
    pub fn instead_of(&mut self, old: u32) -> u32 {
        match self.below(4) {
            0 => self.pick(&EDGES),
            1 => old.wrapping_add_signed(self.any::<i8>().into()),
            2 => old ^ 1 << self.below(32),
            _ => self.any(),
        }
    }

    /// For what takes several valid steps to have any effect.
    pub fn rarely_spoil<T: FromBytes + IntoBytes + ?Sized>(&mut self, value: &mut T) {
        if self.one_in(6) {
            self.spoil(value);
        }
    }

    /// Now and then changes some words of a valid value. Wholly random ones never get far.
    pub fn spoil<T: FromBytes + IntoBytes + ?Sized>(&mut self, value: &mut T) {
        while size_of_val(value) >= 4 && self.one_in(5) {
            self.spoil_one(value.as_mut_bytes());
        }
    }

    /// Now and then puts other characters in the place of a few.
    pub fn spoil_text(&mut self, text: String) -> String {
        if !self.one_in(12) {
            return text;
        }
        let mut bytes = text.into_bytes();
        let start = self.below(bytes.len() + 1);
        let (end, len) = (bytes.len().min(start + self.below(4)), self.below(6));
        bytes.splice(start..end, self.bytes(len).iter().copied());
        String::from_utf8_lossy(&bytes).into()
    }

    /// `bytes` has a word at least.
    pub fn spoil_one(&mut self, bytes: &mut [u8]) {
        let (words, _) = bytes.as_chunks_mut::<4>();
        let word = &mut words[self.below(words.len())];
        *word = self.instead_of(u32::from_ne_bytes(*word)).to_ne_bytes();
    }
}
