//! Commands: each is parsed from a private copy, checked whole, and only then applied.
//!
//! What is slow about a command happens between two holds of the device's lock.

mod addresses;
mod again;
pub(crate) mod capabilities;
mod create;
mod destroy;
mod groups;
mod modify;
mod quotas;
mod regions;
mod resize;

use std::time::Instant;

use pvrdma_ring::abi::command::{
    Command, CreateCq, CreateMr, CreateQp, CreateSrq, Handle, MAX_RESPONSE_SIZE, MrKind,
    PkeyResponse, QueryPort, RequestHeader, ResponseHeader, SrqAttributes,
};
use pvrdma_ring::abi::extension::{
    CreateBindWithMac, DestroyMr, Features, Hello, HelloResponse, KeepState, PortCounters,
    ResizeQueue, SetLink,
};
use pvrdma_ring::abi::{self, DEFAULT_PKEY, PORT, QpAttributes};
use pvrdma_ring::{ChunkBatch, ChunkDirectory, ChunkList, GuestRam, Layout, PageList};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::destroy::Kind;
pub use self::destroy::Teardown;
use crate::backend::HostWork;
use crate::device::{Device, NegotiatedAbi};
use crate::error::{Error, Result};
use crate::objects::{Counters, MrId};

const HEADER_SIZE: usize = size_of::<ResponseHeader>();

/// The response to one command.
pub struct Response {
    pub command: Command,
    /// 0, or a Linux errno.
    pub errno: u8,
    bytes: [u8; MAX_RESPONSE_SIZE],
    len: usize,
    /// Freed with the response, and so with no lock held.
    leftovers: Option<ChunkList>,
}

impl Response {
    fn new(command: Command) -> Self {
        Self {
            command,
            errno: 0,
            leftovers: None,
            bytes: [0; MAX_RESPONSE_SIZE],
            len: HEADER_SIZE,
        }
    }

    /// The header and the body.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    fn set_body<T: IntoBytes + Immutable>(&mut self, body: T) {
        const { assert!(HEADER_SIZE + size_of::<T>() <= MAX_RESPONSE_SIZE) };
        self.len = HEADER_SIZE + size_of::<T>();
        self.bytes[HEADER_SIZE..self.len].copy_from_slice(body.as_bytes());
    }
}

pub(crate) fn parse<T: FromBytes>(bytes: &[u8]) -> Result<T> {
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
        Command::KEEP_STATE => {
            Some(parse(body).map(|state: KeepState| (state.pdir_dma, state.nchunks))?)
        }
        Command::MOVE_CQ | Command::MOVE_SRQ => {
            Some(parse(body).map(|queue: ResizeQueue| (queue.pdir_dma, queue.nchunks))?)
        }
        Command::CREATE_QP => {
            Some(parse(body).map(|qp: CreateQp| (qp.pdir_dma, qp.total_chunks.into()))?)
        }
        _ => None,
    })
}

/// The feature without which the device does not know `command`.
fn feature_of(command: Command) -> Features {
    match command {
        Command::KEEP_STATE => Features::SAVED_STATE,
        Command::LOAD_MR => Features::LARGE_MRS,
        Command::REREGISTER_MR => Features::REREGISTRATION,
        Command::MOVE_CQ | Command::MOVE_SRQ => Features::RESIZING,
        Command::ATTACH_TO_GROUP | Command::DETACH_FROM_GROUP => Features::MULTICAST,
        _ => Features::empty(),
    }
}

/// How far a command has got.
enum Stage {
    New,
    /// The address of a page directory, and how many pages it is said to list.
    ReadingPages(GuestRam, u64, u32),
    HasPages(Result<PageList>),
    /// The number of the first chunk to read.
    ReadingChunks(GuestRam, ChunkDirectory, usize),
    HasChunks(Result<ChunkBatch>),
    TearingDown(Teardown),
    Pinning(MrId),
}

/// A command under way. A transport runs one at a time, and none while the device is frozen.
pub struct PendingCommand<'a> {
    request: &'a [u8],
    stage: Stage,
}

