//! The state of a stock driver's device, which gives no pages: written once, for the next daemon.
//!
//! The records are those of any other state. Long page lists are copied too, since this driver does
//! not promise to keep its directories.

use std::time::Instant;

use pvrdma_ring::abi::command::{
    Command, CreateBind, CreateContext, CreateCq, CreateMr, CreateQp, CreateSrq, MrKind, NO_VLAN,
    SrqAttributes,
};
use pvrdma_ring::abi::extension::SAVED_PAGE_LIST;
use pvrdma_ring::abi::{KERNEL_CONTEXT, PAGE_SIZE};
use pvrdma_ring::{Entry, Layout, PartialMapping, Ring};
use zerocopy::{Immutable, IntoBytes};

use super::format::{
    FIXED_PAGES, FRAMES_OFFSET, HELD_RECEIVE_OFFSET, HeldReceive, MAGIC, ORIGINALS_OFFSET,
    Original, Progress, RECORD_SIZE, Record, Root, TABLES_OFFSET, Tables, VERSION, arming, padded,
};
use super::queues::head;
use super::regions::{detail_of, frames_of};
use super::{Saved, new_secret, random};
use crate::address::Token;
use crate::device::Device;
use crate::error::{Error, Result, require};
use crate::objects::{ContextId, CqId, MrId, Objects, QpId, Receives, SrqId};

/// Where the state lies while it is restored, far above any RAM.
const ADDRESS: u64 = 1 << 62;

/// The state as it is being written: its pages, and then its long page lists.
struct Image {
    bytes: Vec<u8>,
    /// The offset of the next record.
    next: u64,
}

impl Image {
    fn put(&mut self, offset: u64, value: &(impl IntoBytes + Immutable + ?Sized)) {
        self.bytes[offset as usize..][..size_of_val(value)].copy_from_slice(value.as_bytes());
    }

    /// Returns the record's offset.
    fn add(&mut self, mut record: Record, pages: &[u64]) -> u64 {
        record.page_count = pages.len() as u32;
        if pages.len() <= SAVED_PAGE_LIST {
            record.pages[..pages.len()].copy_from_slice(pages);
        } else {
            record.pages[0] = self.bytes.len() as u64;
            self.bytes.extend_from_slice(pages.as_bytes());
        }
        let offset = self.next;
        self.put(offset, &record);
        self.next += RECORD_SIZE;
        offset
    }
}

fn record(command: Command, handle: u32, request: &(impl IntoBytes + Immutable)) -> Record {
    Record {
        command,
        handle,
        request: padded(request),
        ..Record::default()
    }
}

fn pages_of<T: Entry>(ring: &Ring<T>) -> Vec<u64> {
    [&[ring.state_page()], ring.data_pages()].concat()
}

fn context_handle(context: Option<ContextId>) -> u32 {
    context.map_or(KERNEL_CONTEXT, ContextId::handle)
}

impl Objects {
    fn export_mr(&self, id: MrId, image: &mut Image) {
        let mr = &self.mrs[id];
        let request = CreateMr {
            start: mr.start,
            length: mr.length,
            pdir_dma: 0,
            pd_handle: mr.pd.handle(),
            access_flags: mr.access,
            kind: mr.kind,
            nchunks: mr.page_limit as u32,
        };
        let record = Record {
            name: mr.key,
            detail: padded(&detail_of(mr)),
            ..record(Command::CREATE_MR, id.handle(), &request)
        };
        if mr.kind == MrKind::FAST {
            let offset = image.add(record, &[]);
            image.put(offset + FRAMES_OFFSET, &frames_of(mr));
        } else {
            image.add(record, mr.pages());
        }
    }

    fn export_cq(&self, id: CqId, image: &mut Image) {
        let cq = &self.cqs[id];
        let pages = pages_of(cq.ring.ring());
        let request = CreateCq {
            ctx_handle: context_handle(cq.context),
            cqe: cq.ring.ring().entries(),
            nchunks: pages.len() as u32,
            ..CreateCq::default()
        };
        let mut record = record(Command::CREATE_CQ, id.handle(), &request);
        record.progress = Progress {
            send: cq.ring.position().into(),
            receive: match cq.armed_by_doorbell() {
                None => 0,
                Some(false) => arming::ANY,
                Some(true) => arming::SOLICITED,
            },
            status: cq.is_broken.into(),
            ..Progress::default()
        };
        image.add(record, &pages);
    }

