//! What a device needs of whatever moves its data.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use pvrdma_ring::abi::{Gid, QpAttrMask, QpAttributes};

use crate::address::{AddressChange, Clash, Destination};
use crate::error::Result;
use crate::limits::Limits;
use crate::objects::{MrId, Object, Objects, QpId};
use crate::queue_pair::{Progress, Turn};
use crate::status::Path;

pub const MAX_DESCRIPTORS: usize = 3;

/// Commands to a device of the host, which are slow, and so run with no lock held.
pub type HostWork = Box<dyn FnOnce() + Send>;

/// Moves one guest's requests and bytes. The device has checked every argument. The methods with a
/// default are for a backend that mirrors the guest's objects on a device of the host.
pub trait Backend: Send {
    fn limits(&self) -> Limits;

    /// What a driver that starts now is told. A restored one may have been told more.
    fn offer(&self) -> Limits {
        self.limits()
    }

    fn change_address(&mut self, change: AddressChange);

    fn clashes(&self) -> Vec<Clash>;

    /// Moves what a QP has to send or receive, and spends the turn's budget on whatever gets done.
    fn serve(&mut self, objects: &mut Objects, qp: QpId, turn: &mut Turn) -> Progress;

    /// The guest's first QP has joined a multicast group, or its last has left.
    fn change_group(&mut self, _group: Gid, _is_member: bool) {}

    /// How a connection that is on no adapter goes, if anywhere, and over TCP to which daemon.
    fn path(&self, _destination: Destination) -> Option<(Path, Option<IpAddr>)> {
        None
    }

    /// Why a connection takes `path`, in a few words.
    fn path_reason(&self, _qp: QpId, path: Path) -> &'static str {
        path.usual_reason()
    }

    fn tcp_bytes(&self) -> u64 {
        0
    }

    fn is_port_active(&mut self) -> Result<bool> {
        Ok(true)
    }

    /// Whether a QP in ERR has work with the adapter still, which must complete before the rest.
    fn holds_work(&self, _qp: QpId) -> bool {
        false
    }

    /// `object` has just been added to `objects`, and is taken out again if this fails. A restore
    /// does not call it, nor [`Self::pin`].
    fn create(&mut self, _objects: &mut Objects, _object: Object) -> Result<()> {
        Ok(())
    }

    /// What is left to do for an MR that was just created, before the guest can have it.
    fn pin(&mut self, _objects: &mut Objects, _mr: MrId) -> Result<()> {
        Ok(())
    }

    /// The QP is back from saved state, with its old number.
    fn qp_restored(&mut self, _objects: &Objects, _qp: QpId) {}

    /// `object` is about to be removed, and nothing depends on it any more. After this the
    /// backend makes no completion for it and never touches its memory.
    fn destroy(&mut self, _objects: &mut Objects, _object: Object) {}

    /// The QP is about to get `attributes`, of which `mask` were set by the guest.
    fn modify_qp(
        &mut self,
        _objects: &mut Objects,
        _qp: QpId,
        _mask: QpAttrMask,
        _attributes: &QpAttributes,
    ) -> Result<()> {
        Ok(())
    }

    /// Asked after each step of a command or a teardown, a freeze and a new memory map, until there is
    /// none. Each method that can fail can await it with [`crate::Error::Deferred`].
    fn take_host_work(&mut self, _objects: &mut Objects) -> Option<HostWork> {
        None
    }

    /// A command has its response, and will not be tried again.
    fn command_ended(&mut self) {}

    /// Up to [`MAX_DESCRIPTORS`] that the worker is to sleep on, the same for the backend's life.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    /// Reads descriptor number `index` until it is empty, and names the QPs that have work.
    fn take_events(&mut self, _objects: &mut Objects, _index: usize, _busy: &mut dyn FnMut(QpId)) {}

    /// Asked after each call that takes events. The result takes this backend's place.
    fn successor(&mut self, _objects: &mut Objects) -> Option<Box<dyn Backend>> {
        None
    }

    /// The guest's NIC has gone down, and its addresses are suspended. No more data may move.
    fn link_went_down(&mut self, _objects: &mut Objects) {}

    /// The device has just been frozen: nothing may touch the guest's memory after the host work.
    fn freeze(&mut self, _objects: &mut Objects) {}

    /// The guest's memory map has been replaced.
    fn memory_changed(&mut self, _objects: &Objects) {}
}
