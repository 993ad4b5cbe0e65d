//! The one way in which objects end, for a destroy command, a reset and a VMM that left.
//!
//! The stock driver frees an object's pages whether or not the destroy succeeds, and can orphan
//! objects. So a destroy is never refused for its dependents: it takes them along.

use pvrdma_ring::abi::command::Command;

use crate::device::Device;
use crate::error::Result;
use crate::objects::{Object, Objects, Receives};

/// How many handles one step of a teardown looks at, and how many of those one destruction counts as.
const HANDLES_PER_STEP: u32 = 2048;
const DESTRUCTION_COST: u32 = 32;

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Qp,
    Srq,
    Mr,
    Cq,
    Pd,
    Context,
}

impl Kind {
    /// Each comes before those that it can depend on.
    const ALL: [Self; 6] = [
        Self::Qp,
        Self::Srq,
        Self::Mr,
        Self::Cq,
        Self::Pd,
        Self::Context,
    ];

    pub fn destroyed_by(command: Command) -> Option<Self> {
        Some(match command {
            Command::DESTROY_QP => Self::Qp,
            Command::DESTROY_SRQ => Self::Srq,
            Command::DESTROY_MR => Self::Mr,
            Command::DESTROY_CQ => Self::Cq,
            Command::DESTROY_PD => Self::Pd,
            Command::DESTROY_UC => Self::Context,
            _ => return None,
        })
    }

    /// The object with `handle`, and the first handle of this kind that was never used.
    fn find(self, objects: &Objects, handle: u32) -> (Result<Object>, u32) {
        let Objects {
            qps,
            srqs,
            mrs,
            cqs,
            pds,
            contexts,
            ..
        } = objects;
        match self {
            Self::Qp => (qps.find(handle).map(Object::Qp), qps.end()),
            Self::Srq => (srqs.find(handle).map(Object::Srq), srqs.end()),
            Self::Mr => (mrs.find(handle).map(Object::Mr), mrs.end()),
            Self::Cq => (cqs.find(handle).map(Object::Cq), cqs.end()),
            Self::Pd => (pds.find(handle).map(Object::Pd), pds.end()),
            Self::Context => (contexts.find(handle).map(Object::Context), contexts.end()),
        }
    }
}

/// The destruction of many objects, in steps between which the device's lock is free. By default
/// it is that of all objects.
#[derive(Default)]
pub struct Teardown {
    /// Only what depends on this is to go.
    ancestor: Option<Object>,
    /// The next place to look: an index into [`Kind::ALL`], and a handle.
    kind: usize,
    handle: u32,
}

/// What `object` keeps alive, and how many page addresses it holds.
fn resources(objects: &Objects, object: Object) -> ([Option<Object>; 4], u64) {
    let (parent, pages) = match object {
        Object::Context(_) => (None, 0),
        Object::Pd(pd) => (objects.pds[pd].context.map(Object::Context), 0),
        Object::Mr(mr) => {
            let mr = &objects.mrs[mr];
            (Some(Object::Pd(mr.pd)), mr.page_limit)
        }
        Object::Cq(cq) => {
            let cq = &objects.cqs[cq];
            (cq.context.map(Object::Context), cq.ring.ring().page_count())
        }
        Object::Srq(srq) => {
            let srq = &objects.srqs[srq];
            (Some(Object::Pd(srq.pd)), srq.queue.ring.ring().page_count())
        }
        Object::Qp(qp) => {
            let qp = &objects.qps[qp];
            let (srq, recv_pages) = match &qp.receives {
                Receives::Own(queue) => (None, queue.ring.ring().page_count()),
                Receives::Shared(srq) => (Some(Object::Srq(*srq)), 0),
            };
            let [send_cq, recv_cq] = [qp.send_cq, qp.recv_cq].map(|cq| Some(Object::Cq(cq)));
            let parents = [Some(Object::Pd(qp.pd)), send_cq, recv_cq, srq];
            return (parents, qp.send.ring().page_count() + recv_pages);
        }
    };
    ([parent, None, None, None], pages)
}

