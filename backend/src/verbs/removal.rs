//! Outliving the host's device.
//!
//! Some drivers report their removal as an async event. Others, such as rxe, only delete their
//! device node, and then wait until the last user has let go.

use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::Arc;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use pvrdma_device::{
    AddressChange, Backend, Clash, Destination, Error, Limits, Object, Objects, Path, Progress,
    QpId, Result, Turn,
};
use pvrdma_ring::abi::{EventType, Gid, QpAttrMask as Mask, QpAttributes, QpState};

use super::Verbs;
use crate::directory::Member;
use crate::local::Local;

/// Tells when a device node is deleted.
pub(super) struct NodeWatch {
    /// Its copies share one queue, which is never read: each event is an edge for all of them.
    pub deletions: OwnedFd,
    node: File,
}

impl NodeWatch {
    pub fn new(node: &std::path::Path) -> io::Result<Self> {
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
        let (device, goes_on) = (&self.shared.addresses.adapter.device, self.may_do_without());
        log::error!(target: objects.name(), "{device} is gone; restart the daemon once it is back");
        if !goes_on {
            objects.raise(EventType::DEVICE_FATAL, 0);
        }
        for id in Vec::from_iter(objects.qps().ids()) {
            if !goes_on || objects.qps()[id].is_on_adapter() {
                objects.fail_qp(id, goes_on.then_some(EventType::QP_FATAL));
                objects.wake_qp(id);
            }
            self.forget_obstacle(objects, id);
            // The host must be done with the buffers before the guest gets them back.
            if let Some(mut host) = self.withdraw_qp(objects, id) {
                host.stop_if_shared();
                drop((host.windows, host.qp, host.cq));
                host.sender
                    .abandon(&mut self.shared.memory.windows, objects, id, QpState::ERR);
                host.receiver.abandon(objects, id, QpState::ERR);
            }
            objects.set_on_adapter(id, false);
        }
        self.shared.memory.complete_dirty_log(objects);
        let nobody = Member::join(&Arc::default(), "".into(), "", Gid::default());
        let local = std::mem::replace(&mut self.shared.addresses.local, Local::new(nobody, None));
        local.member.lose_adapter();
        Box::new(Removed {
            limits: self.limits(),
            watch: self.watch.clone(),
            local: Some(local).filter(|_| goes_on),
        })
    }
}

/// The backend once the host's device is gone.
struct Removed {
    limits: Limits,
    watch: Arc<NodeWatch>,
    /// None if the guest depended on the host's device. Then all work is flushed.
    local: Option<Local>,
}

impl Backend for Removed {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn is_port_active(&mut self) -> Result<bool> {
        Ok(self.local.is_some())
    }

    fn change_address(&mut self, change: AddressChange) {
        if let Some(local) = &mut self.local {
            local.change_address(change);
        }
    }

    fn change_group(&mut self, group: Gid, is_member: bool) {
        if let Some(local) = &mut self.local {
            local.change_group(group, is_member);
        }
    }

    fn clashes(&self) -> Vec<Clash> {
        self.local.as_ref().map_or(Vec::new(), Local::clashes)
    }

    fn path(&self, destination: Destination) -> Option<(Path, Option<IpAddr>)> {
        self.local.as_ref()?.path(destination)
    }

    fn tcp_bytes(&self) -> u64 {
        self.local.as_ref().map_or(0, Local::tcp_bytes)
    }

    fn create(&mut self, _: &mut Objects, _: Object) -> Result<()> {
        self.local.as_ref().map(drop).ok_or_else(gone)
    }

    fn modify_qp(&mut self, _: &mut Objects, _: QpId, _: Mask, to: &QpAttributes) -> Result<()> {
        match (to.qp_state, &self.local) {
            (QpState::RESET | QpState::ERR, _) | (_, Some(_)) => Ok(()),
            _ => Err(gone()),
        }
    }

    fn serve(&mut self, objects: &mut Objects, qp: QpId, turn: &mut Turn) -> Progress {
        (self.local.as_mut()).map_or(Progress::Idle, |local| local.serve(objects, qp, turn))
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.watch.deletions.as_fd()]
    }
}
