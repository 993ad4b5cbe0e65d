//! Making a device from saved state, by the commands that made each object.

use std::time::Instant;

use pvrdma_ring::abi::command::{Command, MrKind};
use pvrdma_ring::abi::extension::{Features, Hello};
use pvrdma_ring::abi::{Cqe, EventType, PAGE_SIZE, QpAttributes, QpState, QpType, Status};
use pvrdma_ring::{Layout, PageList};

use super::commands::CREATING_COMMANDS;
use super::format::{
    ANSWER_OFFSET, Completions, Cursor, FIXED_PAGES, HELD_RECEIVE_OFFSET, HeldReceive,
    JOURNALLED_SENDS, MAGIC, MrDetail, ORIGINALS, ORIGINALS_OFFSET, Original, Record, Root,
    SendCompletion, VERSION, arming, completions, padded, prefix, root, status,
};
use super::journal::{replay, store, store_double};
use super::{Key, check_page_count, random, records_in};
use crate::address::Token;
use crate::device::Device;
use crate::error::{Error, Result, require};
use crate::objects::{CqId, MrId, Object, Objects, QpId, Receives, RecvWork, SrqId};

/// State that has been blamed for so many crashes is dropped.
const MAX_CRASHES: u32 = 2;
/// More than the first pages of all rings.
const SPARE_PAGES: u64 = 1 << 20;

/// What a device was when it went on.
#[derive(Debug)]
pub enum Resumed {
    /// The same as when it was frozen.
    Unchanged,
    Restored,
    /// It has no objects, for this reason.
    Lost(Error),
}

impl Device {
    /// Thaws the device as the state at `root` describes it. That is what it was before, unless the
    /// guest comes from another daemon, another device or a snapshot.
    pub fn resume(&mut self, root: u64, now: Instant) -> Resumed {
        if self.is_saved_at(root) {
            self.set_frozen(false);
            return Resumed::Unchanged;
        }
        self.reset();
        self.objects.is_frozen = false;
        let restored = self.restore(root, now);
        if restored.is_err() {
            // Frozen, it leaves the state whole for a daemon that can take it.
            self.objects.is_frozen = true;
            self.reset();
            self.objects.is_frozen = false;
        }
        restored.map_or_else(Resumed::Lost, |()| Resumed::Restored)
    }

    /// Whether the state at `root` is as this device left it when it was frozen.
    pub fn is_saved_at(&self, root: u64) -> bool {
        let (saved, ram) = (&self.objects.saved, &self.objects.ram);
        self.saved_root() == Some(root)
            && (ram.read(root)).is_ok_and(|root: Root| root.stop_mark == saved.stop_mark)
    }

    fn restore(&mut self, address: u64, now: Instant) -> Result<()> {
        let crashes = self.read_root(address)?.crashes;
        // If the daemon ends in here, the next one finds that counted.
        store(&self.objects.ram, root!(address, crashes), crashes + 1);
        let restored = self.restore_objects(address, now);
        store(&self.objects.ram, root!(address, crashes), crashes);
        restored
    }

    pub(super) fn read_root(&self, address: u64) -> Result<Root> {
        let root: Root = self.objects.ram.read(address)?;
        require(
            root.magic == MAGIC && address.is_multiple_of(PAGE_SIZE),
            "the guest's pages hold no saved state",
        )?;
        if root.version != VERSION {
            return Err(Error::SavedFormat(root.version));
        } else if !self.can_save() {
            return Err(Error::Unsupported("restoring on this backend"));
        }
        let is_at_home = root.network == padded(self.identity.network.as_bytes());
        require(is_at_home, "the guest comes from another network")?;
        require(
            root.crashes < MAX_CRASHES,
            "its state has crashed the daemon twice",
        )?;
        Ok(root)
    }

    fn restore_objects(&mut self, address: u64, now: Instant) -> Result<()> {
        replay(&self.objects.ram, address)?;
        // The journal may have changed it.
        let root: Root = self.objects.ram.read(address)?;
        let granted = self
            .hello(Hello {
                features: root.features,
            })?
            .features;
        if granted != root.features || !granted.contains(Features::SAVED_STATE) {
            return Err(Error::Unsupported("a feature that the guest uses"));
        }
        check_page_count(root.page_count as usize)?;
        let pages = PageList::read(&self.objects.ram, root.directory, root.page_count.into())?;
        let pages = pages.addresses();
        require(
            pages[0] == address && !pages.contains(&0),
            "the saved state's directory is another's",
        )?;
        self.restore_pages(root, pages, now)
    }

