//! Memory windows: keys that work requests point at a part of an MR, with rights of their own.
//!
//! A window has a place in the MR table. Its key never passes [`Objects::region`], so only a
//! responder can use it, by way of [`Objects::through_window`].

use pvrdma_ring::abi::command::MrKind;
use pvrdma_ring::abi::{Access, BindOperands, Sge, Status};

use super::mr::Pages;
use super::{Checked, Mr, MrId, Objects, PdId, Qp};

const WINDOW_RIGHTS: Access = Access::REMOTE_WRITE
    .union(Access::REMOTE_READ)
    .union(Access::REMOTE_ATOMIC);

/// What a window is bound to. The MR is looked up on each use, so it can go at any time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Binding {
    pub mr_key: u32,
    /// The MR's [`Mr::registration`] when the window was bound.
    pub registration: u32,
    /// Where the window's first byte lies in the MR.
    pub address: u64,
    /// The number of the QP that bound it, which alone may use one of type 2.
    pub qp: u32,
}

impl Mr {
    pub(crate) fn is_window(&self) -> bool {
        matches!(self.pages, Pages::Window(_))
    }

    /// Has the windows on it lead nowhere.
    pub(crate) fn end_windows(&mut self) {
        (self.registration, self.windows) = (self.registration.wrapping_add(1), 0);
    }

    /// Whether a request that arrives at `qp` may use or invalidate this key.
    pub(crate) fn answers_on(&self, qp: &Qp) -> bool {
        match self.pages {
            Pages::Window(Some(binding)) if self.kind == MrKind::WINDOW_2 => {
                binding.qp == qp.number
            }
            _ => true,
        }
    }
}

impl Objects {
    /// What a peer's `sge` names, and the rights that this needs. Those are its own unless its key
    /// is that of a window which grants `access` to `qp`.
    #[inline]
    pub(crate) fn through_window(&self, qp: &Qp, sge: Sge, access: Access) -> (Sge, Access) {
        if self.window_count > 0
            && let Some(within) = self.behind_window(qp, &sge, access)
        {
            return (within, Access::MW_BIND);
        }
        (sge, access)
    }

    fn behind_window(&self, qp: &Qp, sge: &Sge, access: Access) -> Option<Sge> {
        let window = self.mr_with_key(sge.lkey)?;
        let Pages::Window(Some(binding)) = window.pages else {
            return None;
        };
        let offset = window.offset_of(qp.pd, sge.addr, sge.length.into(), access)?;
        (window.answers_on(qp) && self.target_of(binding).is_some()).then_some(Sge {
            addr: binding.address + offset,
            length: sge.length,
            lkey: binding.mr_key,
        })
    }

    /// The MR that `binding` leads to, unless that has gone or changed.
    fn target_of(&self, binding: Binding) -> Option<MrId> {
        let id = self.named_by(binding.mr_key)?;
        let mr = &self.mrs[id];
        ((mr.key, mr.registration) == (binding.mr_key, binding.registration)).then_some(id)
    }

    pub(super) fn set_binding(&mut self, window: MrId, binding: Option<Binding>) {
        let old = std::mem::replace(&mut self.mrs[window].pages, Pages::Window(binding));
        if let Pages::Window(Some(old)) = old
            && let Some(mr) = self.target_of(old)
        {
            // A restored window can name a registration that its MR reaches only later.
            self.mrs[mr].windows = self.mrs[mr].windows.saturating_sub(1);
        }
        if let Some(mr) = binding.and_then(|binding| self.target_of(binding)) {
            self.mrs[mr].windows += 1;
        }
    }

    /// A failure leaves the window as it was.
    pub(crate) fn bind_window(&mut self, qp: super::QpId, request: &BindOperands) -> Checked<()> {
        let (qp, access) = (&self.qps[qp], request.access_flags);
        let id = self.named_by(request.rkey).ok_or(Status::MEMORY_BIND)?;
        let window = &self.mrs[id];
        let is_zero_based = access.contains(Access::ZERO_BASED);
        let may_bind = match (window.kind, &window.pages) {
            (MrKind::WINDOW_1, _) => !is_zero_based,
            // A peer may still be using a bound one, which must be invalidated first.
            (MrKind::WINDOW_2, Pages::Window(None)) => request.length > 0,
            _ => false,
        };
        if window.pd != qp.pd || !may_bind {
            return Err(Status::MEMORY_BIND);
        }
        let binding = match request.length {
            0 => None,
            _ => Some(
                self.check_binding(qp.pd, qp.number, request)
                    .ok_or(Status::MEMORY_BIND)?,
            ),
        };
        self.await_copies();
        self.set_binding(id, binding);
        let window = &mut self.mrs[id];
        (window.key, window.access) = (request.rkey, access & WINDOW_RIGHTS);
        window.start = if is_zero_based { 0 } else { request.address };
        window.length = request.length;
        Ok(())
    }

    /// Binds a restored window as it was. Unless its MR would allow that now, it leads nowhere.
    pub(crate) fn rebind_window(
        &mut self,
        id: MrId,
        mut binding: Binding,
        (start, length): (u64, u64),
        access: Access,
    ) {
        let request = BindOperands {
            address: binding.address,
            length,
            mr_key: binding.mr_key,
            access_flags: access,
            ..BindOperands::default()
        };
        if self
            .check_binding(self.mrs[id].pd, binding.qp, &request)
            .is_none()
        {
            // No key has the name 0.
            (binding.mr_key, binding.address) = (0, 0);
        }
        self.set_binding(id, Some(binding));
        let window = &mut self.mrs[id];
        window.access = access & WINDOW_RIGHTS;
        (window.start, window.length) = (if start == 0 { 0 } else { request.address }, length);
    }

    fn check_binding(&self, pd: PdId, qp: u32, request: &BindOperands) -> Option<Binding> {
        let mr = self.mr_with_key(request.mr_key)?;
        let mut needed = Access::MW_BIND;
        needed.set(
            Access::LOCAL_WRITE,
            !Mr::is_coherent(request.access_flags & WINDOW_RIGHTS),
        );
        mr.offset_of(pd, request.address, request.length, needed)?;
        (mr.is_valid && mr.kind != MrKind::FAST).then_some(Binding {
            mr_key: mr.key,
            registration: mr.registration,
            address: request.address,
            qp,
        })
    }
}
