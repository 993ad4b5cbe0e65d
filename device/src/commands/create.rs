//! Creating objects: every request is checked whole before anything changes.

use pvrdma_ring::abi::command::{
    CreateContext, CreateCq, CreateCqResponse, CreateQp, CreateQpResponse, CreateSrq,
    LegacyCreateQpResponse, SrqAttributes,
};
use pvrdma_ring::abi::extension::Features;
use pvrdma_ring::abi::{
    KERNEL_CONTEXT, PAGE_SIZE, QpAttributes, QpSizes, QpType, VERSION_QP_HANDLE,
};
use pvrdma_ring::handshake::WakeRequest;
use pvrdma_ring::{Consumer, CqShape, Layout, PageList, QpShape, SrqShape};

use super::Response;
use crate::device::{Device, NegotiatedAbi};
use crate::error::{Error, Result, require};
use crate::objects::{
    Context, ContextId, Cq, Object, Pd, Qp, Receives, RecvQueue, RequesterState, ResponderState,
    Srq,
};
use crate::send_bitmaps::ContextBitmap;

impl Device {
    /// Finishes the creation of an object that is in its table, or takes it out again.
    pub(super) fn commit(&mut self, object: Object) -> Result<()> {
        self.hold_resources(object);
        self.check_quotas(object)
            .and_then(|()| match self.objects.is_restoring {
                true => Ok(()),
                false => self.backend.create(&mut self.objects, object),
            })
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
        let has_bitmap = self.objects.features.contains(Features::SEND_BITMAP);
        let page = request.uar_pfn.saturating_mul(PAGE_SIZE);
        let send_bitmap = (has_bitmap && page != 0)
            .then(|| ContextBitmap::new(&self.objects.ram, page))
            .transpose()?;
        let id = self.objects.contexts.add(Context {
            doorbell_page,
            send_bitmap,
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
            QpType::UC if objects.features.contains(Features::UC) => {}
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
            is_on_adapter: false,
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
            saved: Default::default(),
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
