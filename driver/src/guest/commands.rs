//! Creating, changing and destroying objects.

use std::ops::Range;

use nix::errno::Errno;
use pvrdma_ring::abi::command::{
    Command, CreateBind, CreateContext, CreateCq, CreateCqResponse, CreateMr, CreateMrResponse,
    CreateQp, CreateQpResponse, CreateSrq, DestroyBind, Handle, ModifyQp, ModifySrq, MrKind,
    NO_VLAN, QueryPort, QueryQp, SrqAttributes,
};
use pvrdma_ring::abi::extension::{
    CreateBindWithMac, DoorbellKind, Features, GroupAttachment, SAVED_PAGE_LIST, SetLink,
};
use pvrdma_ring::abi::{
    Access, FastRegisterOperands, Gid, MAX_PAGES, Mac, PAGE_SIZE, PORT, PortAttributes, QpAttrMask,
    QpAttributes, QpState, SrqAttrMask,
};
use pvrdma_ring::guest::write_directory;
use pvrdma_ring::{CqShape, QpShape, SrqShape};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Guest;
use super::queues::{CqQueue, QpQueues, WorkQueue};
use crate::{
    Buffer, Connection, Context, Cq, Error, FastMr, Mr, Pd, Placement, Qp, QpConfig, Result, Srq,
    Transition,
};

pub(super) fn handle(handle: u32) -> Handle {
    Handle {
        handle,
        reserved: 0,
    }
}

fn attachment(qp: Qp, gid: Gid) -> GroupAttachment {
    GroupAttachment {
        qp_handle: qp.handle,
        reserved: 0,
        gid,
    }
}

impl Guest {
    /// Runs any command with any body. The guest does not learn of objects made this way.
    pub fn command<Response: FromBytes + IntoBytes>(
        &mut self,
        command: Command,
        request: &(impl IntoBytes + Immutable + ?Sized),
    ) -> Result<Response> {
        let mut response = Response::new_zeroed();
        let request = request.as_bytes();
        loop {
            match (self.link).command(self.memory.ram(), command, request, response.as_mut_bytes())
            {
                Err(Error::Refused { errno, .. }) if errno == Errno::ENOBUFS as i32 => {
                    self.give_pages()?
                }
                outcome => break outcome?,
            }
        }
        self.follow_directories(command, request);
        Ok(response)
    }

    /// Runs the command that `request` makes from the address of a directory of `pages`.
    pub fn command_with_pages<Request: IntoBytes + Immutable, Response: FromBytes + IntoBytes>(
        &mut self,
        command: Command,
        pages: &[u64],
        request: impl FnOnce(u64) -> Request,
    ) -> Result<Response> {
        let directory = self.memory.directory(pages)?;
        let request = request(directory.physical(0));
        let mut response: Result<Response> = self.command(command, &request);
        match &mut response {
            Ok(response) if pages.len() > SAVED_PAGE_LIST => {
                self.keep_directory(
                    command,
                    request.as_bytes(),
                    response.as_mut_bytes(),
                    vec![directory],
                );
            }
            _ => self.memory.free(directory),
        }
        response
    }

    fn create_with_ring<Request: IntoBytes + Immutable, Response: FromBytes + IntoBytes>(
        &mut self,
        command: Command,
        page_count: u64,
        request: impl FnOnce(u64) -> Request,
    ) -> Result<(Response, Buffer)> {
        let ring = self.alloc((page_count * PAGE_SIZE) as usize, Placement::Scattered)?;
        match self.command_with_pages(command, ring.pages(), request) {
            Ok(response) => Ok((response, ring)),
            Err(error) => {
                self.free(ring);
                Err(error)
            }
        }
    }

    pub fn query_port(&mut self) -> Result<PortAttributes> {
        let request = QueryPort {
            port_num: PORT,
            ..Default::default()
        };
        self.command(Command::QUERY_PORT, &request)
    }

