//! A kernel's fast MRs, each of which is a memory window of type 2 on the host.
//!
//! The device checks a registration or an invalidation and applies it to its own MR. The window is
//! then made to match that MR, and never the WQE, so it opens no more than the guest has granted.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pvrdma_device::{ById, Mr, MrId, Objects, Progress, QpId, Reply, Requester, Result};
use pvrdma_ring::GuestRam;
use pvrdma_ring::abi::{Access, PAGE_SIZE, SendFlags, Status};

use super::background::Background;
use super::backing::{Backing, Loan, Way};
use super::host::{self, Mw, Pd, SendList};
use super::memory::{Region, log_as_written};
use super::physical::{BEHIND_WINDOWS, PhysicalMemory, PinnedMr};
use super::send_route::NotNow;

/// A QP that waits for a registration is woken when that ends. Others look so often.
const REGISTRATION_POLL: Duration = Duration::from_millis(5);

const REFUSED: NotNow = NotNow::Answered(Reply::Refused(Status::MEMORY_BIND));

#[derive(Clone, PartialEq, Eq)]
struct Extent {
    range: Range<u64>,
    pages: Vec<u64>,
}

impl Extent {
    fn of(mr: &Mr) -> Self {
        let (range, pages) = (mr.range(), mr.pages().to_vec());
        Self { range, pages }
    }

    fn is_physical(&self) -> bool {
        let first = self.range.start - self.range.start % PAGE_SIZE;
        let wanted = (first..self.range.end).step_by(PAGE_SIZE as usize);
        wanted
            .zip(&self.pages)
            .all(|(wanted, &page)| wanted == page)
    }

    fn is_in(&self, ram: &GuestRam) -> bool {
        (self.pages.iter()).all(|&page| ram.span(page, PAGE_SIZE).is_ok())
    }
}

struct Binding {
    qp: QpId,
    extent: Extent,
    is_writable: bool,
    backing: Backing,
}

impl Binding {
    fn bounce(&self, ram: &GuestRam, way: Way) {
        let Extent { range, pages } = &self.extent;
        let bytes = (range.start % PAGE_SIZE, range.end - range.start);
        self.backing.bounce(ram, pages, bytes, way);
    }

    fn log(&self, ram: &GuestRam) {
        if self.is_writable {
            log_as_written(ram, &self.extent.pages);
        }
    }
}

/// Filled in by the background thread.
type Registration = Arc<Mutex<Option<Result<Backing>>>>;

pub(super) struct Window {
    /// Declared first, since it must go first.
    mw: Mw,
    pd: Arc<Pd>,
    /// Oldest first. All but the last have an invalidation under way, and so has that unless `is_open`.
    bindings: VecDeque<Binding>,
    is_open: bool,
    /// A change to it has failed, so nobody knows what the host has.
    is_spoiled: bool,
    registration: Option<(Extent, Registration)>,
    /// Tells it from earlier windows under the same handle.
    serial: u64,
}

/// A change to a window that the host has yet to complete.
#[derive(Clone, Copy)]
pub(super) struct KeyChange {
    mr: MrId,
    serial: u64,
    is_invalidation: bool,
}

/// What the host has to do for a WQE that has changed a key.
pub(super) enum Step {
    Bind(Backing),
    Invalidate,
}

#[derive(Default)]
pub(super) struct Windows {
    all: ById<MrId, Window>,
    count: u64,
    /// That of the queues, once there is a window.
    background: Background,
    /// The bytes that are registered for one use.
    lent: Arc<AtomicU64>,
}

impl Windows {
    pub fn add(&mut self, id: MrId, mw: Mw, pd: Arc<Pd>, background: &Background) {
        self.background = background.clone();
        self.count += 1;
        let window = Window {
            mw,
            pd,
            bindings: VecDeque::new(),
            is_open: false,
            is_spoiled: false,
            registration: None,
            serial: self.count,
        };
        self.all.insert(id, window);
    }

    /// The host's window ends when the result is dropped.
    pub fn withdraw(&mut self, objects: &Objects, id: MrId) -> Option<Window> {
        let window = self.all.remove(id)?;
        (window.bindings.iter()).for_each(|binding| binding.log(objects.ram()));
        Some(*window)
    }

    fn withdraw_if(&mut self, objects: &Objects, goes: impl Fn(&Binding) -> bool) -> Vec<Window> {
        let ids = (self.all.ids()).filter(|&id| self.all[id].bindings.iter().any(&goes));
        let ids = Vec::from_iter(ids).into_iter();
        ids.filter_map(|id| self.withdraw(objects, id)).collect()
    }

    /// Those that are bound with a QP which ends. Their MRs cannot be registered on the adapter again.
    pub fn withdraw_of_qp(&mut self, objects: &Objects, qp: QpId) -> Vec<Window> {
        match objects.is_kernel_pd(objects.qps()[qp].pd()) {
            true => self.withdraw_if(objects, |binding| binding.qp == qp),
            false => Vec::new(),
        }
    }

    /// Those that reach memory which has left the guest, or are bound to an MR that is `gone`.
    pub fn withdraw_unplugged(&mut self, objects: &Objects, gone: &[PinnedMr]) -> Vec<Window> {
        self.withdraw_if(
            objects,
            |Binding {
                 extent, backing, ..
             }| {
                !extent.is_in(objects.ram()) || gone.iter().any(|mr| Arc::ptr_eq(mr, &backing.mr))
            },
        )
    }

