//! Looking at each QP and CQ of a device, in slices between which its lock is free.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use pvrdma_ring::abi::{Gid, QpState};

use super::{Ages, CqStatus, Path, PeerQp, QpStatus, Queues};
use crate::device::Device;
use crate::objects::{CqId, Objects, Qp, QpId, Receives};
use crate::pending::{Cause, PendingCompletions, READS_PER_QP, is_unready, posted};

/// About how many words of guest memory are read in one slice.
const READS_PER_SLICE: usize = 512;
/// Passing over so many unused handles counts as one read.
const HANDLES_PER_READ: u32 = 16;
/// What inspecting one ring counts as: its object is as far from the cache as the ring itself.
const READS_PER_RING: usize = 4;
const READS_PER_CQ: usize = 8;
/// A send or a completion that waits this long is stalled, even with no known cause.
const TOO_LONG: Duration = Duration::from_secs(1);

/// An inspection of all QPs, and then all CQs. The guest runs on meanwhile, so it is not of one instant.
#[derive(Default)]
pub struct Inspection {
    /// None if the look is only for the sake of the queues' [`Ages`].
    pub queues: Option<Queues>,
    pending: BTreeMap<CqId, PendingCompletions>,
    next_qp: u32,
    next_cq: u32,
}

impl Inspection {
    /// One that describes each queue, of which about `qps` are QPs.
    pub fn detailed(qps: usize) -> Self {
        let (qps, cqs) = (Vec::with_capacity(qps), Vec::new());
        Self {
            queues: Some(Queues { qps, cqs }),
            ..Self::default()
        }
    }

    /// Takes one slice. Returns whether it was the last, or None if the device is frozen.
    pub fn advance(&mut self, device: &Device, ages: &mut Ages, now: Instant) -> Option<bool> {
        device.ram()?;
        let Objects { qps, cqs, .. } = &device.objects;
        let mut reads = 0;
        while reads < READS_PER_SLICE {
            let unused = |handle: u32| usize::from(handle.is_multiple_of(HANDLES_PER_READ));
            if self.next_cq == 0 && self.next_qp < qps.end() && qps.len() > 0 {
                let qp = qps.find(self.next_qp);
                reads += qp.map_or(unused(self.next_qp), |qp| {
                    self.visit_qp(device, qp, ages, now)
                });
                self.next_qp += 1;
            } else if self.next_cq < cqs.end() && cqs.len() > 0 {
                let cq = cqs.find(self.next_cq);
                reads += cq.map_or(unused(self.next_cq), |cq| {
                    self.visit_cq(device, cq, ages, now)
                });
                self.next_cq += 1;
            } else {
                return Some(true);
            }
        }
        Some(false)
    }

    /// Returns how many reads that took.
    fn visit_qp(&mut self, device: &Device, id: QpId, ages: &mut Ages, now: Instant) -> usize {
        let objects = &device.objects;
        let (qp, ages) = (&objects.qps[id], ages.of_qp(objects, id, now));
        let Some(queues) = &mut self.queues else {
            return 2 * READS_PER_RING;
        };
        queues.qps.push(describe_qp(device, id, ages));
        let (mut reads_left, cqs) = (READS_PER_SLICE, [qp.send_cq, qp.recv_cq]);
        let distinct = &cqs[usize::from(qp.send_cq == qp.recv_cq)..];
        for &cq in distinct.iter().filter(|_| qp.state() != QpState::RESET) {
            self.pending
                .entry(cq)
                .or_default()
                .add(objects, qp, cq, &mut reads_left);
        }
        2 * READS_PER_QP + READS_PER_SLICE - reads_left
    }

    fn visit_cq(&mut self, device: &Device, id: CqId, ages: &mut Ages, now: Instant) -> usize {
        let age = ages.of_cq(&device.objects, id, now);
        let Some(queues) = &mut self.queues else {
            return READS_PER_RING;
        };
        let pending = self.pending.remove(&id).unwrap_or_default();
        queues.cqs.push(describe_cq(device, id, pending, age, now));
        READS_PER_CQ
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
    device: &Device,
    id: QpId,
    [send_age, receive_age]: [Option<Duration>; 2],
) -> QpStatus {
    let (objects, qp) = (&device.objects, &device.objects.qps[id]);
    let (state, work) = (qp.state(), outstanding(objects, qp));
    let (sends, receives) = *work.as_ref().unwrap_or(&(0, 0));
    let likely_cause = if work.is_err() {
        Some("its ring is corrupt".into())
    } else if matches!(state, QpState::ERR | QpState::SQE) {
        Some(format!(
            "it is in {state:?}; see its first error completion or event"
        ))
    } else if let Some(stall) = qp.requester.stall {
        Some(stall.describe(qp.peer().gid).to_string())
    } else if is_unready(state, sends, receives) {
        Some(format!("work is posted, but it is in {state:?}"))
    } else {
        let cause =
            "a send is unanswered: the peer has no receive posted, is out of reach or is slow";
        (send_age >= Some(TOO_LONG)).then(|| cause.into())
    };
    let (gid, peer) = (qp.attributes.path.dgid.ip(), qp.attributes.dest_qp_num);
    let peer =
        (qp.kind.is_connected() && !gid.is_unspecified()).then_some(PeerQp { gid, qp: peer });
    let way = peer.and_then(|_| match qp.is_on_adapter {
        true => Some((Path::Verbs, None)),
        false => device.backend.path(qp.peer()),
    });
    let (path, host) = way.unzip();
    QpStatus {
        number: qp.number,
        kind: format!("{:?}", qp.kind).to_lowercase(),
        state: format!("{state:?}").to_lowercase(),
        peer,
        path,
        path_reason: path.map(|path| device.backend.path_reason(id, path).into()),
        host: host.flatten(),
        send_cq: qp.send_cq.handle(),
        recv_cq: qp.recv_cq.handle(),
        srq: qp.srq().map(|srq| srq.handle()),
        groups: objects.groups.of_qp(id).map(Gid::ip).collect(),
        sends,
        receives,
        oldest_send_seconds: seconds(send_age),
        oldest_receive_seconds: seconds(receive_age),
        likely_cause,
    }
}

fn describe_cq(
    device: &Device,
    id: CqId,
    mut pending: PendingCompletions,
    age: Option<Duration>,
    now: Instant,
) -> CqStatus {
    let objects = &device.objects;
    pending.conclude(objects, id);
    let polling = device.watchdog.polling(objects, id, now);
    let likely_cause = match (pending.cause, polling.is_spinning) {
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
        handle: id.handle(),
        missing_cqes: pending.cqes,
        missing_is_lower_bound: pending.is_lower_bound,
        srq_receives: pending.srq_receives,
        unpolled_cqes: objects.cqs[id].ring.unconsumed(&objects.ram).unwrap_or(0),
        oldest_unpolled_seconds: seconds(age),
        empty_polls: polling.empty_polls,
        warnings: polling.warnings,
        likely_cause,
    }
}