impl<'a> PendingCommand<'a> {
    /// `request` is a private copy.
    pub fn new(request: &'a [u8]) -> Self {
        let stage = Stage::New;
        Self { request, stage }
    }

    /// Does what needs no device. A long directory takes a millisecond, with a `pause` now and then.
    pub fn work_unlocked(&mut self, pause: impl Fn()) {
        self.stage = match std::mem::replace(&mut self.stage, Stage::New) {
            Stage::ReadingPages(ram, address, count) => {
                let pages = PageList::read_in_steps(&ram, address, count.into(), pause);
                Stage::HasPages(pages.map_err(Error::from))
            }
            Stage::ReadingChunks(ram, directory, first) => {
                Stage::HasChunks(directory.read_batch(&ram, first).map_err(Error::from))
            }
            other => other,
        }
    }
}

impl Device {
    /// Takes `pending` a step further. Until this returns its response, the caller is to release the
    /// lock, call [`PendingCommand::work_unlocked`], and come back.
    pub fn execute(&mut self, pending: &mut PendingCommand<'_>, now: Instant) -> Option<Response> {
        let header = parse::<RequestHeader>(pending.request);
        let RequestHeader {
            response: echo,
            command,
            ..
        } = *header.as_ref().unwrap_or(&RequestHeader::default());
        let body = pending.request.get(HEADER_SIZE..).unwrap_or_default();
        let mut response = Response::new(command);
        if let Some(bytes) = self.take_earlier_response(echo, command) {
            response.len = bytes.len();
            response.bytes[..bytes.len()].copy_from_slice(&bytes);
            return Some(response);
        }
        let stage = std::mem::replace(&mut pending.stage, Stage::New);
        match header.and_then(|_| self.advance_command(stage, body, &mut response)) {
            Ok(Some(next)) => {
                pending.stage = next;
                return None;
            }
            Ok(None) => {}
            Err(Error::Deferred) => return None,
            // No failure: the driver gives more pages, and asks again.
            Err(error @ Error::NoRoomToSave) => response.errno = error.errno(),
            Err(error) => {
                self.objects.counters.failed_commands += 1;
                log::info!(target: &self.objects.name, "refused {command:?}: {error}");
                response.errno = error.errno();
            }
        }
        self.backend.command_ended();
        self.objects.counters.commands += 1;
        let header = ResponseHeader {
            response: echo,
            ack: command.ack(),
            err: response.errno,
            ..ResponseHeader::default()
        };
        response.bytes[..HEADER_SIZE].copy_from_slice(header.as_bytes());
        if response.errno == 0 {
            self.save_command(command, body, response.bytes());
        }
        self.run_inline(now);
        Some(response)
    }

    /// After each step of a command or a teardown, the caller is to run this with no lock held, and
    /// to ask again until there is none. Only then may the guest have its response.
    pub fn take_host_work(&mut self) -> Option<HostWork> {
        self.backend.take_host_work(&mut self.objects)
    }

    /// Returns the next stage, unless the command is done.
    fn advance_command(
        &mut self,
        stage: Stage,
        body: &[u8],
        response: &mut Response,
    ) -> Result<Option<Stage>> {
        let command = response.command;
        self.check_feature(command)?;
        self.check_room_to_save(command)?;
        let pages = match stage {
            Stage::New => match directory(command, body)? {
                Some((address, count)) => {
                    if command == Command::CREATE_MR && u64::from(count) <= abi::MAX_PAGES {
                        self.check_room_for(count.into())?;
                    }
                    let ram = self.ram().ok_or(Error::NotStarted)?.clone();
                    return Ok(Some(Stage::ReadingPages(ram, address, count)));
                }
                None => match self.teardown_before(command, body) {
                    Some(teardown) => {
                        return self.advance_command(Stage::TearingDown(teardown), body, response);
                    }
                    None => PageList::default(),
                },
            },
            Stage::TearingDown(mut teardown) => match self.tear_down(&mut teardown) {
                true => PageList::default(),
                false => return Ok(Some(Stage::TearingDown(teardown))),
            },
            Stage::HasPages(pages) => pages?,
            Stage::HasChunks(batch) => {
                response.set_body(self.add_chunks(parse(body)?, batch?)?);
                return Ok(None);
            }
            Stage::Pinning(mr) => return self.finish_mr(mr, response),
            Stage::ReadingPages(..) | Stage::ReadingChunks(..) => return Ok(Some(stage)),
        };
        self.objects.note_command_pages(&pages);
        self.dispatch(body, pages, response)
    }