    pub fn bind_gid(&mut self, index: u32, gid: Gid) -> Result<()> {
        self.command(Command::CREATE_BIND, &self.bind_request(index, gid))
    }

    /// Binds `gid` as our driver does for an interface with this MAC, on this VLAN or on `NO_VLAN`.
    pub fn bind_gid_on(&mut self, index: u32, gid: Gid, mac: Mac, vlan: u32) -> Result<()> {
        let request = CreateBindWithMac {
            bind: CreateBind {
                vlan,
                ..self.bind_request(index, gid)
            },
            mac,
            ..Default::default()
        };
        self.command(Command::CREATE_BIND, &request)
    }

    fn bind_request(&self, index: u32, gid: Gid) -> CreateBind {
        CreateBind {
            mtu: 1024,
            vlan: NO_VLAN,
            index,
            gid,
            gid_type: self.device.capabilities.gid_types,
            ..Default::default()
        }
    }

    pub fn set_link(&mut self, is_up: bool) -> Result<()> {
        self.command(
            Command::SET_LINK,
            &SetLink {
                is_up: is_up.into(),
                reserved: 0,
            },
        )
    }

    pub fn unbind_gid(&mut self, index: u32, gid: Gid) -> Result<()> {
        self.command(Command::DESTROY_BIND, &DestroyBind { index, gid })
    }

    pub fn create_context(&mut self) -> Result<Context> {
        let doorbell_page = (1..u32::MAX)
            .find(|page| !self.doorbell_pages.contains(page))
            .ok_or(Error::Exhausted("doorbell pages"))?;
        let has_bitmap = self.device.features.contains(Features::SEND_BITMAP);
        let bitmap = has_bitmap.then(|| self.alloc(1, Placement::Adjacent));
        let bitmap = bitmap.transpose()?;
        let uar_pfn = match &bitmap {
            Some(bitmap) => bitmap.physical(0) / PAGE_SIZE,
            None => self.device.doorbell_frame + u64::from(doorbell_page),
        };
        let created = self.command(Command::CREATE_UC, &CreateContext { uar_pfn });
        match (&created, bitmap) {
            (&Ok(Handle { handle, .. }), Some(page)) => {
                (self.send_bitmaps).insert(&mut self.memory, handle, (), page)?;
            }
            (Err(_), Some(page)) => self.free(page),
            (_, None) => {}
        }
        let Handle { handle, .. } = created?;
        self.doorbell_pages.insert(doorbell_page);
        Ok(Context {
            handle,
            doorbell_page,
        })
    }

    pub fn destroy_context(&mut self, context: Context) -> Result<()> {
        self.doorbell_pages.remove(&context.doorbell_page);
        self.command::<()>(Command::DESTROY_UC, &handle(context.handle))?;
        self.send_bitmaps.remove(&mut self.memory, context.handle);
        Ok(())
    }

    pub fn create_pd(&mut self, context: Context) -> Result<Pd> {
        let Handle { handle, .. } = self.command(Command::CREATE_PD, &handle(context.handle))?;
        Ok(Pd { handle, context })
    }

    pub fn destroy_pd(&mut self, pd: Pd) -> Result<()> {
        self.command(Command::DESTROY_PD, &handle(pd.handle))
    }

    pub fn register(&mut self, pd: Pd, buffer: &Buffer, access: Access) -> Result<Mr> {
        self.register_range(pd, buffer, 0..buffer.len(), access)
    }

    pub fn register_range(
        &mut self,
        pd: Pd,
        buffer: &Buffer,
        range: Range<usize>,
        access: Access,
    ) -> Result<Mr> {
        let start = buffer.address() + range.start as u64;
        let length = range.len() as u64;
        let pages = buffer.pages_of(range);
        if pages.len() as u64 <= MAX_PAGES || !self.device.features.contains(Features::LARGE_MRS) {
            return self.register_pages(pd, pages, start, length, access);
        }
        let listing = self.list_chunks(start, length, |page| pages[page as usize])?;
        let registered = self.register_chunked(pd, &listing, access);
        match &registered {
            Ok(mr) => self.keep_listing(*mr, listing),
            Err(_) => self.free_listing(listing),
        }
        registered
    }

