//! The datagrams that a UD QP receives. They arrive in the daemon's own memory, and reach the guest's
//! only once their sender is known to be of its network.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use pvrdma_device::{Envelope, Objects, Op, QpId, Request, SendExtra, Service, Turn};
use pvrdma_ring::abi::{Cqe, CqeFlags, GRH_SIZE, Mtu, Status};

use super::backing::Loan;
use super::host::{self, Pd, ReceiveSlots};
use super::slots::RECEIVE_BIT;
use super::{SharedByQueues, host_failed};
use crate::mappings;

/// The slots of all of a guest's UD QPs are at most this share of its RAM, but each QP has a few.
const SHARE_OF_RAM: u64 = 8;
const FEWEST_SLOTS: u32 = 4;

pub(super) struct Arrivals {
    slots: ReceiveSlots,
    pub count: u32,
    /// Room for a copy of the latest.
    copy: Box<[u8]>,
    _loan: Option<Loan>,
}

impl Arrivals {
    /// With a slot for each receive that the guest can post, as far as its `ram_bytes` allow.
    pub fn new(
        pd: &Arc<Pd>,
        (depth, mtu): (u32, Mtu),
        total: &Arc<AtomicU64>,
        ram_bytes: u64,
    ) -> io::Result<Self> {
        let slot_bytes = GRH_SIZE as u32 + mtu.bytes().unwrap_or(0);
        let borrow = |count| {
            let bytes = u64::from(count) * u64::from(slot_bytes);
            Some((count, Loan::new(total, bytes, ram_bytes / SHARE_OF_RAM)?))
        };
        let counts = std::iter::successors(Some(depth), |count| Some(count / 2));
        let (count, loan) = counts
            .take_while(|&count| count > FEWEST_SLOTS)
            .find_map(borrow)
            .unzip();
        let count = count.unwrap_or(FEWEST_SLOTS);
        let _claim = mappings::claim(1).map_err(|_| io::Error::from_raw_os_error(libc::ENOMEM))?;
        Ok(Self {
            slots: ReceiveSlots::new(pd, count, slot_bytes)?,
            count,
            copy: vec![0; slot_bytes as usize].into(),
            _loan: loan,
        })
    }

    /// Gives the host these slots.
    pub fn post(
        &self,
        shared: &mut SharedByQueues,
        objects: &mut Objects,
        (id, qp): (QpId, &host::Qp),
        slots: std::ops::Range<u32>,
    ) {
        for slot in slots {
            let sges = std::iter::once(self.slots.sge(slot));
            shared.recv_list.push(RECEIVE_BIT | u64::from(slot), sges);
        }
        if let Err(error) = shared.recv_list.post(qp, None) {
            host_failed(objects, id, "post receives", &error);
        }
    }

    /// Passes on what the host has completed with `cqe`, and gives it the slot back.
    pub fn complete(
        &mut self,
        shared: &mut SharedByQueues,
        objects: &mut Objects,
        (id, qp): (QpId, &host::Qp),
        cqe: &Cqe,
        turn: &mut Turn,
    ) {
        if cqe.status != Status::SUCCESS {
            return objects.fail_qp(id, None);
        } else if !objects.qps()[id].can_receive() {
            return;
        }
        let slot = cqe.wr_id as u32;
        if self.deliver(shared, objects, id, (slot, cqe)).is_none() {
            objects.counters_mut().dropped_datagrams += 1;
        }
        turn.spend(cqe.byte_len.into());
        self.post(shared, objects, (id, qp), slot..slot + 1);
    }

    fn deliver(
        &mut self,
        shared: &mut SharedByQueues,
        objects: &mut Objects,
        id: QpId,
        (slot, cqe): (u32, &Cqe),
    ) -> Option<()> {
        let bytes = self.copy.get_mut(..cqe.byte_len as usize)?;
        self.slots.read(slot, bytes).then_some(())?;
        let (header, payload) = bytes.split_first_chunk()?;
        let (qp, len) = (&objects.qps()[id], payload.len() as u32);
        let envelope = Envelope {
            // The host has checked it.
            qkey: qp.attributes().qkey,
            ..(shared.addresses).envelope_of(objects, header, (cqe.src_qp, qp.number()))?
        };
        let request = Request {
            to: qp.number(),
            from: cqe.src_qp,
            service: Service::Datagram(envelope),
            op: Op::Send(match cqe.wc_flags.contains(CqeFlags::IMMEDIATE) {
                true => SendExtra::Immediate(cqe.immediate),
                false => SendExtra::None,
            }),
            // A host completion does not say, and no wake-up may be lost.
            is_solicited: true,
            is_repeat: false,
            total: len,
            offset: 0,
            len,
        };
        objects
            .receive_from_adapter(id, &request, payload)
            .then_some(())
    }
}
