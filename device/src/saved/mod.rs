//! The state that a device keeps in pages of its guest, current at all times.
//!
//! Guest RAM outlives a daemon, is in every snapshot and migrates. So a restart, a crash, a snapshot
//! and a migration all end in one operation, [`Device::resume`]. The pages are the guest's, and so
//! hostile: a running device never acts on them, and a restore runs the commands' own checks.

mod adapters;
mod commands;
mod format;
mod journal;
mod queues;
mod records;
mod regions;
mod restore;
mod stock;

use std::hash::{BuildHasher, RandomState};

use pvrdma_ring::abi::PAGE_SIZE;
use pvrdma_ring::abi::extension::{Features, KeepState, MAX_SAVED_PAGES};
use pvrdma_ring::{GuestRam, PageList};

use self::format::{Answer, FIXED_PAGES, MAGIC, RECORD_SIZE, Root, VERSION, padded, root};
pub(crate) use self::format::{JOURNALLED_SENDS, SendCompletion};
use self::journal::{Transaction, store, store_double};
pub(crate) use self::queues::SavedQp;
use self::records::{Key, Records};
pub use self::restore::Resumed;
use crate::address::{AddressChange, Token};
use crate::device::Device;
use crate::error::{Error, Result, require};
use crate::objects::ObjectCounts;

/// Where things are in the guest's pages. Without those, the addresses are 0.
#[derive(Default)]
pub(crate) struct Saved {
    root: u64,
    /// The journal of completions.
    completions: u64,
    page_count: usize,
    records: Records,
    /// The next one to use comes last.
    free_records: Vec<u64>,
    transaction: Transaction,
    /// The short page list of the command under way.
    command_pages: Vec<u64>,
    /// After a restore, until the first command: that may have been carried out already.
    last_answer: Option<Box<Answer>>,
    /// What the root was left with, while the device is frozen.
    stop_mark: u64,
    /// What the backend knows the guest by.
    token: Option<Token>,
}

impl Saved {
    fn add_pages(&mut self, pages: &[u64]) {
        (self.root, self.completions) = (pages[0], pages[1]);
        let new = &pages[self.page_count.max(FIXED_PAGES)..];
        self.free_records.extend(records_in(new).rev());
        self.page_count = pages.len();
    }

    pub fn commit(&mut self, ram: &GuestRam) {
        self.transaction.commit(ram, self.root);
    }
}

fn records_in(pages: &[u64]) -> impl DoubleEndedIterator<Item = u64> {
    let offsets = (0..PAGE_SIZE / RECORD_SIZE).map(|index| index * RECORD_SIZE);
    (pages.iter()).flat_map(move |page| offsets.clone().map(move |offset| page + offset))
}

fn check_page_count(count: usize) -> Result<()> {
    let is_possible = (FIXED_PAGES..=MAX_SAVED_PAGES).contains(&count);
    require(is_possible, "saved state cannot have so many pages")
}

/// Never 0.
fn random() -> u64 {
    RandomState::new().hash_one(()).max(1)
}

fn new_secret() -> [u8; 16] {
    padded(&[random(), random()])
}

/// Counts a crash of the daemon against the state at `root`. Two of them end it.
pub fn blame_saved_state(ram: &GuestRam, root: u64) {
    if let Ok(Root {
        magic: MAGIC,
        crashes,
        ..
    }) = ram.read(root)
    {
        store(ram, root!(root, crashes), crashes.saturating_add(1));
    }
}

impl Device {
    /// The address from which [`Self::resume`] finds the state, if the driver has given pages for it.
    pub fn saved_root(&self) -> Option<u64> {
        Some(self.objects.saved.root).filter(|&root| root != 0)
    }

    /// The driver gives its first pages, or more of them.
    pub(crate) fn keep_state(&mut self, request: KeepState, pages: &PageList) -> Result<()> {
        let (objects, pages) = (&mut self.objects, pages.addresses());
        check_page_count(pages.len())?;
        require(!pages.contains(&0), "saved state cannot be at address 0")?;
        if objects.saved.root != 0 {
            let saved = &mut objects.saved;
            let has_grown = pages.len() >= saved.page_count
                && pages[..FIXED_PAGES] == [saved.root, saved.completions];
            require(has_grown, "pages for saved state can only be added")?;
            saved.add_pages(pages);
            (saved.transaction).stage(root!(saved.root, directory), &request.pdir_dma);
            (saved.transaction).stage(root!(saved.root, page_count), &request.nchunks);
            return Ok(());
        }
        if objects.counts() != ObjectCounts::default() || objects.gids.iter().any(Option::is_some) {
            return Err(Error::Invalid(
                "pages for saved state come before any object",
            ));
        }
        let root = Root {
            version: VERSION,
            page_count: request.nchunks,
            directory: request.pdir_dma,
            features: objects.features,
            token: new_secret(),
            is_link_up: objects.is_link_up.into(),
            network: padded(self.identity.network.as_bytes()),
            ..Root::default()
        };
        objects.ram.write(pages[0], &root)?;
        store_double(&objects.ram, root!(pages[0], magic), MAGIC);
        objects.saved.add_pages(pages);
        let (secret, epoch) = (root.token, root.epoch);
        self.identify(Token { secret, epoch });
        Ok(())
    }

    fn identify(&mut self, token: Token) {
        self.objects.saved.token = Some(token);
        (self.backend).change_address(AddressChange::Identify(Some(token)));
    }

    /// The device has just stopped touching the guest's memory, but for this.
    pub(crate) fn save_stop(&mut self) {
        let Some(root) = self.saved_root() else {
            return;
        };
        let (counters, objects) = (self.query_counters(), &mut self.objects);
        let had_events = (objects.channel.as_ref()).is_some_and(|channel| channel.has_events());
        let _ = objects.ram.write(root!(root, counters), &counters);
        store(&objects.ram, root!(root, had_events), had_events.into());
        objects.saved.stop_mark = random();
        store_double(
            &objects.ram,
            root!(root, stop_mark),
            objects.saved.stop_mark,
        );
    }

    /// The device is about to touch the guest's memory again.
    pub(crate) fn save_start(&mut self) {
        if let Some(root) = self.saved_root() {
            store_double(&self.objects.ram, root!(root, stop_mark), 0);
        }
    }

    /// Lets go of the pages. A frozen device leaves them as they are, for the next one.
    pub(crate) fn end_saved_state(&mut self) {
        if let Some(root) = self.saved_root().filter(|_| !self.objects.is_frozen) {
            store_double(&self.objects.ram, root!(root, magic), 0);
        }
        if std::mem::take(&mut self.objects.saved).token.is_some() {
            self.backend.change_address(AddressChange::Identify(None));
        }
    }

    /// Whether a guest can take its state elsewhere, if its driver gives pages for it.
    pub fn can_save(&self) -> bool {
        self.objects.limits.features.contains(Features::SAVED_STATE)
    }
}