    /// The device has just been started. `pages` are all of the state, that of `root` first.
    pub(super) fn restore_pages(&mut self, root: Root, pages: &[u64], now: Instant) -> Result<()> {
        let (address, ram) = (pages[0], self.objects.ram.clone());
        let interrupted: Completions = ram.read(pages[1])?;
        for [address, value] in interrupted.cursors {
            if interrupted.kind != 0 && address != 0 {
                store_double(&ram, address, value);
            }
        }

        let (mut used, mut free) = (Vec::new(), Vec::new());
        for record in records_in(&pages[FIXED_PAGES..]) {
            let [command, handle] = ram.read::<[u32; 2]>(record)?;
            match CREATING_COMMANDS
                .iter()
                .position(|known| known.0 == command)
            {
                Some(rank) => used.push((rank, handle, record)),
                None if command == 0 => free.push(record),
                None => return Err(Error::Unsupported("a kind of saved object")),
            }
        }
        used.sort_unstable();
        free.reverse();
        let saved = &mut self.objects.saved;
        (saved.root, saved.completions, saved.page_count) = (address, pages[1], pages.len());
        saved.free_records = free;
        saved.last_answer = Some(Box::new(ram.read(address + ANSWER_OFFSET)?));
        let (secret, epoch) = (root.token, root.epoch.saturating_add(1));
        self.identify(Token { secret, epoch });
        self.set_link(root.is_link_up != 0);

        let mut later = Later::default();
        for (index, &(rank, _, address)) in used.iter().enumerate() {
            let next = used
                .get(index + 1)
                .map(|&(.., next)| ram.span(next, size_of::<Record>() as u64));
            if let Some(Ok(next)) = next {
                (0..next.len())
                    .step_by(64)
                    .for_each(|offset| next.prefetch(offset));
            }
            self.restore_record(CREATING_COMMANDS[rank], address, &mut later)?;
        }
        self.restore_counters(root.counters);
        store_double(&ram, root!(address, stop_mark), 0);
        store_double(&ram, root!(address, epoch), epoch);

        let objects = &mut self.objects;
        for (id, detail) in later.windows {
            objects.restore_window(id, &detail);
        }
        objects.publish_again(&interrupted)?;
        for id in later.unordered_srqs {
            objects.drop_unordered_receives(id);
        }
        let patient_until = Some(now + objects.pause_limit);
        for id in Vec::from_iter(objects.qps.ids()) {
            let qp = &mut objects.qps[id];
            qp.requester.patient_until = patient_until;
            qp.responder.last_repeat = qp.responder.is_established.then_some(now);
        }
        for id in later.failed_qps {
            objects.fail_qp(id, Some(EventType::QP_FATAL));
        }
        let may_have_lost_events = root.stop_mark == 0 || root.had_events != 0;
        for id in Vec::from_iter(objects.cqs.ids()) {
            objects.resume_arming(id, may_have_lost_events);
        }
        Ok(())
    }

