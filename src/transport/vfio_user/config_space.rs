//! PCI configuration space. The VMM emulates the MSI-X table that is described here.

use pvrdma_ring::abi::{PAGE_SIZE, pci};

use super::interrupts::VECTORS;

pub(super) const SIZE: usize = 256;

const IDS: usize = 0x00;
const COMMAND_AND_STATUS: usize = 0x04;
const CLASS_AND_REVISION: usize = 0x08;
const BARS: usize = 0x10;
const SUBSYSTEM_IDS: usize = 0x2c;
const FIRST_CAPABILITY: usize = 0x34;
const INTERRUPT_LINE: usize = 0x3c;
const MSIX: usize = 0x40;
const MSIX_TABLE: usize = MSIX + 4;
const MSIX_PENDING_BITS: usize = MSIX + 8;

const MEMORY_ENABLED: u32 = 1 << 1;
const BUS_MASTER: u32 = 1 << 2;
const INTX_DISABLED: u32 = 1 << 10;
const HAS_CAPABILITIES: u32 = 1 << 20;
const CLASS_OTHER_NETWORK: u32 = 0x0280 << 16;
const REVISION: u32 = 1;
const MSIX_ID: u32 = 0x11;
const MSIX_ENABLED_AND_MASKED: u32 = 3 << 30;

pub(super) struct ConfigSpace {
    bytes: [u8; SIZE],
    writable: [u8; SIZE],
    bar_sizes: [u32; 3],
}

impl ConfigSpace {
    pub fn new(doorbell_pages: u32) -> Self {
        const PAGE: u32 = PAGE_SIZE as u32;
        let mut bar_sizes = [0; 3];
        bar_sizes[pci::BAR_MSIX as usize] = 2 * PAGE;
        bar_sizes[pci::BAR_REGISTERS as usize] = PAGE;
        bar_sizes[pci::BAR_DOORBELLS as usize] = doorbell_pages.next_power_of_two() * PAGE;
        let (mut bytes, mut writable) = ([0; SIZE], [0; SIZE]);
        let mut define = |offset: usize, value: u32, mask: u32| {
            bytes[offset..][..4].copy_from_slice(&value.to_le_bytes());
            writable[offset..][..4].copy_from_slice(&mask.to_le_bytes());
        };
        let ids = u32::from(pci::DEVICE_ID) << 16 | u32::from(pci::VENDOR_ID);
        define(IDS, ids, 0);
        define(SUBSYSTEM_IDS, ids, 0);
        let switches = MEMORY_ENABLED | BUS_MASTER | INTX_DISABLED;
        define(COMMAND_AND_STATUS, HAS_CAPABILITIES, switches);
        define(CLASS_AND_REVISION, CLASS_OTHER_NETWORK | REVISION, 0);
        // 32-bit BARs, since drivers before version 19 cannot name a higher doorbell page.
        for (index, size) in bar_sizes.into_iter().enumerate() {
            define(BARS + 4 * index, 0, !(size - 1));
        }
        define(FIRST_CAPABILITY, MSIX as u32, 0);
        define(INTERRUPT_LINE, 0, 0xff);
        let last_vector = VECTORS as u32 - 1;
        define(MSIX, last_vector << 16 | MSIX_ID, MSIX_ENABLED_AND_MASKED);
        define(MSIX_TABLE, pci::BAR_MSIX, 0);
        define(MSIX_PENDING_BITS, PAGE | pci::BAR_MSIX, 0);
        Self {
            bytes,
            writable,
            bar_sizes,
        }
    }

    /// 0 for a BAR that does not exist.
    pub fn bar_size(&self, index: u32) -> u64 {
        let size = self.bar_sizes.get(index as usize);
        size.copied().unwrap_or(0).into()
    }

    /// Whether the guest lets the function use its memory.
    pub fn is_bus_master(&self) -> bool {
        u32::from(self.bytes[COMMAND_AND_STATUS]) & BUS_MASTER != 0
    }

    pub fn read(&self, offset: usize, data: &mut [u8]) {
        for (byte, value) in data.iter_mut().zip(self.bytes.iter().skip(offset)) {
            *byte = *value;
        }
    }

    pub fn write(&mut self, offset: usize, data: &[u8]) {
        let places = self.bytes.iter_mut().zip(self.writable).skip(offset);
        for ((byte, mask), value) in places.zip(data) {
            *byte = *byte & !mask | value & mask;
        }
    }
}
