//! The PCI function that the stock driver expects.

use super::Capabilities;

pub const VENDOR_ID: u16 = 0x15ad;
pub const DEVICE_ID: u16 = 0x0820;

pub const BAR_MSIX: u32 = 0;
pub const BAR_REGISTERS: u32 = 1;
pub const BAR_DOORBELLS: u32 = 2;

pub const VECTOR_RESPONSE: usize = 0;
pub const VECTOR_EVENT: usize = 1;
pub const VECTOR_CQ: usize = 2;

wire_enum! {
    /// An offset in the register BAR.
    Register(u64) {
        VERSION = 0x00, DSR_LOW = 0x04, DSR_HIGH = 0x08, CONTROL = 0x0c, REQUEST = 0x10,
        ERROR = 0x14, INTERRUPT_CAUSE = 0x18, INTERRUPT_MASK = 0x1c,
    }
}

wire_enum! {
    Control(u32) { ACTIVATE = 0, UNQUIESCE = 1, RESET = 2, }
}

/// Offsets in a doorbell page, and the bits of the words written there.
pub mod doorbell {
    pub const HANDLE_MASK: u32 = 0x00ff_ffff;

    pub const QP: u64 = 0;
    pub const QP_SEND: u32 = 1 << 30;
    pub const QP_RECV: u32 = 1 << 31;

    pub const CQ: u64 = 4;
    pub const CQ_ARM_SOLICITED: u32 = 1 << 29;
    pub const CQ_ARM: u32 = 1 << 30;
    pub const CQ_POLL: u32 = 1 << 31;

    pub const SRQ: u64 = 8;
    pub const SRQ_RECV: u32 = 1 << 30;
}

wire_structs! {
    DeviceRingInfo(16) {
        num_pages: u32,
        reserved: u32,
        pdir_dma: u64,
    }

    /// The device shared region. The driver writes all but the capabilities.
    SharedRegion(280) {
        driver_version: u32,
        reserved: u32,
        guest_os: u64,
        cmd_slot_dma: u64,
        resp_slot_dma: u64,
        event_ring: DeviceRingInfo,
        notification_ring: DeviceRingInfo,
        uar_pfn: u64,
        capabilities: Capabilities,
    }
}
