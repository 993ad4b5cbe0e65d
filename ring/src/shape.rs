//! How the rings of a QP, an SRQ and a CQ follow from their sizes and pages.

use crate::abi::{Cqe, PAGE_SIZE, QpSizes, RecvHeader, SendHeader, Sge};
use crate::{Error, Layout, Result, Ring};

fn stride<Header>(body: u64) -> u64 {
    (size_of::<Header>() as u64 + body).next_power_of_two()
}

fn sge_bytes(count: u32) -> u64 {
    u64::from(count) * size_of::<Sge>() as u64
}

fn data_pages(entries: u32, stride: u64) -> u64 {
    u64::from(entries)
        .saturating_mul(stride)
        .div_ceil(PAGE_SIZE)
}

fn split_state(pages: &[u64]) -> Result<(u64, &[u64])> {
    let (state, data) = pages.split_first().ok_or(Error::PageCount(0))?;
    Ok((*state, data))
}

/// A QP's pages: the state page, the send ring, then the receive ring.
#[derive(Clone, Copy, Debug)]
pub struct QpShape(pub QpSizes);

impl QpShape {
    pub fn send_stride(&self) -> u64 {
        stride::<SendHeader>(sge_bytes(self.0.max_send_sge).max(self.0.max_inline_data.into()))
    }

    pub fn send_pages(&self) -> u64 {
        data_pages(self.0.max_send_wr, self.send_stride())
    }

    pub fn recv_pages(&self) -> u64 {
        self.receives().pages() - 1
    }

    /// `send_chunks` is how many pages the guest gave to the send ring.
    pub fn send_ring(
        &self,
        layout: Layout,
        pages: &[u64],
        send_chunks: usize,
    ) -> Result<Ring<SendHeader>> {
        let (state, data) = split_state(pages)?;
        let data = &data[..send_chunks.min(data.len())];
        Ring::new(layout, state, data, self.0.max_send_wr, self.send_stride())
    }

    pub fn recv_ring(
        &self,
        layout: Layout,
        pages: &[u64],
        send_chunks: usize,
    ) -> Result<Ring<RecvHeader>> {
        let (state, data) = split_state(pages)?;
        let data = data.get(send_chunks..).unwrap_or_default();
        let receives = self.receives();
        Ring::new(layout, state, data, receives.max_wr, receives.stride())
    }

    fn receives(&self) -> SrqShape {
        SrqShape {
            max_wr: self.0.max_recv_wr,
            max_sge: self.0.max_recv_sge,
        }
    }
}

/// An SRQ's pages: the state page, then the ring.
#[derive(Clone, Copy, Debug)]
pub struct SrqShape {
    pub max_wr: u32,
    pub max_sge: u32,
}

impl SrqShape {
    pub fn stride(&self) -> u64 {
        stride::<RecvHeader>(sge_bytes(self.max_sge))
    }

    pub fn pages(&self) -> u64 {
        1 + data_pages(self.max_wr, self.stride())
    }

    pub fn ring(&self, layout: Layout, pages: &[u64]) -> Result<Ring<RecvHeader>> {
        let (state, data) = split_state(pages)?;
        Ring::new(layout, state, data, self.max_wr, self.stride())
    }
}

/// A CQ's pages: the state page, then the ring.
#[derive(Clone, Copy, Debug)]
pub struct CqShape {
    pub entries: u32,
}

impl CqShape {
    const STRIDE: u64 = size_of::<Cqe>() as u64;

    pub fn pages(&self) -> u64 {
        1 + data_pages(self.entries, Self::STRIDE)
    }

    pub fn ring(&self, layout: Layout, pages: &[u64]) -> Result<Ring<Cqe>> {
        let (state, data) = split_state(pages)?;
        Ring::new(layout, state, data, self.entries, Self::STRIDE)
    }
}
