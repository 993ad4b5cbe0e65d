//! Saving and restoring what becomes of MRs and windows after they were made.

use std::mem::{offset_of, swap};

use pvrdma_ring::abi::command::{CreateMr, MrKind};
use pvrdma_ring::abi::extension::{Reregister, ReregisterMr};
use pvrdma_ring::abi::{FastRegisterOperands, PAGE_SIZE};
use pvrdma_ring::{GuestRam, PageList};

use super::format::{FRAME_BYTES, FRAMES_OFFSET, MOST_FRAMES, MrDetail, Record, padded, prefix};
use crate::device::Device;
use crate::error::{Error, Result, require};
use crate::objects::{Binding, Mr, MrId, Object, Objects, Pages};

pub(super) fn detail_of(mr: &Mr) -> MrDetail {
    let detail = MrDetail {
        start: mr.start,
        length: mr.length,
        access: mr.access,
        is_in_use: mr.is_valid.into(),
        registration: mr.registration,
        ..MrDetail::default()
    };
    match mr.pages {
        Pages::Window(Some(binding)) => MrDetail {
            address: binding.address,
            is_in_use: 1,
            mr_key: binding.mr_key,
            mr_registration: binding.registration,
            qp_number: binding.qp,
            ..detail
        },
        _ if mr.kind == MrKind::FAST && mr.is_valid => MrDetail {
            page_count: mr.pages().len() as u32,
            ..detail
        },
        _ => detail,
    }
}

/// The pages of a fast MR, and then zeros.
#[inline]
pub(super) fn frames_of(mr: &Mr) -> [[u8; FRAME_BYTES]; MOST_FRAMES] {
    let mut frames = [[0; FRAME_BYTES]; MOST_FRAMES];
    for (frame, page) in frames.iter_mut().zip(mr.pages()) {
        *frame = padded(&(page / PAGE_SIZE));
    }
    frames
}

impl Objects {
    pub(super) fn stage_mr(&mut self, id: MrId) {
        if let Some(record) = self.record_of(Object::Mr(id)) {
            let (mr, transaction) = (&self.mrs[id], &mut self.saved.transaction);
            // The record has it as invalid until the commit, so its pages need no journal.
            if mr.kind == MrKind::FAST && mr.is_valid {
                let frames = &frames_of(mr)[..mr.pages().len()];
                let _ = self.ram.write(record + FRAMES_OFFSET, frames);
            }
            transaction.stage(record + offset_of!(Record, name) as u64, &mr.key);
            transaction.stage(record + offset_of!(Record, detail) as u64, &detail_of(mr));
        }
    }

    /// A peer has invalidated it.
    pub(crate) fn save_invalidation(&mut self, id: MrId) {
        self.stage_mr(id);
        self.saved.commit(&self.ram);
    }

    pub(super) fn stage_reregistration(&mut self, request: ReregisterMr) -> Result<()> {
        let id = self.mrs.find(request.mr_handle)?;
        let (address, mut record) = self.read_record(Object::Mr(id))?;
        if request.changes.contains(Reregister::TRANSLATION) {
            let donor = self.mrs.find(request.donor_handle)?;
            let (address, mut other) = self.read_record(Object::Mr(donor))?;
            swap(&mut record.request, &mut other.request);
            swap(&mut record.page_count, &mut other.page_count);
            swap(&mut record.pages, &mut other.pages);
            self.stage_with_rights(donor, address, other);
        }
        self.stage_with_rights(id, address, record);
        Ok(())
    }

    fn stage_with_rights(&mut self, id: MrId, address: u64, mut record: Record) {
        let mr = &self.mrs[id];
        record.request = padded(&CreateMr {
            pd_handle: mr.pd.handle(),
            access_flags: mr.access,
            ..prefix(&record.request)
        });
        record.detail = padded(&detail_of(mr));
        self.saved.transaction.stage(address, &record);
    }

    /// All MRs are there. A window whose MR has gone or changed stays bound, and leads nowhere.
    pub(super) fn restore_window(&mut self, id: MrId, detail: &MrDetail) {
        let binding = Binding {
            mr_key: detail.mr_key,
            registration: detail.mr_registration,
            address: detail.address,
            qp: detail.qp_number,
        };
        self.rebind_window(id, binding, (detail.start, detail.length), detail.access);
    }

    fn restore_registration(&mut self, id: MrId, detail: &MrDetail) -> Result<()> {
        let request = FastRegisterOperands {
            iova_start: detail.start,
            pl_pdir_dma: 0,
            page_shift: PAGE_SIZE.ilog2(),
            page_list_len: detail.page_count,
            length: u32::try_from(detail.length)
                .map_err(|_| Error::Invalid("a fast MR is too long"))?,
            access_flags: detail.access,
            rkey: self.mrs[id].key,
            reserved: 0,
        };
        let record = self.record_of(Object::Mr(id)).ok_or(Error::NotStarted)?;
        let frames: [[u8; FRAME_BYTES]; MOST_FRAMES] = self.ram.read(record + FRAMES_OFFSET)?;
        let frames = frames.iter().take(detail.page_count as usize);
        let pages =
            Vec::from_iter(frames.map(|frame| u64::from_le_bytes(padded(frame)) * PAGE_SIZE));
        let load = |list: &mut PageList, ram: &GuestRam| {
            PageList::copy_of(ram, &pages).map(|new| *list = new)
        };
        let registered = self.fast_register_from(self.mrs[id].pd, &request, load);
        registered
            .map(drop)
            .map_err(|_| Error::Invalid("a fast MR's registration is impossible"))
    }
}

impl Device {
    /// The MR has just been made from `record`.
    pub(super) fn restore_mr(&mut self, id: MrId, record: &Record) -> Result<()> {
        let detail: MrDetail = prefix(&record.detail);
        require(
            self.objects.rename_mr(id, record.name),
            "an MR's key is impossible",
        )?;
        self.objects.mrs[id].registration = detail.registration;
        match self.objects.mrs[id].kind {
            _ if detail.is_in_use == 0 => {}
            MrKind::FAST => self.objects.restore_registration(id, &detail)?,
            MrKind::CHUNKED => {
                while let Ok((directory, first)) = self.missing_chunks(id.handle()) {
                    self.add_chunks(id.handle(), directory.read_batch(&self.objects.ram, first)?)?;
                }
            }
            _ => {}
        }
        Ok(())
    }
}
