//! What one work queue may complete next.

use std::collections::VecDeque;

use pvrdma_driver::abi::{Cqe, Status};

/// Every signalled request completes once and in order, and after an error only flushes follow.
#[derive(Debug, Default)]
pub struct QueueModel {
    /// The id of each request that may still complete, and whether it must.
    pending: VecDeque<(u64, bool)>,
    failed: bool,
}

impl QueueModel {
    pub fn post(&mut self, id: u64, signalled: bool) {
        self.pending.push_back((id, signalled));
    }

    pub fn complete(&mut self, cqe: &Cqe) {
        let succeeded = cqe.status == Status::SUCCESS;
        assert!(
            !self.failed || cqe.status == Status::FLUSHED,
            "no flush after an error: {cqe:?}"
        );
        loop {
            let (id, signalled) = self
                .pending
                .pop_front()
                .unwrap_or_else(|| panic!("not pending: {cqe:?}"));
            if id == cqe.wr_id {
                assert!(signalled || !succeeded, "unsignalled: {cqe:?}");
                break;
            }
            assert!(
                !signalled && !self.failed,
                "request {id} was passed over: {cqe:?}"
            );
        }
        self.failed |= !succeeded;
    }

    pub fn len(&self) -> usize {
        self.pending.len()
    }

    pub fn owes_completions(&self) -> bool {
        self.pending.iter().any(|&(_, signalled)| signalled)
    }

    pub fn has_failed(&self) -> bool {
        self.failed
    }
}