    fn export_srq(&self, id: SrqId, image: &mut Image) {
        let (srq, (pd, max_wr, max_sge)) = (&self.srqs[id], self.srq_shape(id));
        let pages = pages_of(srq.queue.ring.ring());
        let request = CreateSrq {
            pd_handle: pd.handle(),
            nchunks: pages.len() as u32,
            attributes: SrqAttributes {
                max_wr,
                max_sge,
                ..SrqAttributes::default()
            },
            ..CreateSrq::default()
        };
        let mut record = record(Command::CREATE_SRQ, id.handle(), &request);
        record.progress.receive = head(&srq.queue.ring).into();
        record.progress.status = srq.limit;
        image.add(record, &pages);
    }

    fn export_qp(&self, id: QpId, image: &mut Image) {
        let qp = &self.qps[id];
        let mut pages = pages_of(qp.send.ring());
        if let Receives::Own(queue) = &qp.receives {
            pages.extend_from_slice(queue.ring.ring().data_pages());
        }
        let request = CreateQp {
            pd_handle: qp.pd.handle(),
            send_cq_handle: qp.send_cq.handle(),
            recv_cq_handle: qp.recv_cq.handle(),
            srq_handle: qp.srq().map_or(0, SrqId::handle),
            sizes: qp.attributes.sizes,
            total_chunks: pages.len() as u16,
            send_chunks: qp.send.ring().page_count() as u16,
            sq_sig_all: qp.signal_all.into(),
            qp_type: qp.kind,
            is_srq: qp.srq().is_some().into(),
            ..CreateQp::default()
        };
        let originals = qp.responder.originals.iter().flat_map(|it| it.iter());
        let originals = Vec::from_iter(originals.flatten().map(|&(psn, value)| Original {
            psn,
            value: value.to_le_bytes(),
        }));
        let record = Record {
            name: qp.number,
            progress: Progress {
                atomics: originals.len() as u32,
                ..self.progress_of(id)
            },
            detail: padded(&qp.attributes),
            ..record(Command::CREATE_QP, id.handle(), &request)
        };
        let offset = image.add(record, &pages);
        image.put(offset + ORIGINALS_OFFSET, &originals[..]);
        if let Some(receive) = qp.responder.held() {
            image.put(offset + HELD_RECEIVE_OFFSET, &HeldReceive::from(receive));
        }
    }

    fn export_all(&self, doorbell_frame: u64, image: &mut Image) {
        for id in self.contexts.ids() {
            let page = self.contexts[id].doorbell_page.unwrap_or(0);
            let uar_pfn = doorbell_frame.wrapping_add(page.into());
            let request = CreateContext { uar_pfn };
            image.add(record(Command::CREATE_UC, id.handle(), &request), &[]);
        }
        for id in self.pds.ids() {
            let context = context_handle(self.pds[id].context);
            image.add(record(Command::CREATE_PD, id.handle(), &context), &[]);
        }
        self.mrs.ids().for_each(|id| self.export_mr(id, image));
        self.cqs.ids().for_each(|id| self.export_cq(id, image));
        self.srqs.ids().for_each(|id| self.export_srq(id, image));
        self.qps.ids().for_each(|id| self.export_qp(id, image));
        for (index, entry) in (0..).zip(self.gids.iter()) {
            if let Some(entry) = entry {
                let request = CreateBind {
                    vlan: entry.vlan.map_or(NO_VLAN, u32::from),
                    index,
                    gid: entry.gid,
                    gid_type: self.gid_type,
                    ..CreateBind::default()
                };
                image.add(record(Command::CREATE_BIND, 0, &request), &[]);
            }
        }
    }
}

impl Device {
    /// The stock driver has started, and its state will be exported if the daemon stops. So other
    /// hosts are to wait for this guest then.
    pub fn expect_export(&mut self) {
        let (secret, epoch) = (new_secret(), 0);
        self.identify(Token { secret, epoch });
    }