    /// Registers any pages at any address.
    pub fn register_pages(
        &mut self,
        pd: Pd,
        pages: &[u64],
        start: u64,
        length: u64,
        access: Access,
    ) -> Result<Mr> {
        let request = |pdir_dma| CreateMr {
            start,
            length,
            pdir_dma,
            pd_handle: pd.handle,
            access_flags: access,
            kind: MrKind::USER,
            nchunks: pages.len() as u32,
        };
        let response = self.command_with_pages(Command::CREATE_MR, pages, request)?;
        Ok(mr_at(start, response))
    }

    /// A region over all of RAM, at physical addresses.
    pub fn create_dma_mr(&mut self, pd: Pd, access: Access) -> Result<Mr> {
        let request = CreateMr {
            pd_handle: pd.handle,
            access_flags: access,
            kind: MrKind::DMA,
            ..Default::default()
        };
        Ok(mr_at(0, self.command(Command::CREATE_MR, &request)?))
    }

    pub fn create_fast_mr(&mut self, pd: Pd, max_pages: u32) -> Result<FastMr> {
        let request = CreateMr {
            pd_handle: pd.handle,
            kind: MrKind::FAST,
            nchunks: max_pages,
            ..Default::default()
        };
        Ok(FastMr {
            mr: mr_at(0, self.command(Command::CREATE_MR, &request)?),
            directory: self.alloc(2 * PAGE_SIZE as usize, Placement::Scattered)?,
        })
    }

    /// Gives `fast` its next key and the pages of `range`, to take effect by a
    /// [`SendWr::fast_register`](crate::SendWr::fast_register) of the result.
    pub fn map_fast_mr(
        &mut self,
        fast: &mut FastMr,
        buffer: &Buffer,
        range: Range<usize>,
        access: Access,
    ) -> Result<FastRegisterOperands> {
        let pages = buffer.pages_of(range.clone());
        let (root, tables) = fast.directory.pages().split_at(1);
        write_directory(self.ram(), root[0], tables, pages)?;
        let key = fast.mr.rkey & !0xff | fast.mr.rkey.wrapping_add(1) & 0xff;
        (fast.mr.lkey, fast.mr.rkey) = (key, key);
        fast.mr.address = buffer.address() + range.start as u64;
        Ok(FastRegisterOperands {
            iova_start: fast.mr.address,
            pl_pdir_dma: root[0],
            page_shift: PAGE_SIZE.ilog2(),
            page_list_len: pages.len() as u32,
            length: range.len() as u32,
            access_flags: access,
            rkey: key,
            reserved: 0,
        })
    }

    pub fn deregister(&mut self, mr: Mr) -> Result<()> {
        self.command(Command::DESTROY_MR, &handle(mr.handle))
    }

    /// `entries` is rounded up to a power of two.
    pub fn create_cq(&mut self, context: Context, entries: u32) -> Result<Cq> {
        let entries = entries.next_power_of_two();
        let shape = CqShape { entries };
        let request = |pdir_dma| CreateCq {
            pdir_dma,
            ctx_handle: context.handle,
            cqe: entries,
            nchunks: shape.pages() as u32,
            reserved: 0,
        };
        let (CreateCqResponse { cq_handle, cqe }, pages) =
            self.create_with_ring(Command::CREATE_CQ, shape.pages(), request)?;
        if cqe != entries {
            let complaint = format!("it turned a CQ of {entries} entries into one of {cqe}");
            return Err(Error::Protocol(complaint));
        }
        let queue = CqQueue::new(shape.ring(self.device.layout, pages.pages())?, context);
        self.cqs.insert(&mut self.memory, cq_handle, queue, pages)?;
        Ok(Cq { handle: cq_handle })
    }