    fn restore_record(&mut self, command: Command, address: u64, later: &mut Later) -> Result<()> {
        let record: Record = self.objects.ram.read(address)?;
        let pages = match record.pages.get(..record.page_count as usize) {
            Some(pages) => pages,
            None => &self.read_long_list(&record)?,
        };
        later.pages_read += self.create_again(command, record.handle, &record.request, pages)?;
        // A ring's surplus pages count against no quota, and could keep this busy for minutes.
        let is_in_proportion = later.pages_read <= 2 * self.listed_pages + SPARE_PAGES;
        require(is_in_proportion, "rings list far more pages than they use")?;
        let key = self
            .objects
            .key_of(command, &record.request, record.handle)?;
        let is_new = self.objects.saved.records.insert(key, address).is_none();
        require(is_new, "an object is saved twice")?;
        let (Key::Object(object), objects) = (key, &mut self.objects) else {
            return Ok(());
        };
        let progress = &record.progress;
        match object {
            Object::Context(id) => {
                if let Some(bitmap) = &mut objects.contexts[id].send_bitmap {
                    bitmap.renew_token(&objects.ram, later.wake_token)?;
                }
            }
            Object::Pd(_) => {}
            Object::Mr(id) => {
                let detail: MrDetail = prefix(&record.detail);
                if detail.is_in_use != 0
                    && matches!(objects.mrs[id].kind, MrKind::WINDOW_1 | MrKind::WINDOW_2)
                {
                    later.windows.push((id, detail));
                }
                self.restore_mr(id, &record)?;
            }
            Object::Cq(id) => {
                let cq = &mut objects.cqs[id];
                cq.ring.resume_at(progress.send as u32);
                cq.is_broken = progress.status != 0;
                if progress.receive != 0 {
                    cq.arm(progress.receive == arming::SOLICITED);
                }
                self.watchdog.renew_token(objects, id, later.wake_token);
            }
            Object::Srq(id) => {
                let srq = &mut objects.srqs[id];
                require(
                    progress.status <= srq.queue.ring.ring().entries(),
                    "an SRQ's limit is above its depth",
                )?;
                srq.limit = progress.status;
                (later.unordered_srqs).extend((progress.is_out_of_order != 0).then_some(id));
                srq.queue
                    .resume_at(progress.receive as u32, later.wake_token);
            }
            Object::Qp(id) => {
                objects.link_qp_records(id, address);
                if !self.restore_qp(id, &record, later.wake_token)? {
                    later.failed_qps.push(id);
                }
            }
        }
        Ok(())
    }

    /// Returns false if the QP cannot go on.
    fn restore_qp(&mut self, id: QpId, record: &Record, wake_token: u32) -> Result<bool> {
        require(
            self.objects.rename_qp(id, record.name),
            "a QP's number is impossible",
        )?;
        let progress = &record.progress;
        let (send, receive) = (Cursor::from(progress.send), Cursor::from(progress.receive));
        let attributes = QpAttributes {
            qp_state: QpState(progress.status & status::STATE),
            sq_draining: (progress.status & status::IS_DRAINING != 0).into(),
            sq_psn: send.psn,
            rq_psn: receive.psn,
            ..prefix(&record.detail)
        };
        let is_permitted = self.restore_attributes(id, &attributes)?;

        let (ram, qp) = (&self.objects.ram, &mut self.objects.qps[id]);
        qp.send.resume_at(send.head);
        qp.send_wake.continue_from(wake_token);
        if let Receives::Own(queue) = &mut qp.receives {
            queue.resume_at(receive.head, wake_token);
        }
        qp.saved.start_at(send.head);
        // A registration that was run ahead stays, even if its responder has turned all else away.
        qp.saved.keys_changed = progress.keys_changed;
        if progress.is_sending != 0 {
            qp.saved.finished = progress.finished;
            // Only a crash can have left the head behind, and none leaves a stock driver's state.
            if qp.send.ring().layout() == Layout::Stamped {
                let _ = qp.send.retire(ram, 0);
            }
        }
        let in_doubt = match progress.is_sending {
            // A UC responder follows any sequence number, and knows a snapshot's messages only as repeats.
            _ if (qp.kind, qp.state()) == (QpType::UC, QpState::RTS) => u32::MAX,
            0 => 0,
            _ => (progress.begun.wrapping_sub(send.head) as i32).max(0) as u32,
        };
        if in_doubt > 0 {
            // A broken ring is reported by the QP's first turn.
            qp.requester.begun = in_doubt.min(qp.send.waiting(ram).unwrap_or(0));
        }
        qp.requester.may_be_behind = qp.kind == QpType::RC;
        qp.responder.is_established = progress.status & status::IS_ESTABLISHED != 0;
        qp.responder.has_reached_last_wqe = progress.status & status::HAS_REACHED_LAST_WQE != 0;

        require(
            progress.atomics < 2 * ORIGINALS,
            "a QP's count of atomics is impossible",
        )?;
        qp.saved.atomics = progress.atomics;
        for number in progress.atomics.saturating_sub(ORIGINALS)..progress.atomics {
            let place = u64::from(number % ORIGINALS) * size_of::<Original>() as u64;
            let Original { psn, value } = ram.read(qp.saved.record + ORIGINALS_OFFSET + place)?;
            qp.responder
                .remember_original(psn, u64::from_le_bytes(value));
        }
        if receive.holds_receive {
            self.objects.restore_held_receive(id)?;
        }
        self.backend.qp_restored(&self.objects, id);
        let ran_on_adapter =
            progress.status & status::IS_ON_ADAPTER != 0 && self.objects.qps[id].can_receive();
        Ok(is_permitted && !receive.is_in_atomic && !ran_on_adapter)
    }
}

