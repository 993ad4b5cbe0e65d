//! Creating objects: every request is checked whole before anything changes.

use pvrdma_ring::abi::command::{
    CreateContext, CreateCq, CreateCqResponse, CreateMr, CreateMrResponse, CreateQp,
    CreateQpResponse, CreateSrq, LegacyCreateQpResponse, MrKind, SrqAttributes,
};
use pvrdma_ring::abi::{Access, KERNEL_CONTEXT, QpAttributes, QpSizes, QpType, VERSION_QP_HANDLE};
use pvrdma_ring::handshake::WakeRequest;
use pvrdma_ring::{Consumer, CqShape, Layout, PageList, QpShape, SrqShape};

use super::Response;
use crate::device::{Device, NegotiatedAbi};
use crate::error::{Error, Result, require};
use crate::objects::{
    Context, ContextId, Cq, Mr, MrId, Object, Pd, Qp, Receives, RecvQueue, RequesterState,
    ResponderState, Srq,
};

impl Device {
    /// Finishes the creation of an object that is in its table, or takes it out again.
    fn commit(&mut self, object: Object) -> Result<()> {
        self.hold_resources(object);
        self.check_quotas(object)
            .and_then(|()| self.backend.create(&mut self.objects, object))
            .inspect_err(|_| self.remove(object))
    }

    /// None for the kernel's.
    fn find_context(&self, handle: u32) -> Result<Option<ContextId>> {
        (handle != KERNEL_CONTEXT)
            .then(|| self.objects.contexts.find(handle))
            .transpose()
    }

    pub(super) fn create_context(
        &mut self,
        abi: NegotiatedAbi,
        request: CreateContext,
    ) -> Result<u32> {
        let doorbell_page = abi
            .doorbell_frame
            .map(|first| {
                let page = request.uar_pfn.wrapping_sub(first);
                let is_valid = (1..self.objects.limits.contexts.into()).contains(&page);
                require(is_valid, "the doorbell page is not one of a process").map(|()| page as u32)
            })
            .transpose()?;
        let id = self.objects.contexts.add(Context {
            doorbell_page,
            dependents: 0,
        })?;
        self.commit(Object::Context(id))?;
        Ok(id.handle())
    }

    pub(super) fn create_pd(&mut self, context: u32) -> Result<u32> {
        let context = self.find_context(context)?;
        let id = self.objects.pds.add(Pd {
            context,
            dependents: 0,
        })?;
        self.commit(Object::Pd(id))?;
        Ok(id.handle())
    }

    pub(super) fn create_mr(&mut self, request: CreateMr, pages: PageList) -> Result<MrId> {
        let id = self.objects.add_mr(self.check_mr(request, pages)?)?;
        self.commit(Object::Mr(id)).map(|()| id)
    }

    /// `rkey` is the key for peers, or why the backend could not pin the pages.
    pub(super) fn finish_mr(&mut self, id: MrId, rkey: Result<u32>) -> Result<CreateMrResponse> {
        // The device may have been reset while they were pinned.
        let id = self.objects.mrs.find(id.handle())?;
        Ok(CreateMrResponse {
            mr_handle: id.handle(),
            lkey: self.objects.mrs[id].key,
            rkey: rkey.inspect_err(|_| self.destroy_leaf(Object::Mr(id)))?,
            reserved: 0,
        })
    }

