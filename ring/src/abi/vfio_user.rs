//! The messages of the vfio-user protocol that the device needs.

pub const MAJOR_VERSION: u16 = 0;

/// Region indices. Those below 6 are the BARs.
pub const REGION_CONFIG: u32 = 7;
pub const REGION_COUNT: u32 = 9;

/// Indices of the kinds of interrupt.
pub const IRQ_MSIX: u32 = 2;
pub const IRQ_ERROR: u32 = 3;
pub const IRQ_KINDS: u32 = 5;

wire_enum! {
    Request(u16) {
        VERSION = 1, DMA_MAP = 2, DMA_UNMAP = 3, GET_INFO = 4, GET_REGION_INFO = 5,
        GET_IRQ_INFO = 7, SET_IRQS = 8, REGION_READ = 9, REGION_WRITE = 10, RESET = 13,
    }
}

wire_flags! { MessageFlags(u32) { REPLY = 0, NO_REPLY = 4, ERROR = 5, } }
wire_flags! { Permissions(u32) { READ = 0, WRITE = 1, } }
wire_flags! { UnmapFlags(u32) { ALL = 1, } }
wire_flags! { DeviceKind(u32) { RESETTABLE = 0, PCI = 1, } }
wire_flags! { IrqFeatures(u32) { EVENTFD = 0, } }
wire_flags! { IrqAction(u32) { NO_DATA = 0, EVENTFDS = 2, TRIGGER = 5, } }

wire_structs! {
    Header(16) {
        id: u16,
        request: Request,
        /// Of the whole message.
        size: u32,
        flags: MessageFlags,
        errno: u32,
    }

    /// Followed by capabilities in JSON, and a zero byte.
    Version(4) {
        major: u16,
        minor: u16,
    }

    /// Comes with the file that holds the range, if there is one.
    DmaMap(32) {
        argsz: u32,
        permissions: Permissions,
        file_offset: u64,
        address: u64,
        size: u64,
    }

    DmaUnmap(24) {
        argsz: u32,
        flags: UnmapFlags,
        address: u64,
        size: u64,
    }

    DeviceInfo(16) {
        argsz: u32,
        kind: DeviceKind,
        regions: u32,
        irq_kinds: u32,
    }

    RegionInfo(32) {
        argsz: u32,
        permissions: Permissions,
        index: u32,
        capabilities_offset: u32,
        size: u64,
        file_offset: u64,
    }

    IrqInfo(16) {
        argsz: u32,
        features: IrqFeatures,
        index: u32,
        count: u32,
    }

    SetIrqs(20) {
        argsz: u32,
        action: IrqAction,
        index: u32,
        start: u32,
        count: u32,
    }

    /// Followed by the data, in a write and in the reply to a read.
    RegionAccess(16) {
        offset: u64,
        region: u32,
        count: u32,
    }
}
