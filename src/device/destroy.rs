//! The one way in which objects end, for a destroy command, a reset and a VMM that left.
//!
//! The stock driver frees an object's pages whether or not the destroy succeeds, and can orphan
//! objects. So a destroy is never refused for its dependents: it takes them along.

use pvrdma_backend::objects::Receives;
use pvrdma_backend::{Object, Objects, Result, Table};
use pvrdma_ring::abi::KERNEL_CONTEXT;

use super::State;

/// What `object` keeps alive, and how many page addresses it holds.
fn resources(objects: &Objects, object: Object) -> ([Option<Object>; 4], u64) {
    let context = |handle| (handle != KERNEL_CONTEXT).then_some(Object::Context(handle));
    let (parent, pages) = match object {
        Object::Context(_) => (None, 0),
        Object::Pd(pd) => (context(objects.pds[pd].context), 0),
        Object::Mr(mr) => {
            let mr = &objects.mrs[mr];
            (Some(Object::Pd(mr.pd)), mr.page_limit.into())
        }
        Object::Cq(cq) => {
            let cq = &objects.cqs[cq];
            (context(cq.context), cq.ring.ring().page_count())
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

/// Every object, each before those that it depends on.
fn leaves_first(objects: &Objects) -> Vec<Object> {
    fn all<T>(table: &Table<T>, kind: fn(u32) -> Object) -> impl Iterator<Item = Object> {
        table.iter().map(move |(handle, _)| kind(handle))
    }
    all(&objects.qps, Object::Qp)
        .chain(all(&objects.srqs, Object::Srq))
        .chain(all(&objects.mrs, Object::Mr))
        .chain(all(&objects.cqs, Object::Cq))
        .chain(all(&objects.pds, Object::Pd))
        .chain(all(&objects.contexts, Object::Context))
        .collect()
}

fn depends_on(objects: &Objects, object: Object, ancestor: Object) -> bool {
    let mut parents = resources(objects, object).0.into_iter().flatten();
    parents.any(|parent| parent == ancestor || depends_on(objects, parent, ancestor))
}

impl State {
    pub(super) fn destroy(&mut self, object: Object) -> Result<()> {
        let objects = &mut self.objects;
        match object {
            Object::Context(handle) => objects.contexts.find(handle).map(drop),
            Object::Pd(handle) => objects.pds.find(handle).map(drop),
            Object::Mr(handle) => objects.mrs.find(handle).map(drop),
            Object::Cq(handle) => objects.cqs.find(handle).map(drop),
            Object::Srq(handle) => objects.srqs.find(handle).map(drop),
            Object::Qp(handle) => objects.qps.find(handle).map(drop),
        }?;
        if dependents(objects, object).is_some_and(|count| *count > 0) {
            for other in leaves_first(objects) {
                if depends_on(&self.objects, other, object) {
                    self.destroy_leaf(other);
                }
            }
        }
        self.destroy_leaf(object);
        Ok(())
    }

    pub(super) fn destroy_all(&mut self) {
        for object in leaves_first(&self.objects) {
            self.destroy_leaf(object);
        }
    }

    fn destroy_leaf(&mut self, object: Object) {
        self.backend.destroy(&mut self.objects, object);
        match object {
            Object::Qp(qp) => {
                self.objects.stop_receiving(qp);
                self.schedule.forget(qp);
            }
            Object::Cq(cq) => self.watchdog.remove_cq(cq),
            _ => {}
        }
        self.remove(object);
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
            Object::Context(handle) => drop(objects.contexts.remove(handle)),
            Object::Pd(handle) => drop(objects.pds.remove(handle)),
            Object::Mr(handle) => objects.remove_mr(handle),
            Object::Cq(handle) => drop(objects.cqs.remove(handle)),
            Object::Srq(handle) => drop(objects.srqs.remove(handle)),
            Object::Qp(handle) => objects.remove_qp(handle),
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
