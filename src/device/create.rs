//! Creating objects: every request is checked whole before anything changes.

use pvrdma_backend::objects::{
    Context, Cq, HeldReceive, Mr, Pd, Qp, Receives, RecvQueue, Srq, SrqLine,
};
use pvrdma_backend::{Error, Object, Result};
use pvrdma_ring::abi::command::{
    CreateContext, CreateCq, CreateCqResponse, CreateMr, CreateMrResponse, CreateQp,
    CreateQpResponse, CreateSrq, LegacyCreateQpResponse, MrKind, SrqAttributes,
};
use pvrdma_ring::abi::{Access, KERNEL_CONTEXT, QpAttributes, QpSizes, QpType, VERSION_QP_HANDLE};
use pvrdma_ring::handshake::WakeRequest;
use pvrdma_ring::{Consumer, CqShape, Layout, PageList, QpShape, SrqShape};

use super::{Dialect, Reply, State};

pub(super) fn require(condition: bool, otherwise: &'static str) -> Result<()> {
    condition.then_some(()).ok_or(Error::Invalid(otherwise))
}

impl State {
    /// Finishes the creation of an object that is in its table, or takes it out again.
    fn adopt(&mut self, object: Object) -> Result<()> {
        self.hold_resources(object);
        self.check_quotas(object)
            .and_then(|()| self.backend.create(&mut self.objects, object))
            .inspect_err(|_| self.remove(object))
    }

    fn check_context(&self, context: u32) -> Result<()> {
        if context != KERNEL_CONTEXT {
            self.objects.contexts.find(context)?;
        }
        Ok(())
    }

    pub(super) fn create_context(
        &mut self,
        dialect: Dialect,
        request: CreateContext,
    ) -> Result<u32> {
        let doorbell_page = dialect
            .doorbell_frame
            .map(|first| {
                let page = request.uar_pfn.wrapping_sub(first);
                let is_valid = (1..self.limits.contexts.into()).contains(&page);
                require(is_valid, "the doorbell page is not one of a process").map(|()| page as u32)
            })
            .transpose()?;
        let handle = self.objects.contexts.insert(Context {
            doorbell_page,
            dependents: 0,
        })?;
        self.adopt(Object::Context(handle))?;
        Ok(handle)
    }

    pub(super) fn create_pd(&mut self, context: u32) -> Result<u32> {
        self.check_context(context)?;
        let handle = self.objects.pds.insert(Pd {
            context,
            dependents: 0,
        })?;
        self.adopt(Object::Pd(handle))?;
        Ok(handle)
    }

    pub(super) fn create_mr(
        &mut self,
        request: CreateMr,
        pages: PageList,
    ) -> Result<CreateMrResponse> {
        let mr = self.check_mr(request, pages)?;
        let handle = self.objects.add_mr(mr)?;
        self.adopt(Object::Mr(handle))?;
        let mr = &self.objects.mrs[handle];
        Ok(CreateMrResponse {
            mr_handle: handle,
            lkey: mr.lkey,
            rkey: mr.rkey,
            reserved: 0,
        })
    }

    fn check_mr(&self, request: CreateMr, pages: PageList) -> Result<Mr> {
        let in_kernel = self.objects.pds.find(request.pd_handle)?.context == KERNEL_CONTEXT;
        // Bits that we do not know are hints.
        let access = request.access_flags & Access::all();
        if !Mr::is_plain(access) {
            return Err(Error::Unsupported("a zero-based or on-demand MR"));
        }
        require(
            Mr::is_coherent(access),
            "remote writes need local write access",
        )?;
        require(
            in_kernel || request.kind == MrKind::USER,
            "only the kernel may make this kind of MR",
        )?;
        let mr = Mr {
            pd: request.pd_handle,
            kind: request.kind,
            access,
            lkey: 0,
            rkey: 0,
            start: 0,
            length: 0,
            pages,
            page_limit: request.nchunks,
            valid: true,
        };
        match request.kind {
            MrKind::USER => {
                let spanned = Mr::pages_spanned(request.start, request.length);
                require(
                    spanned == Some(request.nchunks.into()),
                    "the page count does not fit the MR's range",
                )?;
                Ok(Mr {
                    start: request.start,
                    length: request.length,
                    ..mr
                })
            }
            MrKind::DMA => {
                require(
                    Access::LOCAL_WRITE.contains(access),
                    "a DMA MR cannot have remote access",
                )?;
                Ok(Mr {
                    length: u64::MAX,
                    page_limit: 0,
                    ..mr
                })
            }
            MrKind::FAST if self.limits.fast_pages > 0 => {
                let is_valid = (1..=self.limits.fast_pages).contains(&request.nchunks);
                require(is_valid, "the fast MR's page limit is out of range")?;
                Ok(Mr {
                    pages: PageList::with_capacity(request.nchunks as usize),
                    valid: false,
                    ..mr
                })
            }
            _ => Err(Error::Unsupported("this kind of MR")),
        }
    }

