//! Memory regions and windows: making them, reading a large one's pages, and re-registering.

use pvrdma_ring::abi::Access;
use pvrdma_ring::abi::command::{CreateMr, CreateMrResponse, MrKind};
use pvrdma_ring::abi::extension::{DestroyMr, Features, LoadMrResponse, Reregister, ReregisterMr};
use pvrdma_ring::{ChunkBatch, ChunkDirectory, ChunkList, PageList};

use super::{Response, Stage};
use crate::device::Device;
use crate::error::{Error, Result, require};
use crate::objects::{Mr, MrId, Object, Pages};

impl Device {
    pub(super) fn create_mr(&mut self, request: CreateMr, pages: PageList) -> Result<MrId> {
        let id = self.objects.add_mr(self.check_mr(request, pages)?)?;
        self.commit(Object::Mr(id))?;
        Ok(id)
    }

    /// Has the backend pin a new MR. Returns the next stage, unless the command is done.
    pub(super) fn finish_mr(&mut self, id: MrId, response: &mut Response) -> Result<Option<Stage>> {
        // The device may have been reset while its pages were pinned.
        let id = self.objects.mrs.find(id.handle())?;
        match self.backend.pin(&mut self.objects, id) {
            Err(Error::Deferred) => return Ok(Some(Stage::Pinning(id))),
            pinned => pinned.inspect_err(|_| self.destroy_leaf(Object::Mr(id)))?,
        }
        self.queue_prefault(id);
        let key = self.objects.mrs[id].key;
        response.set_body(CreateMrResponse {
            mr_handle: id.handle(),
            lkey: key,
            rkey: key,
            reserved: 0,
        });
        Ok(None)
    }

    fn check_access(&self, flags: Access) -> Result<Access> {
        let access = self.objects.known_rights(flags);
        if !Mr::is_plain(access) {
            return Err(Error::Unsupported("a zero-based or on-demand MR"));
        } else if access.contains(Access::FLUSH_PERSISTENT) {
            return Err(Error::Unsupported("a flush to persistence"));
        }
        require(
            Mr::is_coherent(access),
            "remote writes need local write access",
        )?;
        Ok(access)
    }

    pub(crate) fn check_mr(&self, request: CreateMr, pages: PageList) -> Result<Mr> {
        let pd = self.objects.pds.find(request.pd_handle)?;
        let in_kernel = self.objects.pds[pd].context.is_none();
        let access = self.check_access(request.access_flags)?;
        require(
            in_kernel || !matches!(request.kind, MrKind::DMA | MrKind::FAST),
            "only the kernel may make this kind of MR",
        )?;
        let mr = Mr {
            pd,
            kind: request.kind,
            access,
            key: 0,
            start: 0,
            length: 0,
            pages: Pages::Listed(pages),
            page_limit: 0,
            is_valid: true,
            is_on_adapter: false,
            registration: 0,
            windows: 0,
        };
        let (start, length) = (request.start, request.length);
        let (spanned, features) = (Mr::pages_spanned(start, length), self.objects.features);
        match request.kind {
            MrKind::USER => {
                require(
                    spanned == Some(request.nchunks.into()),
                    "the page count does not fit the MR's range",
                )?;
                Ok(Mr {
                    start,
                    length,
                    page_limit: request.nchunks.into(),
                    ..mr
                })
            }
            MrKind::CHUNKED if features.contains(Features::LARGE_MRS) => {
                let pages = spanned.ok_or(Error::Invalid("the MR runs past the last address"))?;
                let directory = ChunkDirectory::new(request.pdir_dma, request.nchunks, pages)?;
                Ok(Mr {
                    start,
                    length,
                    pages: Pages::Chunked(ChunkList::new(directory)),
                    page_limit: pages,
                    is_valid: false,
                    ..mr
                })
            }
            MrKind::DMA => {
                require(
                    Access::LOCAL_WRITE.contains(access),
                    "a DMA MR cannot have remote access",
                )?;
                Ok(Mr {
                    length: u64::MAX,
                    pages: Pages::Physical,
                    ..mr
                })
            }
            MrKind::FAST if self.objects.limits.fast_pages > 0 => {
                let is_valid = (1..=self.objects.limits.fast_pages).contains(&request.nchunks);
                require(is_valid, "the fast MR's page limit is out of range")?;
                Ok(Mr {
                    pages: Pages::Listed(PageList::with_capacity(request.nchunks as usize)),
                    page_limit: request.nchunks.into(),
                    is_valid: false,
                    ..mr
                })
            }
            MrKind::WINDOW_1 | MrKind::WINDOW_2 if features.contains(Features::WINDOWS) => Ok(Mr {
                access: Access::empty(),
                pages: Pages::Window(None),
                is_valid: false,
                ..mr
            }),
            _ => Err(Error::Unsupported("this kind of MR")),
        }
    }

