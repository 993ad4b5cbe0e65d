//! Handing a guest's sends to the host, and their completions back.

use std::sync::Arc;
use std::time::Instant;

use pvrdma_ring::abi::{
    Access, AtomicOperands, Opcode, QpState, QpType, SendFlags, SendHeader, Sge, Status,
};

use super::Common;
use super::host::{self, Ah, Target};
use super::way::{Passage, Way};
use super::window::Window;
use crate::work::{Checked, MAX_SGES, carries_payload};
use crate::{Objects, Progress, Turn};

/// The most sends in one post.
const LIST_LENGTH: usize = 32;

struct Posted {
    wr_id: u64,
    opcode: Opcode,
    send_flags: SendFlags,
    bytes: u32,
    /// It must outlive the send.
    _ah: Option<Arc<Ah>>,
}

/// What keeps the oldest WQE in the ring from going to the host.
enum Hold {
    /// It ends here, with this status, once all before it have ended.
    Settle(Status),
    Until(Instant),
    Moment,
}

pub(super) struct Sender {
    window: Window<Posted>,
    pub way: Way,
    inline_bytes: u32,
    /// A send has failed, so none after it has succeeded.
    failed: bool,
}

impl Sender {
    pub fn new(qp: &host::Qp) -> Self {
        let sizes = qp.made_from.sizes;
        Self {
            window: Window::new(sizes.max_send_wr),
            way: Way::default(),
            inline_bytes: sizes.max_inline_data,
            failed: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.window.is_empty()
    }

    /// Posts what the guest has added to its send queue.
    #[inline]
    pub fn forward(
        &mut self,
        common: &mut Common,
        objects: &mut Objects,
        (handle, qp): (u32, &host::Qp),
        turn: &mut Turn,
    ) -> Progress {
        let mut progress = Progress::Idle;
        self.way.begin_turn();
        while turn.budget > 0 && objects.qps[handle].state() == QpState::RTS {
            let guest = &mut objects.qps[handle];
            let checked = match guest.send.peek(&objects.ram) {
                Ok(Some(slot)) => common.send.load(slot, guest),
                Ok(None) => break,
                Err(error) => {
                    objects.break_qp(handle, error);
                    break;
                }
            };
            let enlisted = checked
                .map_err(Hold::Settle)
                .and_then(|()| self.enlist(common, objects, (handle, qp), turn.now));
            match enlisted {
                Ok(()) => objects.qps[handle].send.take(),
                Err(Hold::Settle(status)) if self.is_empty() => {
                    self.way.move_on();
                    settle(objects, handle, &common.send.header, status);
                }
                // The completions that it waits for bring the next turn.
                Err(Hold::Settle(_)) => break,
                Err(Hold::Until(time)) => {
                    progress = Progress::Stalled(time);
                    break;
                }
                Err(Hold::Moment) => {
                    progress = Progress::Busy;
                    break;
                }
            }
            turn.spend(Turn::WQE_COST);
            if common.send_list.len() == LIST_LENGTH {
                self.post(common, objects, handle, qp);
            }
        }
        if common.send_list.len() > 0 {
            self.post(common, objects, handle, qp);
        }
        progress
    }

    /// The last of a list is always signalled, so the host never holds a send that ends unseen.
    fn post(&mut self, common: &mut Common, objects: &mut Objects, handle: u32, qp: &host::Qp) {
        common.send_list.signal();
        self.window.note_signal();
        if objects.ram.is_lost() {
            // The requests and their inline data may have been read from blank pages.
            common.send_list.clear();
            return objects.fail_qp(handle, None);
        }
        if let Err(error) = common.send_list.post(qp) {
            super::host_failed(objects, handle, "post sends", &error);
        }
    }

    /// Adds the WQE in `common` to the list.
    #[inline]
    fn enlist(
        &mut self,
        common: &mut Common,
        objects: &mut Objects,
        (handle, qp): (u32, &host::Qp),
        now: Instant,
    ) -> Result<(), Hold> {
        let mut sges = [Sge::default(); MAX_SGES];
        let count = (self.check(common, objects, handle, &mut sges)).map_err(Hold::Settle)?;
        let (work, addresses) = (&common.send, &mut common.addresses);
        let passage = match qp.made_from.kind {
            QpType::RC => self.way.connected(addresses, objects, handle, now),
            _ => (self.way).datagram(addresses, objects, (handle, qp), &work.header, now),
        };
        let target: Option<Target> = match passage {
            Passage::Clear(target) => target,
            Passage::Closed(status) => return Err(Hold::Settle(status)),
            Passage::Until(time) => return Err(Hold::Until(time)),
            Passage::Moment => return Err(Hold::Moment),
        };
        let (guest, header) = (&objects.qps[handle], &work.header);
        let inline = work.inline_bytes.map(|bytes| {
            let slot = guest
                .send
                .ring()
                .slot(&objects.ram, guest.send.position())?;
            slot.part(size_of::<SendHeader>(), bytes as usize)
        });
        let inline = (inline.transpose()).map_err(|_| Hold::Settle(Status::LOCAL_LENGTH))?;
        let posted = Posted {
            wr_id: header.wr_id,
            opcode: header.opcode,
            send_flags: header.send_flags,
            bytes: work.bytes() as u32,
            _ah: target.as_ref().map(|target| target.ah.clone()),
        };
        let (id, signal) = self.window.push(posted, guest.signals(header.send_flags));
        let list = &mut common.send_list;
        list.push(id, header, target.as_ref());
        match inline {
            Some(bytes) => list.set_inline(bytes),
            None => list.set_sges(&sges[..count]),
        }
        if signal {
            list.signal();
        }
        Ok(())
    }

    /// Checks all that the host could refuse at once, since providers differ in how they do.
    /// Returns how many of `sges` it has filled, under the host's keys.
    #[inline]
    fn check(
        &self,
        common: &Common,
        objects: &Objects,
        handle: u32,
        sges: &mut [Sge; MAX_SGES],
    ) -> Checked<usize> {
        let (work, adapter) = (&common.send, &common.addresses.adapter);
        let (qp, bytes) = (&objects.qps[handle], work.bytes());
        let most = match qp.kind {
            _ if work.inline_bytes.is_some_and(|b| b > self.inline_bytes) => 0,
            QpType::RC => adapter.limits.message_bytes,
            _ => adapter.mtu.bytes().unwrap_or(0),
        };
        let (is_offered, fits) = match work.header.opcode {
            Opcode::SEND_WITH_INV | Opcode::LOCAL_INV | Opcode::FAST_REGISTER => (false, true),
            Opcode::COMPARE_SWAP | Opcode::FETCH_ADD => (adapter.limits.atomics, bytes == 8),
            _ => (true, bytes <= most.into()),
        };
        if !is_offered {
            return Err(Status::LOCAL_QP_OPERATION);
        } else if !fits {
            return Err(Status::LOCAL_LENGTH);
        }
        // The responder would say so, but some providers fail the whole list instead.
        if matches!(work.header.opcode, Opcode::COMPARE_SWAP | Opcode::FETCH_ADD)
            && !(work.header.operands.get::<AtomicOperands>().remote_addr).is_multiple_of(8)
        {
            return Err(Status::REMOTE_INVALID_REQUEST);
        }
        let mut access = Access::empty();
        access.set(Access::LOCAL_WRITE, !carries_payload(work.header.opcode));
        let mut count = 0;
        // To some adapters a length of 0 means 2 GiB.
        for sge in work.sges.as_slice().iter().filter(|sge| sge.length > 0) {
            let translated = common.memory.translate(objects, qp.pd, sge, access);
            // The host is left to refuse a result's buffer, which it does after the remote key.
            let deferred = (!access.is_empty()).then(|| common.memory.forbidden(sge.length));
            sges[count] = translated.or(deferred).ok_or(Status::LOCAL_PROTECTION)?;
            count += 1;
        }
        Ok(count)
    }

    /// Passes on the host's completion of send `id`, which also stands for all before it.
    #[inline]
    pub fn complete(&mut self, objects: &mut Objects, handle: u32, id: u64, status: Status) {
        let Some(count) = self.window.finished_by(id) else {
            objects.counters.stale_completions += 1;
            return;
        };
        let earlier = match self.failed {
            true => Status::FLUSHED,
            false => Status::SUCCESS,
        };
        for _ in 1..count {
            self.finish_oldest(objects, handle, earlier);
        }
        if status != Status::SUCCESS {
            self.failed = true;
            objects.fail_qp(handle, None);
        }
        self.finish_oldest(objects, handle, status);
    }

    #[inline]
    fn finish_oldest(&mut self, objects: &mut Objects, handle: u32, status: Status) {
        let Some(posted) = self.window.pop() else {
            return;
        };
        let header = SendHeader {
            wr_id: posted.wr_id,
            opcode: posted.opcode,
            send_flags: posted.send_flags,
            ..SendHeader::default()
        };
        let mut bytes = 0;
        if status == Status::SUCCESS {
            bytes = posted.bytes;
            objects.counters.messages_sent += 1;
            objects.counters.bytes_sent += u64::from(bytes);
        }
        objects.complete_send(handle, &header, status, bytes);
    }

    /// Gives up on the host. The sends are flushed, unless the QP is being reset.
    pub fn abandon(&mut self, objects: &mut Objects, handle: u32, to: QpState) {
        while !self.is_empty() {
            match to {
                QpState::RESET => drop(self.window.pop()),
                _ => self.finish_oldest(objects, handle, Status::FLUSHED),
            }
        }
        self.failed = false;
    }
}

/// Ends the oldest WQE in the ring without the host. To succeed so is to be a dropped datagram.
pub(super) fn settle(objects: &mut Objects, handle: u32, header: &SendHeader, status: Status) {
    let qp = &mut objects.qps[handle];
    qp.send.take();
    qp.stall = None;
    match status {
        Status::SUCCESS => objects.counters.dropped_datagrams += 1,
        _ => objects.fail_send_queue(handle),
    }
    objects.complete_send(handle, header, status, 0);
}