fn dependents(objects: &mut Objects, object: Object) -> Option<&mut u32> {
    match object {
        Object::Context(context) => Some(&mut objects.contexts[context].dependents),
        Object::Pd(pd) => Some(&mut objects.pds[pd].dependents),
        Object::Cq(cq) => Some(&mut objects.cqs[cq].dependents),
        Object::Srq(srq) => Some(&mut objects.srqs[srq].dependents),
        Object::Mr(_) | Object::Qp(_) => None,
    }
}

fn depends_on(objects: &Objects, object: Object, ancestor: Object) -> bool {
    let mut parents = resources(objects, object).0.into_iter().flatten();
    parents.any(|parent| parent == ancestor || depends_on(objects, parent, ancestor))
}

impl Device {
    pub(super) fn teardown_of_dependents(&self, kind: Kind, handle: u32) -> Option<Teardown> {
        Some(Teardown {
            ancestor: Some(kind.find(&self.objects, handle).0.ok()?),
            ..Teardown::default()
        })
    }

    /// Takes one step. Returns whether that was the last. No object may be made before then.
    pub fn tear_down(&mut self, teardown: &mut Teardown) -> bool {
        let Teardown {
            ancestor,
            kind,
            handle,
        } = teardown;
        let mut cost = 0;
        while let Some(current) = Kind::ALL.get(*kind)
            && ancestor.is_none_or(|ancestor| {
                dependents(&mut self.objects, ancestor).is_some_and(|count| *count > 0)
            })
        {
            if cost >= HANDLES_PER_STEP {
                return false;
            }
            let (found, end) = current.find(&self.objects, *handle);
            if let Ok(object) = found
                && ancestor.is_none_or(|ancestor| depends_on(&self.objects, object, ancestor))
            {
                self.destroy_leaf(object);
                self.objects.saved.commit(&self.objects.ram);
                cost += DESTRUCTION_COST;
            }
            (cost, *handle) = (cost + 1, *handle + 1);
            if *handle >= end {
                (*kind, *handle) = (*kind + 1, 0);
            }
        }
        true
    }

    /// Its dependents have been torn down.
    pub(super) fn destroy(&mut self, kind: Kind, handle: u32) -> Result<()> {
        self.destroy_leaf(kind.find(&self.objects, handle).0?);
        Ok(())
    }

    pub(super) fn destroy_leaf(&mut self, object: Object) {
        self.objects.stage_removal(object);
        self.backend.destroy(&mut self.objects, object);
        match object {
            Object::Qp(qp) => {
                self.schedule.forget(qp.handle());
                self.detach_from_all_groups(qp);
            }
            Object::Cq(cq) => self.watchdog.remove_cq(cq),
            Object::Context(context) => self.watched_bitmaps.retain(|&other| other != context),
            _ => {}
        }
        self.remove(object);
        self.replace_lost_backend();
    }

    /// Charges a new object to its parents and to the guest's quota.
    pub(super) fn hold_resources(&mut self, object: Object) {
        let (parents, pages) = resources(&self.objects, object);
        self.listed_pages += pages;
        self.count_dependent(parents, 1);
    }

    /// Undoes [`Self::hold_resources`], and takes the object out of its table.
    pub(super) fn remove(&mut self, object: Object) {
        let (parents, pages) = resources(&self.objects, object);
        self.listed_pages -= pages;
        self.count_dependent(parents, -1);
        let objects = &mut self.objects;
        match object {
            Object::Context(id) => drop(objects.contexts.take(id)),
            Object::Pd(id) => drop(objects.pds.take(id)),
            Object::Mr(id) => objects.remove_mr(id),
            Object::Cq(id) => drop(objects.cqs.take(id)),
            Object::Srq(id) => drop(objects.srqs.take(id)),
            Object::Qp(id) => objects.remove_qp(id),
        }
    }

    fn count_dependent(&mut self, parents: [Option<Object>; 4], change: i32) {
        for parent in parents.into_iter().flatten() {
            if let Some(count) = dependents(&mut self.objects, parent) {
                *count = count.strict_add_signed(change);
            }
        }
    }
}
