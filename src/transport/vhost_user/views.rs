//! Plain views of the mappings that `vhost-user-backend` makes, whose types only it can use.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;

use pvrdma_ring::GuestRam;
use vhost_user_backend::bitmap::MmapLogReg;
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{
    GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, GuestRegionMmap, MmapRegion,
};

use super::vring::Mappings;

/// The same memory, with no second mapping.
pub(super) fn ram_of(mappings: &Mappings) -> io::Result<GuestRam> {
    let view = |region: &GuestRegionMmap<_>| {
        let mut builder = MmapRegionBuilder::new(region.size())
            .with_mmap_prot(region.prot())
            .with_mmap_flags(region.flags());
        if let Some(file) = region.file_offset() {
            builder = builder.with_file_offset(file.clone());
        }
        // SAFETY: that is a mapping of this size, which the `GuestRam` below keeps alive. Views are
        // used only through that.
        let view = unsafe { builder.with_raw_mmap_pointer(region.as_ptr()) }.build();
        GuestRegionMmap::new(view.map_err(io::Error::other)?, region.start_addr())
            .ok_or_else(|| io::Error::from(io::ErrorKind::InvalidInput))
    };
    let views: Vec<_> = mappings.iter().map(view).collect::<io::Result<_>>()?;
    let memory = match views.is_empty() {
        true => GuestMemoryMmap::new(),
        false => GuestMemoryMmap::from_regions(views).map_err(io::Error::other)?,
    };
    Ok(GuestRam::new(memory).kept_alive_by(Arc::new(mappings.clone())))
}

/// The first bytes of a VMM's dirty log.
pub(super) struct LogView {
    /// Declared first, so that it goes before the mapping.
    pub view: Arc<MmapRegion>,
    pub log: Arc<MmapLogReg>,
}

impl LogView {
    /// Panics unless the log has `len` bytes, and that is at least one.
    pub fn new(log: Arc<MmapLogReg>, len: usize) -> io::Result<Self> {
        let (first, _last) = (log[0].as_ptr(), &log[len - 1]);
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the log is a mapping with these bytes, and stays for as long as the view.
        let view = unsafe { MmapRegion::build_raw(first, len, rights, libc::MAP_SHARED) };
        let view = Arc::new(view.map_err(io::Error::other)?);
        Ok(Self { view, log })
    }
}