    /// Where an MR lists its chunks, and the first of those that the device has yet to read.
    pub(crate) fn missing_chunks(&self, handle: u32) -> Result<(ChunkDirectory, usize)> {
        match &self.objects.mrs[self.objects.mrs.find(handle)?].pages {
            Pages::Chunked(list) if let Some(first) = list.first_missing() => {
                Ok((list.directory(), first))
            }
            _ => Err(Error::Invalid("the MR has all its pages")),
        }
    }

    pub(crate) fn add_chunks(&mut self, handle: u32, batch: ChunkBatch) -> Result<LoadMrResponse> {
        let id = self.objects.mrs.find(handle)?;
        let mr = &mut self.objects.mrs[id];
        if let Pages::Chunked(list) = &mut mr.pages {
            list.append(batch)?;
            mr.is_valid = list.first_missing().is_none();
        }
        self.queue_prefault(id);
        Ok(LoadMrResponse {
            is_complete: self.objects.mrs[id].is_valid.into(),
            reserved: 0,
        })
    }

    /// Returns a large MR's chunks, which take milliseconds to free.
    pub(super) fn destroy_mr(&mut self, request: DestroyMr) -> Result<Option<ChunkList>> {
        let id = self.objects.mrs.find(request.handle)?;
        let mr = &mut self.objects.mrs[id];
        if mr.windows > 0 && request.unless_bound != 0 {
            return Err(Error::HasWindows);
        }
        let chunks = match &mut mr.pages {
            Pages::Chunked(list) => Some(std::mem::replace(list, ChunkList::new(list.directory()))),
            _ => None,
        };
        self.destroy_leaf(Object::Mr(id));
        Ok(chunks)
    }

    fn registered_user_mr(&self, handle: u32) -> Result<MrId> {
        let id = self.objects.mrs.find(handle)?;
        let mr = &self.objects.mrs[id];
        let is_usable = mr.is_valid && matches!(mr.kind, MrKind::USER | MrKind::CHUNKED);
        require(is_usable, "that is no registered user MR").map(|()| id)
    }

    /// The keys stay. New pages come by exchange with another MR, which the guest then destroys.
    pub(super) fn reregister_mr(&mut self, request: ReregisterMr) -> Result<()> {
        let (id, changes) = (self.registered_user_mr(request.mr_handle)?, request.changes);
        let is_known = Reregister::all().contains(changes);
        require(is_known, "an MR cannot be changed in that way")?;
        let (objects, mr) = (&self.objects, &self.objects.mrs[id]);
        let (mut pd, mut access, mut donor) = (mr.pd, mr.access, None);
        if changes.contains(Reregister::PD) {
            pd = objects.pds.find(request.pd_handle)?;
        }
        if changes.contains(Reregister::ACCESS) {
            access = self.check_access(request.access_flags)?;
        }
        if changes.contains(Reregister::TRANSLATION) {
            donor = Some(self.registered_user_mr(request.donor_handle)?);
            require(donor != Some(id), "an MR cannot give pages to itself")?;
        }
        let owner = objects.pds[mr.pd].context;
        let mut others = donor
            .map(|donor| objects.mrs[donor].pd)
            .into_iter()
            .chain([pd]);
        let is_own = others.all(|pd| objects.pds[pd].context == owner);
        require(is_own, "the PD or the pages are another context's")?;

        if let Some(donor) = donor {
            self.objects.exchange_pages(id, donor);
        }
        let (mr, pds) = (&mut self.objects.mrs[id], &mut self.objects.pds);
        pds[mr.pd].dependents -= 1;
        pds[pd].dependents += 1;
        (mr.pd, mr.access) = (pd, access);
        mr.end_windows();
        Ok(())
    }
}