    fn check_feature(&self, command: Command) -> Result<()> {
        let is_known = self.abi.is_none() || self.objects.features.contains(feature_of(command));
        (is_known.then_some(())).ok_or(Error::Unsupported("this command"))
    }

    /// The objects that must go before the command can be applied.
    fn teardown_before(&self, command: Command, body: &[u8]) -> Option<Teardown> {
        let is_stock = self.abi?.layout == Layout::Stock;
        match command {
            Command::HELLO if !is_stock => check_hello(parse(body).ok()?)
                .ok()
                .map(|()| Teardown::default()),
            Command::GOODBYE if !is_stock => Some(Teardown::default()),
            _ => self.teardown_of_dependents(Kind::destroyed_by(command)?, parse(body).ok()?),
        }
    }

    fn dispatch(
        &mut self,
        body: &[u8],
        pages: PageList,
        response: &mut Response,
    ) -> Result<Option<Stage>> {
        let is_stock = self.abi.is_some_and(|abi| abi.layout == Layout::Stock);
        if response.command == Command::HELLO && !is_stock {
            let features = parse::<Hello>(body)?.features & self.backend.offer().features;
            response.set_body(self.hello(Hello { features })?);
            log::info!(target: &self.objects.name, "the guest's driver has started");
            return Ok(None);
        }
        let abi = self.abi.ok_or(Error::NotStarted)?;
        let handle = || parse::<u32>(body);
        let created = |handle| Handle {
            handle,
            reserved: 0,
        };
        match response.command {
            Command::GOODBYE if !is_stock => self.reset(),
            Command::HEARTBEAT if !is_stock => {}
            Command::SET_LINK if !is_stock => self.set_link(parse::<SetLink>(body)?.is_up != 0),
            Command::QUERY_COUNTERS if !is_stock => response.set_body(self.query_counters()),
            Command::KEEP_STATE => self.keep_state(parse(body)?, &pages)?,
            Command::QUERY_PORT => {
                check_port(parse(body)?)?;
                let is_active = self.objects.is_link_up && self.backend.is_port_active()?;
                response.set_body(capabilities::describe_port(
                    &self.backend.offer(),
                    is_active,
                ));
            }
            Command::QUERY_PKEY => response.set_body(query_pkey(parse(body)?)?),
            Command::CREATE_BIND => {
                // The stock driver's requests all have one length, and end in junk.
                let with_mac = parse::<CreateBindWithMac>(body).ok().filter(|_| !is_stock);
                self.bind(parse(body)?, with_mac.map(|request| request.mac))?;
            }
            Command::DESTROY_BIND => self.unbind(parse(body)?)?,
            Command::CREATE_UC => {
                response.set_body(created(self.create_context(abi, parse(body)?)?))
            }
            Command::CREATE_PD => response.set_body(created(self.create_pd(handle()?)?)),
            Command::CREATE_MR => {
                let mr = self.create_mr(parse(body)?, pages)?;
                if !self.objects.is_restoring {
                    return self.finish_mr(mr, response);
                }
                self.queue_prefault(mr);
            }
            Command::DESTROY_MR => {
                // The handle alone is a whole request too.
                let (handle, unless_bound) = (handle()?, 0);
                let request = parse(body).unwrap_or(DestroyMr {
                    handle,
                    unless_bound,
                });
                response.leftovers = self.destroy_mr(request)?;
            }
            Command::LOAD_MR => {
                let (directory, first) = self.missing_chunks(handle()?)?;
                let ram = self.ram().ok_or(Error::NotStarted)?.clone();
                return Ok(Some(Stage::ReadingChunks(ram, directory, first)));
            }
            Command::REREGISTER_MR => self.reregister_mr(parse(body)?)?,
            Command::MOVE_CQ => self.resize_cq(parse(body)?, &pages)?,
            Command::MOVE_SRQ => self.resize_srq(parse(body)?, &pages)?,
            Command::ATTACH_TO_GROUP => self.attach_to_group(parse(body)?)?,
            Command::DETACH_FROM_GROUP => self.detach_from_group(parse(body)?)?,
            Command::CREATE_CQ => response.set_body(self.create_cq(abi, parse(body)?, &pages)?),
            Command::CREATE_SRQ => {
                response.set_body(created(self.create_srq(abi, parse(body)?, &pages)?))
            }
            Command::CREATE_QP => self.create_qp(abi, parse(body)?, &pages, response)?,
            Command::MODIFY_QP => self.modify_qp(parse(body)?)?,
            Command::QUERY_QP => response.set_body(self.query_qp(handle()?)?),
            Command::MODIFY_SRQ => self.modify_srq(parse(body)?)?,
            Command::QUERY_SRQ => response.set_body(self.query_srq(handle()?)?),
            other => {
                let kind = Kind::destroyed_by(other).ok_or(Error::Unsupported("this command"))?;
                self.destroy(kind, handle()?)?;
            }
        }
        Ok(None)
    }

