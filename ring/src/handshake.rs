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
