//! The descriptors that a description refers to.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};

use anyhow::Context;
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::format::FileIndex;

#[derive(Default)]
pub struct Files(pub(super) Vec<OwnedFd>);

impl Files {
    pub fn add(&mut self, file: impl AsFd) -> io::Result<FileIndex> {
        self.0.push(file.as_fd().try_clone_to_owned()?);
        Ok(self.0.len() - 1)
    }

    /// Adds a file in memory.
    pub fn add_bytes(&mut self, bytes: &[u8]) -> io::Result<FileIndex> {
        let mut file = File::from(memfd_create("pvrdmad-handover", MFdFlags::MFD_CLOEXEC)?);
        file.write_all(bytes)?;
        self.add(file)
    }

    pub fn get(&self, index: FileIndex) -> anyhow::Result<OwnedFd> {
        let file = self.0.get(index).context("a descriptor is missing")?;
        Ok(file.try_clone()?)
    }
}
