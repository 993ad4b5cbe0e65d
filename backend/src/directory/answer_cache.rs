//! Remembered answers of a table that is shared between devices, so that senders need not lock it.

use std::collections::HashMap;
use std::hash::Hash;

/// A guest chooses what is looked up, so the answers that are kept have a limit.
const CAPACITY: usize = 4096;

pub(super) struct AnswerCache<Q, A> {
    known: HashMap<Q, A>,
    /// Spares a steady sender the hashing.
    latest: Option<(Q, A)>,
}

impl<Q, A> Default for AnswerCache<Q, A> {
    fn default() -> Self {
        Self {
            known: HashMap::new(),
            latest: None,
        }
    }
}

impl<Q: Copy + Eq + Hash, A: Clone> AnswerCache<Q, A> {
    #[inline]
    pub fn get(&mut self, question: Q, ask: impl FnOnce() -> A) -> &A {
        self.latest.take_if(|(latest, _)| *latest != question);
        let (_, answer) = self.latest.get_or_insert_with(|| {
            if self.known.len() == CAPACITY {
                self.known.clear();
            }
            (
                question,
                self.known.entry(question).or_insert_with(ask).clone(),
            )
        });
        answer
    }

    #[inline]
    pub fn latest(&self) -> Option<&A> {
        self.latest.as_ref().map(|(_, answer)| answer)
    }
}