    pub fn destroy_cq(&mut self, cq: Cq) -> Result<()> {
        self.command::<()>(Command::DESTROY_CQ, &handle(cq.handle))?;
        self.cqs.remove(&mut self.memory, cq.handle);
        Ok(())
    }

    /// `max_wr` is rounded up to a power of two.
    pub fn create_srq(&mut self, pd: Pd, max_wr: u32, max_sge: u32) -> Result<Srq> {
        let max_wr = max_wr.next_power_of_two();
        let shape = SrqShape { max_wr, max_sge };
        let request = |pdir_dma| CreateSrq {
            pdir_dma,
            pd_handle: pd.handle,
            nchunks: shape.pages() as u32,
            attributes: SrqAttributes {
                max_wr,
                max_sge,
                ..Default::default()
            },
            ..Default::default()
        };
        let (Handle { handle, .. }, pages) =
            self.create_with_ring(Command::CREATE_SRQ, shape.pages(), request)?;
        let ring = shape.ring(self.device.layout, pages.pages())?;
        let queue = WorkQueue::new(ring, pd.context, DoorbellKind::SRQ, handle);
        self.srqs.insert(&mut self.memory, handle, queue, pages)?;
        Ok(Srq { handle })
    }

    pub fn set_srq_limit(&mut self, srq: Srq, srq_limit: u32) -> Result<()> {
        let request = ModifySrq {
            srq_handle: srq.handle,
            attr_mask: SrqAttrMask::LIMIT,
            attributes: SrqAttributes {
                srq_limit,
                ..Default::default()
            },
        };
        self.command(Command::MODIFY_SRQ, &request)
    }

    pub fn query_srq(&mut self, srq: Srq) -> Result<SrqAttributes> {
        self.command(Command::QUERY_SRQ, &handle(srq.handle))
    }

    pub fn destroy_srq(&mut self, srq: Srq) -> Result<()> {
        self.command::<()>(Command::DESTROY_SRQ, &handle(srq.handle))?;
        self.srqs.remove(&mut self.memory, srq.handle);
        Ok(())
    }

    pub fn create_qp(&mut self, pd: Pd, config: &QpConfig) -> Result<Qp> {
        let mut sizes = config.sizes;
        sizes.max_send_wr = sizes.max_send_wr.next_power_of_two();
        sizes.max_recv_wr = sizes.max_recv_wr.next_power_of_two();
        if config.srq.is_some() {
            (sizes.max_recv_wr, sizes.max_recv_sge) = (0, 0);
        }
        let shape = QpShape(sizes);
        let send_chunks = shape.send_pages();
        let total_chunks = 1 + send_chunks + shape.recv_pages();
        let request = |pdir_dma| CreateQp {
            pdir_dma,
            pd_handle: pd.handle,
            send_cq_handle: config.send_cq.handle,
            recv_cq_handle: config.recv_cq.handle,
            srq_handle: config.srq.map_or(0, |srq| srq.handle),
            sizes,
            access_flags: Access::LOCAL_WRITE,
            total_chunks: total_chunks as u16,
            send_chunks: send_chunks as u16,
            sq_sig_all: config.signal_all.into(),
            qp_type: config.kind,
            is_srq: config.srq.is_some().into(),
            ..Default::default()
        };
        let (created, pages): (CreateQpResponse, _) =
            self.create_with_ring(Command::CREATE_QP, total_chunks, request)?;

        let (handle, number) = (created.qp_handle, created.qpn);
        let (layout, send_chunks) = (self.device.layout, send_chunks as usize);
        let send = shape.send_ring(layout, pages.pages(), send_chunks)?;
        let recv = match config.srq {
            Some(_) => None,
            None => Some(shape.recv_ring(layout, pages.pages(), send_chunks)?),
        };
        let queues = QpQueues {
            number,
            cqs: [config.send_cq, config.recv_cq],
            send: WorkQueue::new(send, pd.context, DoorbellKind::SEND, handle)
                .marking_in(self.send_bitmap(pd.context)),
            recv: recv.map(|ring| WorkQueue::new(ring, pd.context, DoorbellKind::RECV, handle)),
        };
        self.qps.insert(&mut self.memory, handle, queues, pages)?;
        Ok(Qp { handle, number })
    }

