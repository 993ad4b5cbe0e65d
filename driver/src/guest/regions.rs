//! Large MRs, re-registration and memory windows.

use pvrdma_ring::CHUNK_PAGES;
use pvrdma_ring::abi::command::{Command, CreateMr, MrKind};
use pvrdma_ring::abi::extension::{
    CONTIGUOUS_CHUNK, DestroyMr, LoadMrResponse, Reregister, ReregisterMr,
};
use pvrdma_ring::abi::{Access, PAGE_SIZE};

use super::Guest;
use super::commands::{handle, mr_at};
use crate::{Buffer, Mr, Pd, Placement, Result, Window};

/// How a large MR's pages are listed for the device.
pub struct ChunkListing {
    directory: Buffer,
    tables: Vec<Buffer>,
    start: u64,
    length: u64,
}

impl ChunkListing {
    /// The request that makes the MR.
    pub fn request(&self, pd: Pd, access: Access) -> CreateMr {
        CreateMr {
            start: self.start,
            length: self.length,
            pdir_dma: self.directory.physical(0),
            pd_handle: pd.handle,
            access_flags: access,
            kind: MrKind::CHUNKED,
            nchunks: (self.start / PAGE_SIZE % CHUNK_PAGES) as u32,
        }
    }
}

/// What a re-registration is to change.
#[derive(Clone, Copy, Debug, Default)]
pub struct MrChange {
    pub pd: Option<Pd>,
    pub access: Option<Access>,
    /// An MR with the new range and pages, which gets the old ones.
    pub donor: Option<Mr>,
}

impl Guest {
    /// Lists `length` bytes at `start`, whose page number `n` is `page(n)`. Chunks end at
    /// addresses that are multiples of their size.
    pub fn list_chunks(
        &mut self,
        start: u64,
        length: u64,
        page: impl Fn(u64) -> u64,
    ) -> Result<ChunkListing> {
        let lead = start / PAGE_SIZE % CHUNK_PAGES;
        let end = lead + (start % PAGE_SIZE + length).div_ceil(PAGE_SIZE);
        let (mut entries, mut tables) = (Vec::new(), Vec::new());
        for chunk in (0..end).step_by(CHUNK_PAGES as usize) {
            let places = chunk.max(lead)..end.min(chunk + CHUNK_PAGES);
            let first = page(places.start - lead);
            let pages = places.clone().map(|place| page(place - lead));
            if (pages.clone().zip(0..)).all(|(page, index)| page == first + index * PAGE_SIZE) {
                entries.push(first | CONTIGUOUS_CHUNK);
            } else {
                let table = self.alloc(PAGE_SIZE as usize, Placement::Adjacent)?;
                let at = table.physical((places.start - chunk) as usize * 8);
                self.ram().write(at, &Vec::from_iter(pages)[..])?;
                entries.push(table.physical(0));
                tables.push(table);
            }
        }
        Ok(ChunkListing {
            directory: self.memory.directory(&entries)?,
            tables,
            start,
            length,
        })
    }

    /// The same for a `start` that begins a chunk, where chunk number `n` lies whole at `chunk(n)`.
    pub fn list_huge_pages(
        &mut self,
        start: u64,
        length: u64,
        chunk: impl Fn(u64) -> u64,
    ) -> Result<ChunkListing> {
        let numbers = 0..length.div_ceil(CHUNK_PAGES * PAGE_SIZE);
        let entries = Vec::from_iter(numbers.map(|number| chunk(number) | CONTIGUOUS_CHUNK));
        Ok(ChunkListing {
            directory: self.memory.directory(&entries)?,
            tables: Vec::new(),
            start,
            length,
        })
    }

    pub fn free_listing(&mut self, listing: ChunkListing) {
        for buffer in listing.tables.into_iter().chain([listing.directory]) {
            self.free(buffer);
        }
    }

    /// Frees it with the MR, since a restore reads it again.
    pub fn keep_listing(&mut self, mr: Mr, mut listing: ChunkListing) {
        listing.tables.push(listing.directory);
        self.keep_directory(
            Command::CREATE_MR,
            &[],
            &mr.handle.to_le_bytes(),
            listing.tables,
        );
    }

    /// Has the device read some more of an MR's chunks. Returns whether it has all now.
    pub fn load_mr(&mut self, mr: Mr) -> Result<bool> {
        let response: LoadMrResponse = self.command(Command::LOAD_MR, &handle(mr.handle))?;
        Ok(response.is_complete != 0)
    }

    /// An MR that is of no use before [`Self::load_mr`] is through with it.
    pub fn begin_chunked(&mut self, pd: Pd, listing: &ChunkListing, access: Access) -> Result<Mr> {
        let response = self.command(Command::CREATE_MR, &listing.request(pd, access))?;
        Ok(mr_at(listing.start, response))
    }

    pub fn register_chunked(
        &mut self,
        pd: Pd,
        listing: &ChunkListing,
        access: Access,
    ) -> Result<Mr> {
        let mr = self.begin_chunked(pd, listing, access)?;
        loop {
            match self.load_mr(mr) {
                Ok(false) => {}
                Ok(true) => return Ok(mr),
                Err(error) => return self.deregister(mr).and(Err(error)),
            }
        }
    }

    /// Returns the MR as it is afterwards.
    pub fn reregister(&mut self, mr: Mr, change: MrChange) -> Result<Mr> {
        let mut changes = Reregister::empty();
        changes.set(Reregister::PD, change.pd.is_some());
        changes.set(Reregister::ACCESS, change.access.is_some());
        changes.set(Reregister::TRANSLATION, change.donor.is_some());
        let request = ReregisterMr {
            mr_handle: mr.handle,
            changes,
            pd_handle: change.pd.map_or(0, |pd| pd.handle),
            access_flags: change.access.unwrap_or_default(),
            donor_handle: change.donor.map_or(0, |donor| donor.handle),
            reserved: 0,
        };
        self.command::<()>(Command::REREGISTER_MR, &request)?;
        let address = change.donor.unwrap_or(mr).address;
        Ok(Mr { address, ..mr })
    }

    /// `kind` is `WINDOW_1` or `WINDOW_2`.
    pub fn create_window(&mut self, pd: Pd, kind: MrKind) -> Result<Window> {
        let request = CreateMr {
            pd_handle: pd.handle,
            kind,
            ..Default::default()
        };
        Ok(Window(mr_at(
            0,
            self.command(Command::CREATE_MR, &request)?,
        )))
    }

    /// Like [`Self::deregister`], but refused while a window is bound to the MR.
    pub fn deregister_unless_bound(&mut self, mr: Mr) -> Result<()> {
        let (handle, unless_bound) = (mr.handle, 1);
        self.command(
            Command::DESTROY_MR,
            &DestroyMr {
                handle,
                unless_bound,
            },
        )
    }

    pub fn destroy_window(&mut self, window: Window) -> Result<()> {
        self.deregister(window.0)
    }
}