    pub(super) fn create_cq(
        &mut self,
        dialect: Dialect,
        request: CreateCq,
        pages: &PageList,
    ) -> Result<CreateCqResponse> {
        self.check_context(request.ctx_handle)?;
        require(request.cqe <= self.limits.cq_depth, "the CQ is too deep")?;
        let shape = CqShape {
            entries: request.cqe,
        };
        let ring = shape.ring(dialect.layout, pages.addresses())?;
        let handle = self.objects.cqs.insert(Cq::new(request.ctx_handle, ring))?;
        self.adopt(Object::Cq(handle))?;
        self.watchdog.add_cq(&self.objects, handle);
        Ok(CreateCqResponse {
            cq_handle: handle,
            cqe: request.cqe,
        })
    }

    pub(super) fn create_srq(
        &mut self,
        dialect: Dialect,
        request: CreateSrq,
        pages: &PageList,
    ) -> Result<u32> {
        let context = self.objects.pds.find(request.pd_handle)?.context;
        // Verbs says that the limit means nothing at creation.
        let SrqAttributes {
            max_wr, max_sge, ..
        } = request.attributes;
        if request.srq_type != 0 {
            return Err(Error::Unsupported("this type of SRQ"));
        }
        require(max_wr <= self.limits.srq_depth, "the SRQ is too deep")?;
        require(max_sge <= self.limits.sges, "too many SGEs")?;
        let ring = SrqShape { max_wr, max_sge }.ring(dialect.layout, pages.addresses())?;
        let handle = self.objects.srqs.insert(Srq {
            context,
            pd: request.pd_handle,
            queue: RecvQueue::new(ring, max_sge),
            limit: 0,
            dependents: 0,
            line: SrqLine::default(),
        })?;
        self.adopt(Object::Srq(handle))?;
        Ok(handle)
    }

    pub(super) fn create_qp(
        &mut self,
        dialect: Dialect,
        request: CreateQp,
        pages: &PageList,
        reply: &mut Reply,
    ) -> Result<()> {
        let qp = self.check_qp(dialect, request, pages)?;
        let handle = self.objects.add_qp(qp)?;
        self.adopt(Object::Qp(handle))?;
        // Its first turn asks the guest for a doorbell.
        self.schedule.look_at(handle);

        let qp = &self.objects.qps[handle];
        let (qpn, sizes) = (qp.number, qp.attributes.sizes);
        if dialect.version < VERSION_QP_HANDLE {
            reply.set_body(LegacyCreateQpResponse { qpn, sizes });
        } else {
            reply.set_body(CreateQpResponse {
                qpn,
                qp_handle: handle,
                sizes,
            });
        }
        Ok(())
    }

    fn check_qp(&self, dialect: Dialect, request: CreateQp, pages: &PageList) -> Result<Qp> {
        let objects = &self.objects;
        let context = objects.pds.find(request.pd_handle)?.context;
        match request.qp_type {
            QpType::RC | QpType::UD => {}
            QpType::GSI => require(context == KERNEL_CONTEXT, "only the kernel may make QP1")?,
            _ => return Err(Error::Unsupported("this type of QP")),
        }
        for cq in [request.send_cq_handle, request.recv_cq_handle] {
            require(
                objects.cqs.find(cq)?.context == context,
                "the CQ is another context's",
            )?;
        }

        let sizes = self.check_sizes(dialect, &request)?;
        let (shape, layout) = (QpShape(sizes), dialect.layout);
        let (pages, send_chunks) = (pages.addresses(), request.send_chunks.into());
        let receives = if request.is_srq != 0 {
            let srq = objects.srqs.find(request.srq_handle)?;
            require(srq.context == context, "the SRQ is another context's")?;
            Receives::Shared(request.srq_handle)
        } else {
            let ring = shape.recv_ring(layout, pages, send_chunks)?;
            Receives::Own(RecvQueue::new(ring, sizes.max_recv_sge))
        };
        Ok(Qp {
            number: 0,
            kind: request.qp_type,
            context,
            pd: request.pd_handle,
            send_cq: request.send_cq_handle,
            recv_cq: request.recv_cq_handle,
            signal_all: request.sq_sig_all != 0,
            attributes: QpAttributes {
                sizes,
                ..QpAttributes::default()
            },
            send: Consumer::new(shape.send_ring(layout, pages, send_chunks)?),
            send_wake: WakeRequest::default(),
            receives,
            held_receive: HeldReceive::default(),
            incarnation: Qp::new_incarnation(),
            established: false,
            last_wqe_reached: false,
            stall: None,
            reach: self.policy.reach.clone(),
        })
    }

    fn check_sizes(&self, dialect: Dialect, request: &CreateQp) -> Result<QpSizes> {
        let mut sizes = request.sizes;
        if dialect.layout == Layout::Stock {
            sizes.max_inline_data = 0;
        }
        if request.is_srq != 0 {
            (sizes.max_recv_wr, sizes.max_recv_sge) = (0, 0);
        }
        let limits = &self.limits;
        require(
            sizes.max_send_wr.max(sizes.max_recv_wr) <= limits.queue_depth,
            "the QP is too deep",
        )?;
        require(
            sizes.max_send_sge.max(sizes.max_recv_sge) <= limits.sges,
            "too many SGEs",
        )?;
        require(
            sizes.max_inline_data <= limits.inline_bytes,
            "too much inline data",
        )?;
        Ok(sizes)
    }
}
