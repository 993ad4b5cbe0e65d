//! The most that a guest can have.

use pvrdma_ring::abi::extension::Features;
use pvrdma_ring::abi::{Mtu, VERSION_MIN};

pub const MAX_SGES: usize = 16;
pub(crate) const MAX_INLINE_BYTES: usize = 432;
/// Multicast groups, the QPs in one, and those in all together.
pub const MAX_GROUPS: u32 = 8192;
pub(crate) const MAX_GROUP_QPS: u32 = 64;
pub(crate) const MAX_ATTACHMENTS: u32 = 65536;

/// What one guest may have. Its kernel counts as a context, and QP1 as a QP. Depths are powers of
/// two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub contexts: u32,
    pub pds: u32,
    pub mrs: u32,
    pub cqs: u32,
    pub srqs: u32,
    pub qps: u32,
    pub queue_depth: u32,
    pub srq_depth: u32,
    pub cq_depth: u32,
    pub sges: u32,
    pub inline_bytes: u32,
    pub outstanding_reads: u8,
    pub message_bytes: u32,
    /// Also the longest datagram.
    pub mtu: Mtu,
    /// Pages listed by all MRs and rings together, unless a quota says otherwise or twice the
    /// guest's RAM is more. Each costs the daemon 8 bytes at most.
    pub listed_pages: u64,
    pub atomics: bool,
    /// The most pages in one fast registration, or 0 without that feature.
    pub fast_pages: u32,
    /// The oldest ABI version that a driver may speak.
    pub oldest_abi: u32,
    /// What our own driver may ask for.
    pub features: Features,
}

impl Limits {
    /// The device's own limits. A backend can only lower them.
    pub const DEVICE: Self = Self {
        contexts: 1024,
        pds: 32768,
        mrs: 65536,
        cqs: 65536,
        srqs: 8192,
        qps: 32768,
        queue_depth: 16384,
        srq_depth: 16384,
        cq_depth: 1 << 20,
        sges: MAX_SGES as u32,
        inline_bytes: MAX_INLINE_BYTES as u32,
        outstanding_reads: 128,
        message_bytes: 1 << 31,
        mtu: Mtu::BYTES_4096,
        listed_pages: 1 << 24,
        atomics: true,
        fast_pages: 128,
        oldest_abi: VERSION_MIN,
        features: Features::all(),
    };
}
