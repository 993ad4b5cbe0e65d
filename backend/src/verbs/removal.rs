//! Outliving the host's device.
//!
//! Some drivers report their removal as an async event. Others, such as rxe, only delete their
//! device node, and then wait until the last user has let go.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use pvrdma_ring::abi::{EventType, PortState, QpAttrMask, QpAttributes, QpState};

use super::Verbs;
use crate::{
    AddressChange, Backend, Clash, Error, Limits, Object, Objects, PortStatus, Progress, Result,
    Turn,
};

/// The index of the watch in [`Backend::descriptors`].
const WATCH: usize = 0;

/// Tells when a device node is deleted.
pub(super) struct NodeWatch {
    /// Its copies share one queue, which is never read: each event is an edge for all of them.
    deletions: OwnedFd,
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

    fn is_deleted(&self) -> bool {
        self.node.metadata().is_ok_and(|node| node.nlink() == 0)
    }
}

/// The backend while the host's device is there, and afterwards one that flushes all work.
pub(super) struct Removable {
    verbs: Option<Verbs>,
    watch: NodeWatch,
    limits: Limits,
    port_afterwards: PortStatus,
}

impl Removable {
    pub fn new(verbs: Verbs, watch: NodeWatch) -> Self {
        Self {
            limits: verbs.limits(),
            port_afterwards: PortStatus {
                state: PortState::DOWN,
                ..verbs.port()
            },
            verbs: Some(verbs),
            watch,
        }
    }

    /// Makes a call that may come upon the news of the removal.
    fn with_verbs<T>(
        &mut self,
        objects: &mut Objects,
        call: impl FnOnce(&mut Verbs, &mut Objects) -> T,
    ) -> Option<T> {
        let result = call(self.verbs.as_mut()?, objects);
        if let Some(verbs) = self.verbs.take_if(|verbs| verbs.is_lost) {
            verbs.give_up(objects);
        }
        Some(result)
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
    fn give_up(mut self, objects: &mut Objects) {
        let device = &self.common.addresses.adapter.device;
        log::error!(target: &objects.name, "{device} is gone; restart the daemon once it is back");
        objects.raise(EventType::DEVICE_FATAL, 0);
        let handles: Vec<_> = objects.qps.iter().map(|(handle, _)| handle).collect();
        for handle in handles {
            objects.fail_qp(handle, None);
            objects.mailbox.post(handle);
            // The host must be done with the buffers before the guest gets them back.
            if let Some(mut host) = self.withdraw_qp(objects, handle) {
                drop((host.qp, host.cq));
                host.sender.abandon(objects, handle, QpState::ERR);
                host.receiver.abandon(objects, handle, QpState::ERR);
            }
        }
    }
}

impl Backend for Removable {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn port(&self) -> PortStatus {
        (self.verbs.as_ref()).map_or(self.port_afterwards, Verbs::port)
    }

    fn change_address(&mut self, change: AddressChange) {
        if let Some(verbs) = &mut self.verbs {
            verbs.change_address(change);
        }
    }

    fn clashes(&self) -> Vec<Clash> {
        self.verbs.as_ref().map_or_else(Vec::new, Verbs::clashes)
    }

    fn link_went_down(&mut self, objects: &mut Objects) {
        if let Some(verbs) = &mut self.verbs {
            verbs.link_went_down(objects);
        }
    }

    fn create(&mut self, objects: &mut Objects, object: Object) -> Result<()> {
        (self.verbs.as_mut().ok_or_else(gone)?).create(objects, object)
    }

    fn destroy(&mut self, objects: &mut Objects, object: Object) {
        self.with_verbs(objects, |verbs, objects| verbs.destroy(objects, object));
    }

    fn modify_qp(
        &mut self,
        objects: &mut Objects,
        qp: u32,
        mask: QpAttrMask,
        attributes: &QpAttributes,
    ) -> Result<()> {
        let modified = self.with_verbs(objects, |verbs, objects| {
            verbs.modify_qp(objects, qp, mask, attributes)
        });
        modified.unwrap_or_else(|| match attributes.qp_state {
            QpState::RESET | QpState::ERR => Ok(()),
            _ => Err(gone()),
        })
    }

    fn advance(&mut self, objects: &mut Objects, qp: u32, turn: &mut Turn) -> Progress {
        match &mut self.verbs {
            Some(verbs) => verbs.advance(objects, qp, turn),
            None if objects.qps[qp].state() == QpState::ERR => objects.flush(qp, turn),
            None => Progress::Idle,
        }
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let others = self.verbs.iter().flat_map(Verbs::descriptors);
        [self.watch.deletions.as_fd()]
            .into_iter()
            .chain(others)
            .collect()
    }

    fn take_events(&mut self, objects: &mut Objects, index: usize, watch: &mut dyn FnMut(u32)) {
        let is_deleted = index == WATCH && self.watch.is_deleted();
        self.with_verbs(objects, |verbs, objects| match index {
            WATCH => verbs.is_lost |= is_deleted,
            _ => verbs.take_events(objects, index - 1, watch),
        });
    }

    fn freeze(&mut self, objects: &mut Objects) {
        if let Some(verbs) = &mut self.verbs {
            verbs.freeze(objects);
        }
    }

    fn memory_changed(&mut self, objects: &Objects) {
        if let Some(verbs) = &mut self.verbs {
            verbs.memory_changed(objects);
        }
    }
}