    pub fn complete_dirty_log(&self, ram: &GuestRam) {
        let bindings = self.all.ids().flat_map(|id| &self.all[id].bindings);
        bindings.for_each(|binding| binding.log(ram));
    }

    /// The host's key for the guest's own use of a fast MR.
    pub fn local_key(&self, id: MrId) -> Option<u32> {
        let window = self.all.get(id).filter(|window| window.is_open)?;
        Some(window.bindings.back()?.backing.mr.get()?.lkey)
    }

    /// What it takes for the window of MR `id` to match it, if anything. This can be asked again.
    pub fn plan(
        &mut self,
        requester: &Requester<'_>,
        (id, registers): (MrId, bool),
        physical: Option<&PhysicalMemory>,
        now: Instant,
    ) -> std::result::Result<Option<Step>, NotNow> {
        let mr = &requester.mrs()[id];
        let window = self.all.get_mut(id);
        if !registers {
            return match window.filter(|window| window.is_open || window.is_spoiled) {
                Some(window) if window.is_spoiled || mr.is_valid() => Err(REFUSED),
                open => Ok(open.map(|_| Step::Invalidate)),
            };
        }
        let is_due = mr.is_valid() && mr.is_on_adapter();
        let window = window.filter(|window| is_due && !window.is_open && !window.is_spoiled);
        let (window, extent) = (window.ok_or(REFUSED)?, Extent::of(mr));
        if extent.range.is_empty() {
            return Ok(None);
        } else if extent.is_physical()
            && let Some(mr) = physical.and_then(|memory| memory.find(&extent.range))
        {
            return Ok(Some(Step::Bind(Backing::physical(mr))));
        }
        let waits = NotNow::Later(Progress::Stalled(now + REGISTRATION_POLL));
        if let Some((registered, outcome)) = &window.registration {
            let Some(outcome) = outcome.lock().take() else {
                return Err(waits);
            };
            let is_fit = *registered == extent && extent.is_in(requester.ram());
            window.registration = None;
            match outcome {
                Ok(backing) if is_fit => return Ok(Some(Step::Bind(backing))),
                Ok(backing) => self.background.run(move || drop(backing)),
                Err(error) => {
                    log::warn!(target: requester.name(), "a fast registration fails: {error}");
                    return Err(REFUSED);
                }
            }
        }
        let bytes = extent.pages.len() as u64 * PAGE_SIZE;
        let loan = Loan::new(&self.lent, bytes, requester.ram().size()).ok_or(REFUSED)?;
        let region = Region {
            access: BEHIND_WINDOWS,
            ..Region::of(requester, mr, Access::empty())
        };
        let (pd, waker, outcome) = (
            window.pd.clone(),
            requester.waker(),
            Registration::default(),
        );
        window.registration = Some((extent, outcome.clone()));
        self.background.run(move || {
            let backing = Backing::register(&pd, region, loan);
            *outcome.lock() = Some(backing);
            waker.wake();
        });
        Err(waits)
    }

    pub fn change_of(&self, mr: MrId, step: &Step) -> KeyChange {
        KeyChange {
            mr,
            serial: self.all[mr].serial,
            is_invalidation: matches!(step, Step::Invalidate),
        }
    }

    /// Gives the host a `step` that was just planned, as the send with this id and these flags.
    pub fn post(
        &mut self,
        (objects, qp): (&Objects, QpId),
        (id, step): (MrId, Step),
        (list, host_qp): (&mut SendList, &host::Qp),
        send: (u64, SendFlags),
    ) -> io::Result<()> {
        let (window, mr) = (&mut self.all[id], &objects.mrs()[id]);
        let Step::Bind(backing) = step else {
            window.is_open = false;
            list.push_invalidation(send.0, send.1, &window.mw);
            return Ok(());
        };
        let binding = Binding {
            qp,
            extent: Extent::of(mr),
            is_writable: mr.access().contains(Access::LOCAL_WRITE),
            backing,
        };
        binding.bounce(objects.ram(), Way::FromGuest);
        let host_mr = binding.backing.mr.get().expect("a backing is pinned");
        let target = (host_mr, mr.range(), mr.access() & host::REMOTE_RIGHTS);
        let posted = list.post_with_bind(host_qp, send, (&mut window.mw, mr.key()), target);
        window.bindings.push_back(binding);
        window.is_open = true;
        posted
    }

    /// Comes before the guest sees the change's completion.
    pub fn complete(&mut self, objects: &Objects, change: KeyChange, status: Status) {
        match (self.all.get_mut(change.mr)).filter(|window| window.serial == change.serial) {
            Some(window) if status != Status::SUCCESS => window.is_spoiled = true,
            Some(window) if change.is_invalidation && !window.is_spoiled => {
                let binding = window.bindings.pop_front();
                self.end_binding(objects, binding);
            }
            _ => {}
        }
    }

    /// The host has closed the window with `key` for a peer.
    pub fn invalidated_by_peer(&mut self, objects: &Objects, key: u32) {
        let window = objects.named_by(key).and_then(|id| self.all.get_mut(id));
        if let Some(window) = window.filter(|window| window.is_open && window.mw.key() == key) {
            window.is_open = false;
            let binding = window.bindings.pop_back();
            self.end_binding(objects, binding);
        }
    }

    fn end_binding(&self, objects: &Objects, binding: Option<Binding>) {
        let Some(binding) = binding else {
            return;
        };
        if binding.is_writable {
            binding.bounce(objects.ram(), Way::ToGuest);
        }
        binding.log(objects.ram());
        if binding.backing.is_for_one_use() {
            self.background.run(move || drop(binding));
        }
    }
}
