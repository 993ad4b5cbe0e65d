//! Running the commands that made a guest's objects again, for a restore.

use pvrdma_ring::PageList;
use pvrdma_ring::abi::command::Command;

use super::{Response, directory};
use crate::device::Device;
use crate::error::{Result, require};

impl Device {
    /// The object gets `handle`, which must be above all others of its kind. `pages` stand for the
    /// request's directory, if there are any. Returns how many pages the request has listed.
    pub(crate) fn create_again(
        &mut self,
        command: Command,
        handle: u32,
        request: &[u8],
        pages: &[u64],
    ) -> Result<u64> {
        let objects = &mut self.objects;
        match command {
            Command::CREATE_UC => objects.contexts.skip_to(handle)?,
            Command::CREATE_PD => objects.pds.skip_to(handle)?,
            Command::CREATE_MR => objects.mrs.skip_to(handle)?,
            Command::CREATE_CQ => objects.cqs.skip_to(handle)?,
            Command::CREATE_SRQ => objects.srqs.skip_to(handle)?,
            Command::CREATE_QP if handle != objects.gsi_handle() => objects.qps.skip_to(handle)?,
            _ => {}
        }
        self.check_feature(command)?;
        let ram = &self.objects.ram;
        let list = match directory(command, request)? {
            None => PageList::default(),
            Some((address, count)) if pages.is_empty() => {
                PageList::read(ram, address, count.into())?
            }
            Some((_, count)) => {
                require(count as usize == pages.len(), "a record lacks pages")?;
                PageList::copy_of(ram, pages)?
            }
        };
        let listed = list.addresses().len() as u64;
        self.objects.is_restoring = true;
        let created = self.dispatch(request, list, &mut Response::new(command));
        self.objects.is_restoring = false;
        created.map(|_| listed)
    }
}