/// What must wait until all objects are there, and what they have in common.
struct Later {
    windows: Vec<(MrId, MrDetail)>,
    failed_qps: Vec<QpId>,
    unordered_srqs: Vec<SrqId>,
    /// A guest rings once for each token, and nobody knows those that it has had.
    wake_token: u32,
    pages_read: u64,
}

impl Default for Later {
    fn default() -> Self {
        Self {
            windows: Vec::new(),
            failed_qps: Vec::new(),
            unordered_srqs: Vec::new(),
            wake_token: random() as u32,
            pages_read: 0,
        }
    }
}

impl Objects {
    fn restore_held_receive(&mut self, id: QpId) -> Result<()> {
        let qp = &mut self.qps[id];
        let held: HeldReceive = self.ram.read(qp.saved.record + HELD_RECEIVE_OFFSET)?;
        let srq = qp
            .srq()
            .ok_or(Error::Invalid("a QP holds a receive of no SRQ"))?;
        let queue = &mut self.srqs[srq].queue;
        let sges = held.sges.get(..held.sge_count as usize);
        let sges = sges.filter(|_| held.sge_count <= queue.max_sge);
        let has_room = queue.ring.in_flight() < queue.ring.ring().entries();
        let sges = sges
            .filter(|_| has_room)
            .ok_or(Error::Invalid("a held receive does not fit its SRQ"))?;
        queue.ring.take();
        qp.responder.hold(&RecvWork {
            wr_id: held.wr_id,
            sges: sges.into(),
            fault: (held.fault != Status::SUCCESS).then_some(Status::LOCAL_QP_OPERATION),
        });
        Ok(())
    }

    /// Publishes the head and the CQEs that a crash has left in the journal.
    fn publish_again(&mut self, entry: &Completions) -> Result<()> {
        if entry.kind == 0 {
            return Ok(());
        }
        let id = self.qps.find(entry.qp_handle)?;
        let (qp, cqes) = (
            &mut self.qps[id],
            self.saved.completions + size_of::<Completions>() as u64,
        );
        let is_send = entry.kind == completions::SENDS;
        let (cq, most) = match entry.kind {
            completions::SENDS => (qp.send_cq, JOURNALLED_SENDS as u32),
            completions::RECEIVES => (qp.recv_cq, 1),
            _ => return Err(Error::Invalid("the journal has completions of no queue")),
        };
        require(entry.count <= most, "the journal has too many completions")?;
        if is_send {
            qp.send.retire(&self.ram, 0)?;
        } else {
            let (queue, ram) = self.recv_queue(id);
            queue.ring.retire(ram, 0)?;
        }
        self.cqs[cq].ring.resume_at(entry.first);
        for index in 0..u64::from(entry.count) {
            let cqe: Cqe = match is_send {
                true => (self
                    .ram
                    .read::<SendCompletion>(cqes + index * size_of::<SendCompletion>() as u64)?)
                .into(),
                false => self.ram.read(cqes)?,
            };
            // The guest may have taken one that is there already.
            if !self.cqs[cq].ring.skip_if_published(&self.ram)? {
                self.complete(id, cq, cqe, true);
            }
        }
        self.close_journal(id, cq);
        Ok(())
    }

    /// A notification that may have been lost is sent again, since one too many does no harm.
    fn resume_arming(&mut self, id: CqId, may_have_lost_events: bool) {
        let cq = &mut self.cqs[id];
        // A broken ring is reported when it is next written.
        if cq.resume_arming(&self.ram, may_have_lost_events) == Ok(true) {
            self.raise(EventType::CQ_NOTIFICATION, id.handle());
        }
    }
}

impl From<SendCompletion> for Cqe {
    #[inline(always)]
    fn from(send: SendCompletion) -> Self {
        Self {
            wr_id: send.wr_id,
            opcode: send.opcode,
            status: send.status,
            byte_len: send.byte_len,
            ..Self::default()
        }
    }
}
