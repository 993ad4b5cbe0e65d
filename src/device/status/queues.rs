//! Each QP and CQ of a device, and why those that are stalled are.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use pvrdma_backend::Objects;
use pvrdma_backend::objects::{Qp, Receives};
use pvrdma_ring::abi::{QpState, QpType};

use super::walk::READS_PER_SLICE;
use crate::device::owed::{Cause, Owed, READS_PER_QP, is_unready, posted};
use crate::device::{Device, State};
use crate::inspection::{Ages, CqStatus, Pace, PeerQp, QpStatus, Queues};

/// A send or a completion that waits this long is stalled, even with no known cause.
const TOO_LONG: Duration = Duration::from_secs(1);
/// What a look at one ring counts as: its object is as far from the cache as the ring itself.
const READS_PER_RING: usize = 4;
const READS_PER_CQ: usize = 8;

impl Device {
    /// Takes a look for the sake of `ages` alone.
    pub fn sample(&self, ages: &mut Ages, pace: &mut dyn Pace) {
        self.walk(
            pace,
            |objects| &objects.qps,
            |state, handle, now| {
                ages.of_qp(&state.objects, handle, now);
                2 * READS_PER_RING
            },
        );
        self.walk(
            pace,
            |objects| &objects.cqs,
            |state, handle, now| {
                ages.of_cq(&state.objects, handle, now);
                READS_PER_RING
            },
        );
    }

    /// None while the device is frozen. The guest runs on meanwhile, so it is not of one instant.
    pub fn inspect(&self, ages: &mut Ages, pace: &mut dyn Pace) -> Option<Queues> {
        let (mut queues, mut owed) = (Queues::default(), BTreeMap::<u32, Owed>::new());
        queues.qps.reserve(self.status().objects.qps);
        self.walk(
            pace,
            |objects| &objects.qps,
            |State { objects, .. }, handle, now| {
                let qp = &objects.qps[handle];
                queues
                    .qps
                    .push(describe_qp(objects, qp, ages.of_qp(objects, handle, now)));
                let mut reads_left = READS_PER_SLICE;
                let cqs = [qp.send_cq, qp.recv_cq];
                let distinct = &cqs[usize::from(qp.send_cq == qp.recv_cq)..];
                for &cq in distinct.iter().filter(|_| qp.state() != QpState::RESET) {
                    owed.entry(cq)
                        .or_default()
                        .add(objects, qp, cq, &mut reads_left);
                }
                2 * READS_PER_QP + READS_PER_SLICE - reads_left
            },
        )?;
        self.walk(
            pace,
            |objects| &objects.cqs,
            |state, handle, now| {
                let owed = owed.remove(&handle).unwrap_or_default();
                let age = ages.of_cq(&state.objects, handle, now);
                queues.cqs.push(describe_cq(state, handle, owed, age, now));
                READS_PER_CQ
            },
        )?;
        Some(queues)
    }
}

fn seconds(age: Option<Duration>) -> Option<f64> {
    age.map(|age| age.as_millis() as f64 / 1000.0)
}

/// The sends and receives in its own rings.
fn outstanding(objects: &Objects, qp: &Qp) -> pvrdma_ring::Result<(usize, usize)> {
    let receives = match &qp.receives {
        _ if qp.state() == QpState::RESET => return Ok((0, 0)),
        Receives::Own(queue) => posted(&queue.ring, &objects.ram)?,
        Receives::Shared(_) => 0,
    };
    Ok((posted(&qp.send, &objects.ram)?, receives))
}

fn describe_qp(
    objects: &Objects,
    qp: &Qp,
    [send_age, receive_age]: [Option<Duration>; 2],
) -> QpStatus {
    let (state, work) = (qp.state(), outstanding(objects, qp));
    let (sends, receives) = *work.as_ref().unwrap_or(&(0, 0));
    let likely_cause = if work.is_err() {
        Some("its ring is corrupt".into())
    } else if matches!(state, QpState::ERR | QpState::SQE) {
        Some(format!(
            "it is in {state:?}; see its first error completion or event"
        ))
    } else if let Some(stall) = qp.stall {
        Some(stall.to_string())
    } else if is_unready(state, sends, receives) {
        Some(format!("work is posted, but it is in {state:?}"))
    } else {
        let cause =
            "a send is unanswered: the peer has no receive posted, is out of reach or is slow";
        (send_age >= Some(TOO_LONG)).then(|| cause.into())
    };
    let (gid, peer) = (qp.attributes.path.dgid.ip(), qp.attributes.dest_qp_num);
    QpStatus {
        number: qp.number,
        kind: format!("{:?}", qp.kind).to_lowercase(),
        state: format!("{state:?}").to_lowercase(),
        peer: (qp.kind == QpType::RC && !gid.is_unspecified()).then_some(PeerQp { gid, qp: peer }),
        send_cq: qp.send_cq,
        recv_cq: qp.recv_cq,
        srq: match qp.receives {
            Receives::Own(_) => None,
            Receives::Shared(srq) => Some(srq),
        },
        sends,
        receives,
        oldest_send_seconds: seconds(send_age),
        oldest_receive_seconds: seconds(receive_age),
        likely_cause,
    }
}

fn describe_cq(
    state: &State,
    handle: u32,
    mut owed: Owed,
    age: Option<Duration>,
    now: Instant,
) -> CqStatus {
    let objects = &state.objects;
    owed.conclude(objects, handle);
    let polling = state.watchdog.polling(objects, handle, now);
    let likely_cause = match (owed.cause, polling.is_spinning) {
        (Some(cause @ Cause::CqBroken), _) => Some(cause.to_string()),
        (Some(cause), true) => Some(format!("the program spins on it, and {cause}")),
        (None, true) => {
            Some("the program spins on it, and the peer has not sent or answered".into())
        }
        (_, false) => {
            let cause = "completions are not polled: the program is busy, or waits on another CQ or for an event";
            (age >= Some(TOO_LONG)).then(|| cause.into())
        }
    };
    CqStatus {
        handle,
        missing_cqes: owed.cqes,
        missing_is_lower_bound: owed.is_lower_bound,
        srq_receives: owed.srq_receives,
        unpolled_cqes: objects.cqs[handle]
            .ring
            .unconsumed(&objects.ram)
            .unwrap_or(0),
        oldest_unpolled_seconds: seconds(age),
        empty_polls: polling.empty_polls,
        warnings: polling.warnings,
        likely_cause,
    }
}
