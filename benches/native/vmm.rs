//! A VMM that any build of the daemon can serve, so that two builds meet the same guests.

use std::os::unix::net::UnixStream;

use anyhow::Result;
use pvrdma_driver::link::{Link, VhostUser};
use pvrdma_driver::{Guest, Memory, Node, numbered_gid};
use pvrdma_testkit::{Daemon, RAM_SIZE};
use vhost::vhost_user::message::VhostUserHeaderFlag;
use vhost::vhost_user::{VhostUserFrontend, VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use vm_memory::GuestMemoryBackend;

/// Like [`Daemon::node`], without reading the config space, whose layout depends on the carrier.
pub fn boot(daemon: &Daemon, device: usize) -> Result<Node> {
    let mut memory = Memory::new(RAM_SIZE)?;
    let mut link = VhostUser::silent(UnixStream::connect(daemon.socket(device))?, &mut memory)?;
    let frontend = link.frontend();
    frontend.set_owner()?;
    frontend.get_features()?;
    frontend.get_protocol_features()?;
    frontend.set_protocol_features(VhostUserProtocolFeatures::REPLY_ACK)?;
    frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
    let protocol = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
    frontend.set_features(1 << VIRTIO_F_VERSION_1 | protocol)?;
    let regions = memory.ram().memory().iter();
    let table = regions.map(VhostUserMemoryRegionInfo::from_guest_region);
    frontend.set_mem_table(&table.collect::<vhost::Result<Vec<_>>>()?)?;
    link.reset(memory.ram())?;
    Ok(Node::new(Guest::new(memory, link)?, numbered_gid(device))?)
}