    pub(crate) fn hello(&mut self, hello: Hello) -> Result<HelloResponse> {
        check_hello(hello)?;
        let mut capabilities = self.start(NegotiatedAbi {
            layout: Layout::Stamped,
            version: abi::VERSION,
            doorbell_frame: None,
        })?;
        let features = hello.features & self.objects.limits.features;
        self.objects.features = features;
        capabilities::add_features(&mut capabilities, features, self.largest_mr());
        Ok(HelloResponse {
            features,
            max_inline_data: self.backend.offer().inline_bytes,
            reserved: 0,
            capabilities,
        })
    }

    fn query_qp(&self, handle: u32) -> Result<QpAttributes> {
        let attributes = self.objects.qps[self.objects.qps.find(handle)?].attributes;
        Ok(QpAttributes {
            cur_qp_state: attributes.qp_state,
            ..attributes
        })
    }

    fn query_srq(&self, handle: u32) -> Result<SrqAttributes> {
        let srq = self.objects.srqs.find(handle)?;
        let (_, max_wr, max_sge) = self.objects.srq_shape(srq);
        Ok(SrqAttributes {
            max_wr,
            max_sge,
            srq_limit: self.objects.srqs[srq].limit,
            reserved: 0,
        })
    }

    pub(crate) fn query_counters(&self) -> PortCounters {
        let totals = port_counters(&self.objects.counters);
        zerocopy::transmute!(difference(totals, self.counters_at_start))
    }

    /// Has the guest's own counters go on from `counted`.
    pub(crate) fn restore_counters(&mut self, counted: PortCounters) {
        let totals = port_counters(&self.objects.counters);
        self.counters_at_start = zerocopy::transmute!(difference(totals, counted));
    }
}

fn port_counters(totals: &Counters) -> PortCounters {
    PortCounters {
        messages_sent: totals.messages_sent,
        bytes_sent: totals.bytes_sent,
        messages_received: totals.messages_received,
        bytes_received: totals.bytes_received,
        dropped_datagrams: totals.dropped_datagrams,
        error_completions: totals.error_completions,
        doorbells: totals.wakeups,
    }
}

fn difference(later: PortCounters, earlier: PortCounters) -> [u64; 7] {
    let [later, earlier]: [[u64; 7]; 2] = zerocopy::transmute!([later, earlier]);
    std::array::from_fn(|index| later[index].wrapping_sub(earlier[index]))
}

fn check_hello(hello: Hello) -> Result<()> {
    let has_fast_rings = hello.features.contains(Features::FAST_RINGS);
    (has_fast_rings.then_some(())).ok_or(Error::Unsupported("a driver without fast rings"))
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
