//! Decoding commands and encoding their responses.

use std::time::Instant;

use pvrdma_backend::{Error, Object, Result};
use pvrdma_ring::abi::command::{
    Command, CreateCq, CreateMr, CreateQp, CreateSrq, Handle, MAX_RESPONSE_SIZE, MrKind,
    PkeyResponse, QueryPort, QueryQp, RequestHeader, ResponseHeader, SrqAttributes,
};
use pvrdma_ring::abi::extension::{
    CreateBindWithMac, Features, Hello, HelloResponse, PortCounters, SetLink,
};
use pvrdma_ring::abi::{self, DEFAULT_PKEY, PORT, PortState, QpAttributes};
use pvrdma_ring::{Layout, PageList};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Device, Dialect, State, capabilities};

const HEADER_SIZE: usize = size_of::<ResponseHeader>();

/// The response to one command.
pub struct Reply {
    pub command: Command,
    /// 0, or a Linux errno.
    pub errno: u8,
    bytes: [u8; MAX_RESPONSE_SIZE],
    len: usize,
}

impl Reply {
    /// The header and the body.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    pub(super) fn set_body<T: IntoBytes + Immutable>(&mut self, body: T) {
        const { assert!(HEADER_SIZE + size_of::<T>() <= MAX_RESPONSE_SIZE) };
        self.len = HEADER_SIZE + size_of::<T>();
        self.bytes[HEADER_SIZE..self.len].copy_from_slice(body.as_bytes());
    }
}

fn parse<T: FromBytes>(bytes: &[u8]) -> Result<T> {
    let (value, _junk) =
        T::read_from_prefix(bytes).map_err(|_| Error::Invalid("the request is cut short"))?;
    Ok(value)
}

/// The page directory that a command brings, and how many pages it is said to list.
fn directory(command: Command, body: &[u8]) -> Result<Option<(u64, u32)>> {
    Ok(match command {
        Command::CREATE_MR => Some(parse::<CreateMr>(body)?)
            .filter(|mr| mr.kind == MrKind::USER && mr.nchunks > 0)
            .map(|mr| (mr.pdir_dma, mr.nchunks)),
        Command::CREATE_CQ => Some(parse(body).map(|cq: CreateCq| (cq.pdir_dma, cq.nchunks))?),
        Command::CREATE_SRQ => Some(parse(body).map(|srq: CreateSrq| (srq.pdir_dma, srq.nchunks))?),
        Command::CREATE_QP => {
            Some(parse(body).map(|qp: CreateQp| (qp.pdir_dma, qp.total_chunks.into()))?)
        }
        _ => None,
    })
}

impl Device {
    /// Carries out the command in `request`, a private copy. The transport runs one at a time,
    /// and none while the device is frozen.
    pub fn execute(&self, request: &[u8], now: Instant) -> Reply {
        let header = parse::<RequestHeader>(request);
        let RequestHeader {
            response, command, ..
        } = *header.as_ref().unwrap_or(&RequestHeader::default());
        let body = request.get(HEADER_SIZE..).unwrap_or_default();
        let mut reply = Reply {
            command,
            errno: 0,
            bytes: [0; MAX_RESPONSE_SIZE],
            len: HEADER_SIZE,
        };

        (self.give_way)();
        let pages = header.and_then(|_| self.read_directory(command, body));
        let mut state = self.state.lock();
        state.objects.counters.commands += 1;
        if let Err(error) = pages.and_then(|pages| state.dispatch(body, pages, &mut reply)) {
            state.objects.counters.failed_commands += 1;
            log::info!(target: self.name(), "refused {command:?}: {error}");
            reply.errno = error.errno();
        }
        state.run_in_passing(now);

        let header = ResponseHeader {
            response,
            ack: command.ack(),
            err: reply.errno,
            ..ResponseHeader::default()
        };
        reply.bytes[..HEADER_SIZE].copy_from_slice(header.as_bytes());
        reply
    }

    /// A long directory takes a millisecond to read, so the device stays unlocked meanwhile.
    fn read_directory(&self, command: Command, body: &[u8]) -> Result<PageList> {
        let Some((address, count)) = directory(command, body)? else {
            return Ok(PageList::default());
        };
        if command == Command::CREATE_MR && u64::from(count) <= abi::MAX_PAGES {
            self.state.lock().check_room_for(count.into())?;
        }
        let ram = self.with_memory(Clone::clone).ok_or(Error::NotStarted)?;
        Ok(PageList::read_in_steps(
            &ram,
            address,
            count.into(),
            &self.give_way,
        )?)
    }
}