    /// The state of a frozen device, if that [expects](Self::expect_export) it.
    pub fn export(&self) -> Option<Vec<u8>> {
        let objects = &self.objects;
        let (token, doorbell_frame) = (objects.saved.token?, self.abi?.doorbell_frame?);
        let counts = objects.counts();
        let records = (counts.contexts + counts.pds + counts.mrs + counts.cqs + counts.srqs)
            + (counts.qps + objects.gids.iter().flatten().count());
        let first = FIXED_PAGES as u64 * PAGE_SIZE;
        let size = (first + records as u64 * RECORD_SIZE).next_multiple_of(PAGE_SIZE);
        let mut image = Image {
            bytes: vec![0; size as usize],
            next: first,
        };
        let root = Root {
            magic: MAGIC,
            version: VERSION,
            page_count: (size / PAGE_SIZE) as u32,
            token: token.secret,
            epoch: token.epoch,
            stop_mark: random(),
            is_link_up: objects.is_link_up.into(),
            network: padded(self.identity.network.as_bytes()),
            counters: self.query_counters(),
            ..Root::default()
        };
        let tables = Tables {
            contexts: objects.contexts.extent(),
            pds: objects.pds.extent(),
            mrs: objects.mrs.extent(),
            cqs: objects.cqs.extent(),
            srqs: objects.srqs.extent(),
            qps: objects.qps.extent(),
        };
        image.put(0, &root);
        image.put(TABLES_OFFSET, &tables);
        objects.export_all(doorbell_frame, &mut image);
        Some(image.bytes)
    }

    /// Gives a device that was just started the objects of an exported `state`, whose address does
    /// not count. After a failure the device is reset.
    pub fn import(&mut self, mut state: PartialMapping, now: Instant) -> Result<()> {
        state.address = ADDRESS;
        let objects = &mut self.objects;
        let with_state = objects.ram.clone().with_windows([state]);
        let ram = std::mem::replace(&mut objects.ram, with_state);
        let was_frozen = std::mem::take(&mut objects.is_frozen);
        // Events go to the guest's memory, which a frozen device must leave alone.
        let channel = objects.channel.take_if(|_| was_frozen);
        let imported = self.import_objects(now);

        let objects = &mut self.objects;
        objects.channel = objects.channel.take().or(channel);
        (objects.ram, objects.is_frozen) = (ram, was_frozen);
        objects.saved = Saved {
            token: objects.saved.token,
            ..Saved::default()
        };
        for id in Vec::from_iter(objects.qps.ids()) {
            objects.qps[id].saved.record = 0;
        }
        imported.inspect_err(|_| self.reset())
    }

    fn import_objects(&mut self, now: Instant) -> Result<()> {
        let root = self.read_root(ADDRESS)?;
        let size = u64::from(root.page_count) * PAGE_SIZE;
        let is_whole =
            root.page_count as usize >= FIXED_PAGES && self.objects.ram.span(ADDRESS, size).is_ok();
        require(is_whole, "the state is cut short")?;
        let pages = Vec::from_iter((ADDRESS..ADDRESS + size).step_by(PAGE_SIZE as usize));

        // The driver has sized its arrays by the quotas of its start.
        let tables: Tables = self.objects.ram.read(ADDRESS + TABLES_OFFSET)?;
        let (limits, objects) = (self.objects.limits, &mut self.objects);
        (objects.contexts).start_anew(tables.contexts[0].min(limits.contexts));
        objects.pds.start_anew(tables.pds[0].min(limits.pds + 1));
        objects.mrs.start_anew(tables.mrs[0].min(limits.mrs + 1));
        objects.cqs.start_anew(tables.cqs[0].min(limits.cqs));
        objects.srqs.start_anew(tables.srqs[0].min(limits.srqs));
        objects.qps.start_anew(tables.qps[0].min(limits.qps));
        self.restore_pages(root, &pages, now)?;

        let objects = &mut self.objects;
        objects.contexts.mark_used_below(tables.contexts[1]);
        objects.pds.mark_used_below(tables.pds[1]);
        objects.mrs.mark_used_below(tables.mrs[1]);
        objects.cqs.mark_used_below(tables.cqs[1]);
        objects.srqs.mark_used_below(tables.srqs[1]);
        objects.qps.mark_used_below(tables.qps[1]);
        objects.hide_qp_numbers();
        Ok(())
    }

    /// The pages of a record that cannot hold them all.
    pub(super) fn read_long_list(&self, record: &Record) -> Result<Vec<u64>> {
        if self.abi.is_none_or(|abi| abi.layout != Layout::Stock) {
            return Err(Error::Invalid("a record lists too many pages"));
        }
        let len = u64::from(record.page_count) * size_of::<u64>() as u64;
        let list = (self.objects.ram).span(ADDRESS.saturating_add(record.pages[0]), len)?;
        Ok(list.double_words()?.collect())
    }
}