    fn check_mr(&self, request: CreateMr, pages: PageList) -> Result<Mr> {
        let pd = self.objects.pds.find(request.pd_handle)?;
        let in_kernel = self.objects.pds[pd].context.is_none();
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
            pd,
            kind: request.kind,
            access,
            key: 0,
            start: 0,
            length: 0,
            pages,
            page_limit: request.nchunks,
            is_valid: true,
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
            MrKind::FAST if self.objects.limits.fast_pages > 0 => {
                let is_valid = (1..=self.objects.limits.fast_pages).contains(&request.nchunks);
                require(is_valid, "the fast MR's page limit is out of range")?;
                Ok(Mr {
                    pages: PageList::with_capacity(request.nchunks as usize),
                    is_valid: false,
                    ..mr
                })
            }
            _ => Err(Error::Unsupported("this kind of MR")),
        }
    }

    pub(super) fn create_cq(
        &mut self,
        abi: NegotiatedAbi,
        request: CreateCq,
        pages: &PageList,
    ) -> Result<CreateCqResponse> {
        let context = self.find_context(request.ctx_handle)?;
        let (entries, limits) = (request.cqe, &self.objects.limits);
        require(entries <= limits.cq_depth, "the CQ is too deep")?;
        let ring = CqShape { entries }.ring(abi.layout, pages.addresses())?;
        let epoch = self.objects.next_epoch();
        let id = self.objects.cqs.add(Cq::new(context, epoch, ring))?;
        self.commit(Object::Cq(id))?;
        self.watchdog.add_cq(&self.objects, id);
        Ok(CreateCqResponse {
            cq_handle: id.handle(),
            cqe: request.cqe,
        })
    }

    pub(super) fn create_srq(
        &mut self,
        abi: NegotiatedAbi,
        request: CreateSrq,
        pages: &PageList,
    ) -> Result<u32> {
        let pd = self.objects.pds.find(request.pd_handle)?;
        let context = self.objects.pds[pd].context;
        // Verbs says that the limit means nothing at creation.
        let SrqAttributes {
            max_wr, max_sge, ..
        } = request.attributes;
        if request.srq_type != 0 {
            return Err(Error::Unsupported("this type of SRQ"));
        }
        let limits = &self.objects.limits;
        require(max_wr <= limits.srq_depth, "the SRQ is too deep")?;
        require(max_sge <= limits.sges, "too many SGEs")?;
        let ring = SrqShape { max_wr, max_sge }.ring(abi.layout, pages.addresses())?;
        let id = self.objects.srqs.add(Srq {
            context,
            pd,
            queue: RecvQueue::new(ring, max_sge),
            limit: 0,
            dependents: 0,
            line: Default::default(),
            sleeping_qps: Default::default(),
        })?;
        self.commit(Object::Srq(id))?;
        Ok(id.handle())
    }

    pub(super) fn create_qp(
        &mut self,
        abi: NegotiatedAbi,
        request: CreateQp,
        pages: &PageList,
        response: &mut Response,
    ) -> Result<()> {
        let qp = self.check_qp(abi, request, pages)?;
        let id = self.objects.add_qp(qp)?;
        self.commit(Object::Qp(id))?;
        // Its first turn asks the guest for a doorbell.
        self.schedule.enqueue(id.handle());

        let qp = &self.objects.qps[id];
        let (qpn, sizes) = (qp.number, qp.attributes.sizes);
        if abi.version < VERSION_QP_HANDLE {
            response.set_body(LegacyCreateQpResponse { qpn, sizes });
        } else {
            response.set_body(CreateQpResponse {
                qpn,
                qp_handle: id.handle(),
                sizes,
            });
        }
        Ok(())
    }

    fn check_qp(&self, abi: NegotiatedAbi, request: CreateQp, pages: &PageList) -> Result<Qp> {
        let objects = &self.objects;
        let pd = objects.pds.find(request.pd_handle)?;
        let context = objects.pds[pd].context;
        match request.qp_type {
            QpType::RC | QpType::UD => {}
            QpType::GSI => require(context.is_none(), "only the kernel may make QP1")?,
            _ => return Err(Error::Unsupported("this type of QP")),
        }
        let find_cq = |handle| {
            let cq = objects.cqs.find(handle)?;
            let owner = objects.cqs[cq].context;
            require(owner == context, "the CQ is another context's").map(|()| cq)
        };
        let send_cq = find_cq(request.send_cq_handle)?;
        let recv_cq = find_cq(request.recv_cq_handle)?;

        let sizes = self.check_sizes(abi, &request)?;
        let (shape, layout) = (QpShape(sizes), abi.layout);
        let (pages, send_chunks) = (pages.addresses(), request.send_chunks.into());
        let receives = if request.is_srq != 0 {
            let srq = objects.srqs.find(request.srq_handle)?;
            let owner = objects.srqs[srq].context;
            require(owner == context, "the SRQ is another context's")?;
            Receives::Shared(srq)
        } else {
            let ring = shape.recv_ring(layout, pages, send_chunks)?;
            Receives::Own(RecvQueue::new(ring, sizes.max_recv_sge))
        };
        Ok(Qp {
            number: 0,
            kind: request.qp_type,
            context,
            pd,
            send_cq,
            recv_cq,
            signal_all: request.sq_sig_all != 0,
            attributes: QpAttributes {
                sizes,
                ..QpAttributes::default()
            },
            send: Consumer::new(shape.send_ring(layout, pages, send_chunks)?),
            send_wake: WakeRequest::default(),
            receives,
            requester: RequesterState::default(),
            responder: ResponderState::default(),
            epoch: 0,
        })
    }

    fn check_sizes(&self, abi: NegotiatedAbi, request: &CreateQp) -> Result<QpSizes> {
        let mut sizes = request.sizes;
        if abi.layout == Layout::Stock {
            sizes.max_inline_data = 0;
        }
        if request.is_srq != 0 {
            (sizes.max_recv_wr, sizes.max_recv_sge) = (0, 0);
        }
        let limits = &self.objects.limits;
        let depth = sizes.max_send_wr.max(sizes.max_recv_wr);
        require(depth <= limits.queue_depth, "the QP is too deep")?;
        let sges = sizes.max_send_sge.max(sizes.max_recv_sge);
        require(sges <= limits.sges, "too many SGEs")?;
        let inline = sizes.max_inline_data;
        require(inline <= limits.inline_bytes, "too much inline data")?;
        Ok(sizes)
    }
}
