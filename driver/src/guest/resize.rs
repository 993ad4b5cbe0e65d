//! Resizing CQs and SRQs. The guest copies the entries that wait, under their old numbers.

use pvrdma_ring::abi::PAGE_SIZE;
use pvrdma_ring::abi::command::Command;
use pvrdma_ring::abi::extension::ResizeQueue;
use pvrdma_ring::guest::{copy_entries, prepare_successor};
use pvrdma_ring::{CqShape, Layout, SrqShape};

use super::Guest;
use crate::{Buffer, Cq, Placement, Result, Srq};

impl Guest {
    /// `entries` is rounded up to a power of two.
    pub fn resize_cq(&mut self, cq: Cq, entries: u32) -> Result<()> {
        let entries = entries.next_power_of_two();
        let shape = CqShape { entries };
        let head = self.cqs.get(cq.handle)?.consumer.position();
        let pages = self.alloc((shape.pages() * PAGE_SIZE) as usize, Placement::Scattered)?;
        let ring = shape.ring(Layout::Stamped, pages.pages())?;
        prepare_successor(self.ram(), &ring, head)?;
        self.move_queue(Command::MOVE_CQ, cq.handle, entries, &pages)?;

        let (ram, consumer) = (self.memory.ram(), &mut self.cqs.get(cq.handle)?.consumer);
        copy_entries(ram, consumer.ring(), &ring, head, consumer.waiting(ram)?)?;
        consumer.move_to(ring);
        self.cqs.replace_pages(&mut self.memory, cq.handle, pages)
    }

    /// `max_wr` is rounded up to a power of two.
    pub fn resize_srq(&mut self, srq: Srq, max_wr: u32) -> Result<()> {
        let (max_wr, max_sge) = (max_wr.next_power_of_two(), self.query_srq(srq)?.max_sge);
        let shape = SrqShape { max_wr, max_sge };
        let pages = self.alloc((shape.pages() * PAGE_SIZE) as usize, Placement::Scattered)?;
        let ring = shape.ring(Layout::Stamped, pages.pages())?;
        let (ram, producer) = (self.memory.ram(), self.srqs.get(srq.handle)?.producer());
        // If these do not fit, the last ones win, and the device accepts once the first are done.
        let posted = producer.unconsumed(ram)?.min(max_wr);
        let head = producer.position().wrapping_sub(posted);
        prepare_successor(ram, &ring, head)?;
        copy_entries(ram, producer.ring(), &ring, head, posted)?;
        self.move_queue(Command::MOVE_SRQ, srq.handle, max_wr, &pages)?;

        self.srqs.get(srq.handle)?.move_to(ring, posted);
        self.srqs.replace_pages(&mut self.memory, srq.handle, pages)
    }

    /// Frees `pages` if the device refuses them.
    fn move_queue(
        &mut self,
        command: Command,
        handle: u32,
        entries: u32,
        pages: &Buffer,
    ) -> Result<()> {
        let request = |pdir_dma| ResizeQueue {
            pdir_dma,
            handle,
            entries,
            nchunks: pages.pages().len() as u32,
            reserved: 0,
        };
        self.command_with_pages(command, pages.pages(), request)
            .inspect_err(|_| self.free(pages.clone()))
    }
}