impl State {
    fn dispatch(&mut self, body: &[u8], pages: PageList, reply: &mut Reply) -> Result<()> {
        let is_stock = self.dialect.is_some_and(|d| d.layout == Layout::Stock);
        if reply.command == Command::HELLO && !is_stock {
            reply.set_body(self.hello(parse(body)?)?);
            return Ok(());
        }
        let dialect = self.dialect.ok_or(Error::NotStarted)?;
        let handle = || parse::<u32>(body);
        let created = |handle| Handle {
            handle,
            reserved: 0,
        };
        match reply.command {
            Command::GOODBYE if !is_stock => self.reset(),
            Command::HEARTBEAT if !is_stock => {}
            Command::SET_LINK if !is_stock => self.set_link(parse::<SetLink>(body)?.is_up != 0),
            Command::QUERY_COUNTERS if !is_stock => reply.set_body(self.query_counters()),
            Command::QUERY_PORT => {
                check_port(parse(body)?)?;
                let mut port = self.backend.port();
                if !self.objects.is_link_up {
                    port.state = PortState::DOWN;
                }
                reply.set_body(capabilities::describe_port(&self.limits, port));
            }
            Command::QUERY_PKEY => reply.set_body(query_pkey(parse(body)?)?),
            Command::CREATE_BIND => {
                // The stock driver's requests all have one length, and end in junk.
                let with_mac = parse::<CreateBindWithMac>(body).ok().filter(|_| !is_stock);
                self.bind(parse(body)?, with_mac.map(|request| request.mac))?;
            }
            Command::DESTROY_BIND => self.unbind(parse(body)?)?,
            Command::CREATE_UC => {
                reply.set_body(created(self.create_context(dialect, parse(body)?)?))
            }
            Command::CREATE_PD => reply.set_body(created(self.create_pd(handle()?)?)),
            Command::CREATE_MR => reply.set_body(self.create_mr(parse(body)?, pages)?),
            Command::CREATE_CQ => reply.set_body(self.create_cq(dialect, parse(body)?, &pages)?),
            Command::CREATE_SRQ => {
                reply.set_body(created(self.create_srq(dialect, parse(body)?, &pages)?));
            }
            Command::CREATE_QP => self.create_qp(dialect, parse(body)?, &pages, reply)?,
            Command::MODIFY_QP => self.modify_qp(parse(body)?)?,
            Command::QUERY_QP => reply.set_body(self.query_qp(parse(body)?)?),
            Command::MODIFY_SRQ => self.modify_srq(parse(body)?)?,
            Command::QUERY_SRQ => reply.set_body(self.query_srq(handle()?)?),
            Command::DESTROY_UC => self.destroy(Object::Context(handle()?))?,
            Command::DESTROY_PD => self.destroy(Object::Pd(handle()?))?,
            Command::DESTROY_MR => self.destroy(Object::Mr(handle()?))?,
            Command::DESTROY_CQ => self.destroy(Object::Cq(handle()?))?,
            Command::DESTROY_SRQ => self.destroy(Object::Srq(handle()?))?,
            Command::DESTROY_QP => self.destroy(Object::Qp(handle()?))?,
            _ => return Err(Error::Unsupported("this command")),
        }
        Ok(())
    }

    fn hello(&mut self, hello: Hello) -> Result<HelloResponse> {
        if !hello.features.contains(Features::FAST_RINGS) {
            return Err(Error::Unsupported("a driver without fast rings"));
        }
        let capabilities = self.start(Dialect {
            layout: Layout::Fast,
            version: abi::VERSION,
            doorbell_frame: None,
        })?;
        log::info!(target: &self.objects.name, "the guest's driver has started");
        Ok(HelloResponse {
            features: hello.features & Features::all(),
            max_inline_data: self.limits.inline_bytes,
            reserved: 0,
            capabilities,
        })
    }

    fn query_qp(&self, query: QueryQp) -> Result<QpAttributes> {
        let attributes = self.objects.qps.find(query.qp_handle)?.attributes;
        Ok(QpAttributes {
            cur_qp_state: attributes.qp_state,
            ..attributes
        })
    }

    fn query_srq(&self, handle: u32) -> Result<SrqAttributes> {
        let srq = self.objects.srqs.find(handle)?;
        Ok(SrqAttributes {
            max_wr: srq.queue.ring.ring().entries(),
            max_sge: srq.queue.max_sge,
            srq_limit: srq.limit,
            reserved: 0,
        })
    }

    fn query_counters(&self) -> PortCounters {
        let (now, start) = (&self.objects.counters, &self.counters_at_start);
        PortCounters {
            messages_sent: now.messages_sent - start.messages_sent,
            bytes_sent: now.bytes_sent - start.bytes_sent,
            messages_received: now.messages_received - start.messages_received,
            bytes_received: now.bytes_received - start.bytes_received,
            dropped_datagrams: now.dropped_datagrams - start.dropped_datagrams,
            error_completions: now.error_completions - start.error_completions,
            doorbells: now.wakeups - start.wakeups,
        }
    }
}

fn check_port(query: QueryPort) -> Result<()> {
    match query.port_num {
        PORT => Ok(()),
        other => Err(Error::NoSuch("port", other.into())),
    }
}

fn query_pkey(query: QueryPort) -> Result<PkeyResponse> {
    check_port(query)?;
    if query.pkey_index != 0 {
        return Err(Error::NoSuch("P_Key index", query.pkey_index.into()));
    }
    Ok(PkeyResponse {
        pkey: DEFAULT_PKEY,
        ..PkeyResponse::default()
    })
}
