//! The completions that a CQ is owed, and the likely reason that they have not come.
//!
//! They are counted from the rings on demand, which costs the data path nothing and cannot drift.

use std::collections::BTreeSet;
use std::fmt;

use pvrdma_ring::abi::{Gid, QpState};
use pvrdma_ring::{Consumer, Entry, GuestRam, Layout, Result};

use crate::objects::{CqId, Objects, Qp, Receives, SrqId, Stall};

/// The most ring entries to read for one count, whatever the guest has posted.
const READ_BUDGET: usize = 1 << 16;
/// What finding the length of one QP's queues takes.
pub(crate) const READS_PER_QP: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
pub(crate) enum Cause {
    #[display("QP {qp} cannot send: {}", stall.describe(*peer))]
    Stalled { qp: u32, stall: Stall, peer: Gid },
    #[display("QP {qp} is not ready (it is in {state:?})")]
    NotReady { qp: u32, state: QpState },
    #[display("the CQ has overrun or is corrupt")]
    CqBroken,
    #[display("nothing is posted")]
    NothingPosted,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct PendingCompletions {
    /// Receives, and sends that will be signalled.
    pub cqes: u64,
    /// Receives in the SRQs of its QPs, which may complete on another CQ.
    pub srq_receives: u64,
    /// There was too much to count it all.
    pub is_lower_bound: bool,
    pub cause: Option<Cause>,
    has_sends: bool,
    counted_srqs: BTreeSet<SrqId>,
}

/// How many entries are posted and not finished. Most rings hold few, and bisecting one would
/// fault in pages that the daemon has never needed.
pub(crate) fn posted<T: Entry>(ring: &Consumer<T>, ram: &GuestRam) -> Result<usize> {
    const FEW: u32 = 8;
    if ring.ring().layout() == Layout::Stamped
        && let Some(waiting) = (0..FEW).find(|&ahead| !ring.is_published(ram, ahead))
    {
        return Ok((ring.in_flight() + waiting) as usize);
    }
    Ok(ring.outstanding(ram)?.len())
}

/// Whether a QP has work that its state keeps it from doing.
pub(crate) fn is_unready(state: QpState, sends: usize, receives: usize) -> bool {
    let can_send = matches!(state, QpState::RTS | QpState::SQE | QpState::ERR);
    (sends > 0 && !can_send) || (receives > 0 && state == QpState::INIT)
}

impl PendingCompletions {
    pub fn count(objects: &Objects, cq: CqId) -> Self {
        let mut pending = Self::default();
        let mut reads = READ_BUDGET;
        let users =
            objects.qps.ids().map(|id| &objects.qps[id]).filter(|qp| {
                (qp.send_cq == cq || qp.recv_cq == cq) && qp.state() != QpState::RESET
            });
        for qp in users {
            if reads < READS_PER_QP {
                pending.is_lower_bound = true;
                break;
            }
            reads -= READS_PER_QP;
            pending.add(objects, qp, cq, &mut reads);
        }
        pending.conclude(objects, cq);
        pending
    }

    /// Adds what `qp`, which is not in RESET, owes. It looks at no more than `reads` of its sends.
    pub fn add(&mut self, objects: &Objects, qp: &Qp, cq: CqId, reads: &mut usize) {
        // A broken ring owes nothing.
        let _ = self.add_own_queues(&objects.ram, qp, cq, reads);
        if let (Receives::Shared(srq), true) = (&qp.receives, qp.recv_cq == cq)
            && self.counted_srqs.insert(*srq)
        {
            let receives = objects.srqs[*srq].queue.ring.outstanding(&objects.ram);
            self.srq_receives += receives.map_or(0, |all| all.len() as u64);
        }
    }

    /// Whether this is how it looks when a healthy server waits for a client.
    pub fn awaits_only_a_peer(&self) -> bool {
        !self.has_sends && self.cause.is_none()
    }

    /// All QPs have been added.
    pub fn conclude(&mut self, objects: &Objects, cq: CqId) {
        if objects.cqs[cq].is_broken {
            self.cause = Some(Cause::CqBroken);
        } else if self.cqes + self.srq_receives == 0 {
            self.cause.get_or_insert(Cause::NothingPosted);
        }
    }

    fn add_own_queues(
        &mut self,
        ram: &GuestRam,
        qp: &Qp,
        cq: CqId,
        reads: &mut usize,
    ) -> Result<()> {
        let (number, state) = (qp.number, qp.state());
        // A send that is stuck also explains why its answer does not come.
        if let Some(stall) = qp.requester.stall {
            self.cause = Some(Cause::Stalled {
                qp: number,
                stall,
                peer: qp.peer().gid,
            });
        }
        let (mut receives, mut sends) = (0, 0);
        if let (Receives::Own(queue), true) = (&qp.receives, qp.recv_cq == cq) {
            receives = posted(&queue.ring, ram)?;
            self.cqes += receives as u64;
        }
        if qp.send_cq == cq {
            sends = posted(&qp.send, ram)?;
            self.has_sends |= sends > 0;
            if sends == 0 || qp.signal_all || matches!(state, QpState::SQE | QpState::ERR) {
                self.cqes += sends as u64;
            } else {
                let counted = sends.min(*reads);
                self.is_lower_bound |= counted < sends;
                *reads -= counted;
                for send in qp.send.outstanding(ram)?.take(counted) {
                    self.cqes += u64::from(qp.signals(send?.send_flags));
                }
            }
        }
        if is_unready(state, sends, receives) {
            self.cause
                .get_or_insert(Cause::NotReady { qp: number, state });
        }
        Ok(())
    }
}

impl fmt::Display for PendingCompletions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_lower_bound {
            f.write_str("at least ")?;
        }
        write!(f, "{} missing CQEs", self.cqes)?;
        if self.srq_receives > 0 {
            write!(f, ", {} receives waiting in SRQs", self.srq_receives)?;
        }
        match self.cause {
            Some(cause) => write!(f, "; likely cause: {cause}"),
            None => Ok(()),
        }
    }
}
