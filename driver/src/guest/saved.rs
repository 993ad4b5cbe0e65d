//! Giving the device pages for its state, and keeping the page directories that it may read again.

use std::collections::HashMap;

use pvrdma_ring::abi::PAGE_SIZE;
use pvrdma_ring::abi::command::Command;
use pvrdma_ring::abi::extension::{Features, KeepState, MAX_SAVED_PAGES, Reregister, ReregisterMr};
use zerocopy::{FromBytes, IntoBytes};

use super::Guest;
use crate::{Buffer, Placement, Result};

const FIRST_PAGES: usize = 8;

#[derive(Clone, Default)]
pub(super) struct SavedState {
    pieces: Vec<Buffer>,
    pages: Vec<u64>,
    directory: Option<Buffer>,
    /// By the command that destroys their object, and its handle.
    directories: HashMap<(Command, u32), Vec<Buffer>>,
}

fn word(bytes: &[u8], index: usize) -> u32 {
    let rest = bytes.get(4 * index..).unwrap_or_default();
    u32::read_from_prefix(rest).map_or(u32::MAX, |(word, _)| word)
}

impl Guest {
    /// The pages in which the device keeps its state, in order.
    pub fn saved_pages(&self) -> &[u64] {
        &self.saved.pages
    }

    /// The device has just been started, and has let go of any earlier pages.
    pub(super) fn begin_saved_state(&mut self) -> Result<()> {
        let old = std::mem::take(&mut self.saved);
        let directories = old.directories.into_values().flatten();
        for buffer in directories.chain(old.pieces).chain(old.directory) {
            self.memory.free(buffer);
        }
        match self.device.features.contains(Features::SAVED_STATE) {
            true => self.give_pages(),
            false => Ok(()),
        }
    }

    /// Doubles them.
    pub(super) fn give_pages(&mut self) -> Result<()> {
        let count = self.saved.pages.len().max(FIRST_PAGES);
        let count = count.min(MAX_SAVED_PAGES - self.saved.pages.len());
        let piece = self.alloc(count * PAGE_SIZE as usize, Placement::Adjacent)?;
        self.saved.pages.extend(piece.pages());
        self.saved.pieces.push(piece);
        let directory = self.memory.directory(&self.saved.pages)?;
        let request = KeepState {
            pdir_dma: directory.physical(0),
            nchunks: self.saved.pages.len() as u32,
            reserved: 0,
        };
        (self.link).command(
            self.memory.ram(),
            Command::KEEP_STATE,
            request.as_bytes(),
            &mut [],
        )?;
        if let Some(old) = self.saved.directory.replace(directory) {
            self.memory.free(old);
        }
        Ok(())
    }

    /// `command` has succeeded, with the pages that `directory` lists.
    pub(super) fn keep_directory(
        &mut self,
        command: Command,
        request: &[u8],
        response: &[u8],
        directory: Vec<Buffer>,
    ) {
        let key = match command {
            _ if self.saved.pages.is_empty() => None,
            Command::CREATE_MR => Some((Command::DESTROY_MR, word(response, 0))),
            Command::CREATE_CQ => Some((Command::DESTROY_CQ, word(response, 0))),
            Command::CREATE_SRQ => Some((Command::DESTROY_SRQ, word(response, 0))),
            Command::CREATE_QP => Some((Command::DESTROY_QP, word(response, 1))),
            Command::MOVE_CQ => Some((Command::DESTROY_CQ, word(request, 2))),
            Command::MOVE_SRQ => Some((Command::DESTROY_SRQ, word(request, 2))),
            _ => None,
        };
        let unused = match key {
            Some(key) => self.saved.directories.insert(key, directory),
            None => Some(directory),
        };
        (unused.into_iter().flatten()).for_each(|buffer| self.memory.free(buffer));
    }

    /// `command` has succeeded. Directories follow their pages.
    pub(super) fn follow_directories(&mut self, command: Command, request: &[u8]) {
        let directories = &mut self.saved.directories;
        if directories.is_empty() {
            return;
        }
        if command == Command::REREGISTER_MR
            && let Ok((request, _)) = ReregisterMr::read_from_prefix(request)
            && request.changes.contains(Reregister::TRANSLATION)
        {
            let [a, b] =
                [request.mr_handle, request.donor_handle].map(|mr| (Command::DESTROY_MR, mr));
            let exchanged = [(b, directories.remove(&a)), (a, directories.remove(&b))];
            directories.extend(
                exchanged
                    .into_iter()
                    .filter_map(|(key, kept)| Some((key, kept?))),
            );
        }
        let unused = directories.remove(&(command, word(request, 0)));
        (unused.into_iter().flatten()).for_each(|buffer| self.memory.free(buffer));
    }
}
