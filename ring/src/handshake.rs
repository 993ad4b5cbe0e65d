//! The device's half of the two handshakes that keep wake-ups rare without losing one.
//!
//! In both, each side stores, fences, then loads what the other stored, so at least one of them
//! sees the other. They are generic over the word so that a model checker runs this very code.

use std::sync::atomic::{AtomicU32, Ordering, fence};

use crate::abi::extension::ARM_SOLICITED_ONLY;

/// A word that guest and device share.
pub trait Word {
    /// Loads with acquire ordering.
    fn get(&self) -> u32;
    /// Stores with release ordering.
    fn set(&self, value: u32);
    /// Sets the bits of `mask` in one step, with release ordering.
    fn set_bits(&self, mask: u32);
    /// Loads and clears in one step, with acquire ordering.
    fn take(&self) -> u32;
    /// Orders earlier stores before later loads.
    fn full_fence();
}

impl Word for AtomicU32 {
    #[inline]
    fn get(&self) -> u32 {
        self.load(Ordering::Acquire)
    }

    #[inline]
    fn set(&self, value: u32) {
        self.store(value, Ordering::Release);
    }

    #[inline]
    fn set_bits(&self, mask: u32) {
        self.fetch_or(mask, Ordering::Release);
    }

    #[inline]
    fn take(&self) -> u32 {
        self.swap(0, Ordering::Acquire)
    }

    #[inline]
    fn full_fence() {
        fence(Ordering::SeqCst);
    }
}

/// The device's record of a wake word.
#[derive(Clone, Copy, Debug, Default)]
pub struct WakeRequest {
    token: u32,
    asking: bool,
}

impl WakeRequest {
    /// Asks for one doorbell. The caller must then look at the queue once more.
    #[inline]
    pub fn ask<W: Word>(&mut self, word: &W) {
        self.token = self.token.checked_add(1).unwrap_or(1);
        self.asking = true;
        word.set(self.token);
        W::full_fence();
    }

    /// For a word that an earlier device has used. A guest rings once for each token, so `token`
    /// must be far from all that it has had.
    pub fn continue_from(&mut self, token: u32) {
        self.token = token;
    }

    /// Tells the guest that no doorbell is needed.
    #[inline]
    pub fn withdraw<W: Word>(&mut self, word: &W) {
        if std::mem::take(&mut self.asking) {
            word.set(0);
        }
    }

    #[inline]
    pub fn is_asking(&self) -> bool {
        self.asking
    }
}

/// The device's record of a CQ's arm words.
#[derive(Clone, Copy, Debug, Default)]
pub struct ArmWatch {
    fired: u32,
}

impl ArmWatch {
    /// Goes on from what an earlier device has left in the word.
    pub fn resume<W: Word>(&mut self, fired: &W) {
        self.fired = fired.get();
    }

    /// Called after publishing CQEs, some of them `solicited` or none. True if an event is due.
    #[inline]
    pub fn fire<W: Word>(&mut self, arm: &W, fired: &W, solicited: bool) -> bool {
        W::full_fence();
        let request = arm.get();
        if request == self.fired || (request & ARM_SOLICITED_ONLY != 0 && !solicited) {
            return false;
        }
        self.fired = request;
        fired.set(request);
        true
    }
}
