//! Outliving the host's device.
//!
//! Some drivers report their removal as an async event. Others, such as rxe, only delete their
//! device node, and then wait until the last user has let go.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use pvrdma_device::{
    AddressChange, Backend, Clash, Error, Limits, Object, Objects, Progress, QpId, Result, Turn,
};
use pvrdma_ring::abi::{EventType, QpAttrMask as Mask, QpAttributes, QpState};

use super::Verbs;

/// Tells when a device node is deleted.
pub(super) struct NodeWatch {
    /// Its copies share one queue, which is never read: each event is an edge for all of them.
    pub deletions: OwnedFd,
    node: File,
}

impl NodeWatch {
    pub fn new(node: &Path) -> io::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
        inotify.add_watch(node.parent().unwrap_or(node), AddWatchFlags::IN_DELETE)?;
        let mut options = File::options();
        Ok(Self {
            deletions: inotify.into(),
            node: options.read(true).custom_flags(libc::O_PATH).open(node)?,
        })
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self {
            deletions: self.deletions.try_clone()?,
            node: self.node.try_clone()?,
        })
    }

    pub fn is_deleted(&self) -> bool {
        self.node.metadata().is_ok_and(|node| node.nlink() == 0)
    }
}

fn gone() -> Error {
    let cause = io::Error::from_raw_os_error(libc::ENODEV);
    Error::host(
        "use its RDMA device (restart the daemon once it is back)",
        cause,
    )
}

impl Verbs {
    pub(super) fn give_up(&mut self, objects: &mut Objects) -> Box<dyn Backend> {
        let device = &self.shared.addresses.adapter.device;
        log::error!(target: objects.name(), "{device} is gone; restart the daemon once it is back");
        objects.raise(EventType::DEVICE_FATAL, 0);
        for id in Vec::from_iter(objects.qps().ids()) {
            objects.fail_qp(id, None);
            objects.wake_qp(id);
            // The host must be done with the buffers before the guest gets them back.
            if let Some(mut host) = self.withdraw_qp(objects, id) {
                host.stop_if_shared();
                drop((host.qp, host.cq));
                host.sender.abandon(objects, id, QpState::ERR);
                host.receiver.abandon(objects, id, QpState::ERR);
            }
        }
        let (limits, watch) = (self.limits(), self.watch.clone());
        Box::new(Removed { limits, watch })
    }
}

/// The backend once the host's device is gone. With it, the device flushes all work.
struct Removed {
    limits: Limits,
    watch: Arc<NodeWatch>,
}

impl Backend for Removed {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn is_port_active(&self) -> bool {
        false
    }

    fn change_address(&mut self, _: AddressChange) {}

    fn clashes(&self) -> Vec<Clash> {
        Vec::new()
    }

    fn create(&mut self, _: &mut Objects, _: Object) -> Result<()> {
        Err(gone())
    }

    fn modify_qp(&mut self, _: &mut Objects, _: QpId, _: Mask, to: &QpAttributes) -> Result<()> {
        match to.qp_state {
            QpState::RESET | QpState::ERR => Ok(()),
            _ => Err(gone()),
        }
    }

    fn serve(&mut self, _: &mut Objects, _: QpId, _: &mut Turn) -> Progress {
        Progress::Idle
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.watch.deletions.as_fd()]
    }
}