    /// After a move to RESET, polls skip the QP's earlier CQEs.
    pub fn modify_qp(&mut self, qp: Qp, transition: &Transition) -> Result<()> {
        let request = ModifyQp {
            qp_handle: qp.handle,
            attr_mask: transition.mask,
            attributes: transition.attributes,
        };
        self.command::<()>(Command::MODIFY_QP, &request)?;
        if request.attr_mask.contains(QpAttrMask::STATE)
            && request.attributes.qp_state == QpState::RESET
        {
            self.discard_completions(qp)?;
            self.qps.get(qp.handle)?.after_reset(self.memory.ram())?;
        }
        Ok(())
    }

    pub fn set_qp_state(&mut self, qp: Qp, state: QpState) -> Result<()> {
        self.modify_qp(qp, &crate::transition_to(state))
    }

    /// Takes an RC QP from RESET to RTS.
    pub fn connect_qp(&mut self, qp: Qp, connection: &Connection) -> Result<()> {
        self.apply(qp, &connection.transitions())
    }

    /// See [`datagram_transitions`](crate::datagram_transitions) for those of a UD or GSI QP.
    pub fn apply(&mut self, qp: Qp, transitions: &[Transition]) -> Result<()> {
        transitions
            .iter()
            .try_for_each(|transition| self.modify_qp(qp, transition))
    }

    pub fn query_qp(&mut self, qp: Qp) -> Result<QpAttributes> {
        let request = QueryQp {
            qp_handle: qp.handle,
            attr_mask: QpAttrMask::all(),
        };
        self.command(Command::QUERY_QP, &request)
    }

    pub fn attach_to_group(&mut self, qp: Qp, group: Gid) -> Result<()> {
        self.command(Command::ATTACH_TO_GROUP, &attachment(qp, group))
    }

    pub fn detach_from_group(&mut self, qp: Qp, group: Gid) -> Result<()> {
        self.command(Command::DETACH_FROM_GROUP, &attachment(qp, group))
    }

    /// Polls skip the QP's earlier CQEs.
    pub fn destroy_qp(&mut self, qp: Qp) -> Result<()> {
        self.command::<()>(Command::DESTROY_QP, &handle(qp.handle))?;
        self.discard_completions(qp)?;
        self.qps.remove(&mut self.memory, qp.handle);
        Ok(())
    }

    fn discard_completions(&mut self, qp: Qp) -> Result<()> {
        for cq in self.qps.get(qp.handle).into_iter().flat_map(|qp| qp.cqs) {
            if let Ok(queue) = self.cqs.get(cq.handle) {
                queue.discard(self.memory.ram(), qp.handle)?;
            }
        }
        Ok(())
    }

    /// The pages of a QP's rings, for tests that corrupt or watch them.
    pub fn qp_pages(&mut self, qp: Qp) -> Result<Buffer> {
        self.qps.pages(qp.handle)
    }

    /// The address of a context's send bitmap, if it has one.
    pub fn send_bitmap(&mut self, context: Context) -> Option<u64> {
        Some(self.send_bitmaps.pages(context.handle).ok()?.physical(0))
    }

    pub fn cq_pages(&mut self, cq: Cq) -> Result<Buffer> {
        self.cqs.pages(cq.handle)
    }

    pub fn srq_pages(&mut self, srq: Srq) -> Result<Buffer> {
        self.srqs.pages(srq.handle)
    }
}

pub(super) fn mr_at(address: u64, response: CreateMrResponse) -> Mr {
    Mr {
        handle: response.mr_handle,
        lkey: response.lkey,
        rkey: response.rkey,
        address,
    }
}
