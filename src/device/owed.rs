//! What a CQ is owed, and the likely reason that it has not come.
//!
//! It is counted from the rings when asked, so it costs the data path nothing and cannot drift.

use std::collections::BTreeSet;
use std::fmt;

use pvrdma_backend::Objects;
use pvrdma_backend::objects::{Qp, Receives, Stall};
use pvrdma_ring::abi::QpState;
use pvrdma_ring::{Consumer, Entry, GuestRam, Layout, Result};

/// The most ring entries to read for one count, whatever the guest has posted.
const READ_BUDGET: usize = 1 << 16;
/// What finding the length of one QP's queues takes.
pub(super) const READS_PER_QP: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    Stalled { qp: u32, stall: Stall },
    NotReady { qp: u32, state: QpState },
    CqBroken,
    NothingPosted,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stalled { qp, stall } => write!(f, "QP {qp} cannot send: {stall}"),
            Self::NotReady { qp, state } => write!(f, "QP {qp} is not ready (it is in {state:?})"),
            Self::CqBroken => f.write_str("the CQ has overrun or is corrupt"),
            Self::NothingPosted => f.write_str("nothing is posted"),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Owed {
    /// Receives, and sends that will be signalled.
    pub cqes: u64,
    /// Receives in the SRQs of its QPs, which may complete on another CQ.
    pub srq_receives: u64,
    /// There was too much to count it all.
    pub is_lower_bound: bool,
    pub cause: Option<Cause>,
    has_sends: bool,
    counted_srqs: BTreeSet<u32>,
}

/// How many entries are posted and not finished. Most rings hold few, and bisecting one would
/// fault in pages that the daemon has never needed.
pub(super) fn posted<T: Entry>(ring: &Consumer<T>, ram: &GuestRam) -> Result<usize> {
    const FEW: u32 = 8;
    if ring.ring().layout() == Layout::Fast
        && let Some(waiting) = (0..FEW).find(|&ahead| !ring.is_published(ram, ahead))
    {
        return Ok((ring.in_flight() + waiting) as usize);
    }
    Ok(ring.outstanding(ram)?.len())
}

/// Whether a QP has work that its state keeps it from doing.
pub(super) fn is_unready(state: QpState, sends: usize, receives: usize) -> bool {
    let can_send = matches!(state, QpState::RTS | QpState::SQE | QpState::ERR);
    (sends > 0 && !can_send) || (receives > 0 && state == QpState::INIT)
}

impl Owed {
    pub fn count(objects: &Objects, cq: u32) -> Self {
        let mut owed = Self::default();
        let mut reads = READ_BUDGET;
        let users = objects.qps.iter().filter(|(_, qp)| {
            (qp.send_cq == cq || qp.recv_cq == cq) && qp.state() != QpState::RESET
        });
        for (_, qp) in users {
            if reads < READS_PER_QP {
                owed.is_lower_bound = true;
                break;
            }
            reads -= READS_PER_QP;
            owed.add(objects, qp, cq, &mut reads);
        }
        owed.conclude(objects, cq);
        owed
    }

    /// Adds what `qp`, which is not in RESET, owes. It looks at no more than `reads` of its sends.
    pub fn add(&mut self, objects: &Objects, qp: &Qp, cq: u32, reads: &mut usize) {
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
    pub fn conclude(&mut self, objects: &Objects, cq: u32) {
        if objects.cqs[cq].broken {
            self.cause = Some(Cause::CqBroken);
        } else if self.cqes + self.srq_receives == 0 {
            self.cause.get_or_insert(Cause::NothingPosted);
        }
    }

    fn add_own_queues(
        &mut self,
        ram: &GuestRam,
        qp: &Qp,
        cq: u32,
        reads: &mut usize,
    ) -> Result<()> {
        let (number, state) = (qp.number, qp.state());
        // A send that is stuck also explains why its answer does not come.
        if let Some(stall) = qp.stall {
            self.cause = Some(Cause::Stalled { qp: number, stall });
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

impl fmt::Display for Owed {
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
