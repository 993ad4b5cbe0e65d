//! QEMU's vhost-user-blk as the carrier: looking like a disk that nobody can use.

use std::mem::offset_of;

use pvrdma_ring::GuestRam;
use pvrdma_ring::abi::extension::{CARRIER_BLOCK_SIZE, CARRIER_CONFIG_OFFSET, Config};
use vhost_user_backend::VringState;
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_BLK_SIZE, VIRTIO_BLK_F_RO, VIRTIO_BLK_S_IOERR, virtio_blk_config,
};
use virtio_queue::{QueueOwnedT, QueueT};
use vm_memory::Address;
use zerocopy::IntoBytes;

use super::virtqueue::interrupt;
use super::vring::Memory;

/// Other carriers mask these, or show them to a driver that ignores them.
pub(super) const FEATURES: u64 = 1 << VIRTIO_BLK_F_BLK_SIZE | 1 << VIRTIO_BLK_F_RO;

/// Whether a read of the config space is vhost-user-blk's, which takes all of a disk's at once.
/// The test device reads 16 bytes, and cloud-hypervisor one field.
pub(super) fn is_config_read(offset: u32, size: u32) -> bool {
    offset == 0 && size as usize >= CARRIER_CONFIG_OFFSET
}

/// A disk of no capacity, and then `config`, in fields of features that are not offered.
pub(super) fn config_space(config: &Config) -> Vec<u8> {
    let mut space = vec![0; CARRIER_CONFIG_OFFSET];
    let block_size = CARRIER_BLOCK_SIZE.to_le_bytes();
    space[offset_of!(virtio_blk_config, blk_size)..][..block_size.len()]
        .copy_from_slice(&block_size);
    space.extend(config.as_bytes());
    space
}

/// What was first on the command queue.
#[derive(PartialEq, Eq)]
pub(super) enum Screened {
    Nothing,
    /// A block request, which has been failed and returned to the guest.
    BlockRequest,
    /// A command, which is still on the queue.
    Command,
}

/// Keeps a block request, whose sector would be read as a command's number, from being run.
/// Such a request ends in a status byte, where a command has room for its response.
pub(super) fn screen(vring: &mut VringState<Memory>, ram: &GuestRam) -> Screened {
    let (queue, memory) = (vring.get_queue_mut(), ram.memory());
    let Some(chain) = queue.pop_descriptor_chain(memory) else {
        return Screened::Nothing;
    };
    let head = chain.head_index();
    // The byte may share its descriptor with whole sectors.
    let last = chain.last().filter(|last| last.is_write_only());
    let Some(last) = last.filter(|last| last.len() % 512 == 1) else {
        queue.go_to_previous_position();
        return Screened::Command;
    };
    let status = last.addr().checked_add(u64::from(last.len()) - 1);
    let written = status.is_some_and(|at| ram.write(at.0, &(VIRTIO_BLK_S_IOERR as u8)).is_ok());
    // A guest that broke its own used ring just gets no answer.
    let _ = queue.add_used(memory, head, written.into());
    interrupt(vring, memory);
    Screened::BlockRequest
}
