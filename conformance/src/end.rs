//! The words in which cases are written, built on any [`Endpoint`].

use std::net::{IpAddr, Ipv6Addr};
use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use anyhow::Result;
use pvrdma_driver::abi::{
    Access, AddressVector, Cqe, Event, EventType, Gid, QpState, QpType, Status,
};
use pvrdma_driver::link::relax;
use pvrdma_driver::{
    Connection, Context, Cq, FULL_ACCESS, Guest, Mr, Node, Pd, Qp, QpConfig, RecvWr, SendWr,
    TIMEOUT, Transition, datagram_transitions, pattern, transition_to,
};

use crate::endpoint::{Endpoint, GuestEndpoint};
use crate::witness::{Objects, Witness};

pub const PAGE: usize = 4096;
pub const QKEY: u32 = 0x1234_5678;
/// How long a case watches for something that must not happen.
const QUIET: Duration = Duration::from_millis(30);
/// Fills every area, and `MARGIN` unregistered bytes on each side of it.
const GUARD: u8 = 0xa5;
const MARGIN: usize = PAGE;

/// Registered memory between guard bytes.
#[derive(Clone, Copy, Debug)]
pub struct Area {
    pub mr: Mr,
    pub len: usize,
}

impl Deref for Area {
    type Target = Mr;

    fn deref(&self) -> &Mr {
        &self.mr
    }
}

/// An endpoint with a PD and a CQ, which everything uses unless told otherwise.
pub struct End {
    endpoint: Box<dyn Endpoint>,
    pub pd: Pd,
    pub cq: Cq,
    /// Linux's software device lies beneath, which in a few details is unlike an adapter.
    pub on_rxe: bool,
    /// The other end has a daemon of its own, which learns of new addresses a moment later.
    pub is_apart: bool,
}

impl Deref for End {
    type Target = dyn Endpoint;

    fn deref(&self) -> &Self::Target {
        self.endpoint.as_ref()
    }
}

impl DerefMut for End {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.endpoint.as_mut()
    }
}

/// Setting up.
impl End {
    const CQ_ENTRIES: u32 = 1024;

    pub fn new(mut endpoint: Box<dyn Endpoint>) -> Result<Self> {
        let (pd, cq) = (endpoint.create_pd()?, endpoint.create_cq(Self::CQ_ENTRIES)?);
        Ok(Self {
            endpoint,
            pd,
            cq,
            on_rxe: false,
            is_apart: false,
        })
    }

    pub fn area(&mut self, len: usize) -> Result<Area> {
        self.area_in(self.pd, 0, len, FULL_ACCESS)
    }

    /// An area that starts `skew` bytes into a page.
    pub fn area_in(&mut self, pd: Pd, skew: usize, len: usize, access: Access) -> Result<Area> {
        let address = self.alloc(skew + len + 2 * MARGIN)? + (MARGIN + skew) as u64;
        let mr = self.register(pd, address, len, access)?;
        let area = Area { mr, len };
        self.wipe(area)?;
        Ok(area)
    }

    /// An area full of a pattern, and that pattern.
    pub fn source(&mut self, len: usize) -> Result<(Area, Vec<u8>)> {
        let area = self.area(len)?;
        let bytes = pattern(area.address, len);
        self.store(area.address, &bytes)?;
        Ok((area, bytes))
    }

    pub fn wipe(&mut self, area: Area) -> Result<()> {
        let guards = vec![GUARD; area.len + 2 * MARGIN];
        self.store(area.address - MARGIN as u64, &guards)
    }

    /// An RC QP in RESET, with the changes that `adjust` makes to the usual configuration.
    pub fn qp(&mut self, adjust: impl Fn(QpConfig) -> QpConfig) -> Result<Qp> {
        let (pd, config) = (self.pd, adjust(QpConfig::rc(self.cq)));
        self.create_qp(pd, &config)
    }

    /// A UD or GSI QP in RTS.
    pub fn datagram_qp(&mut self, config: QpConfig, qkey: u32) -> Result<Qp> {
        let qp = self.qp(|_| config)?;
        self.apply(qp, &datagram_transitions(config.kind, qkey))?;
        Ok(qp)
    }

    pub fn ud(&mut self) -> Result<Qp> {
        self.datagram_qp(QpConfig::new(QpType::UD, self.cq), QKEY)
    }

    pub fn apply(&mut self, qp: Qp, transitions: &[Transition]) -> Result<()> {
        transitions.iter().try_for_each(|t| self.modify_qp(qp, t))
    }

    pub fn set_state(&mut self, qp: Qp, state: QpState) -> Result<()> {
        self.modify_qp(qp, &transition_to(state))
    }

    pub fn address(&self) -> Gid {
        self.gid().1
    }

    /// An IPv6 GID that nobody has bound, and that differs by end and by `number`.
    pub fn spare_address(&self, number: u8) -> Gid {
        let mut bytes = Ipv6Addr::new(0x2001, 0xdb8, number.into(), 0, 0, 0, 0, 0).octets();
        bytes[12..].copy_from_slice(&self.address().0[12..]);
        IpAddr::from(bytes).into()
    }

    pub fn route(&self, gid: Gid, qp: Qp) -> Connection {
        Connection {
            gid_index: self.gid().0,
            ..Connection::to(gid, qp.number)
        }
    }

    pub fn connect(&mut self, qp: Qp, connection: Connection) -> Result<()> {
        self.apply(qp, &connection.transitions())
    }

    pub fn address_handle(&self, gid: Gid) -> AddressVector {
        AddressVector {
            gid_index: self.gid().0,
            ..self.pd.address_of(gid)
        }
    }

    pub fn post(&mut self, qp: Qp, request: SendWr<'_>) -> Result<()> {
        self.post_sends(qp, &[request])
    }

    /// Posts a receive for the whole of `area`.
    pub fn receive(&mut self, qp: Qp, area: Area, id: u64) -> Result<()> {
        self.post_recvs(qp, &[RecvWr::new(area.sge(0, area.len)).id(id)])
    }
}

/// Checking. A check that fails panics at the line of its case.
impl End {
    #[track_caller]
    pub fn next_completion(&mut self, cq: Cq) -> Cqe {
        let start = Instant::now();
        loop {
            if let Some(cqe) = self.poll(cq).expect("the poll works") {
                return cqe;
            }
            assert!(start.elapsed() < TIMEOUT, "no completion came");
            relax(start.elapsed());
        }
    }

    #[track_caller]
    pub fn expect_on(&mut self, cq: Cq, id: u64, status: Status) -> Cqe {
        let cqe = self.next_completion(cq);
        assert_eq!((cqe.wr_id, cqe.status), (id, status), "{cqe:?}");
        cqe
    }

    #[track_caller]
    pub fn expect(&mut self, id: u64, status: Status) -> Cqe {
        self.expect_on(self.cq, id, status)
    }

    #[track_caller]
    pub fn succeeds(&mut self, id: u64) -> Cqe {
        self.expect(id, Status::SUCCESS)
    }

    /// Expects these completions, from queues that have no order between them.
    #[track_caller]
    pub fn expect_all(&mut self, expected: &[(u64, Status)]) {
        let mut missing = expected.to_vec();
        while !missing.is_empty() {
            let cqe = self.next_completion(self.cq);
            let found = missing.iter().position(|&m| m == (cqe.wr_id, cqe.status));
            assert!(found.is_some(), "expected {missing:?}, not {cqe:?}");
            missing.remove(found.unwrap_or_default());
        }
    }

    /// Posts a request and expects its completion.
    #[track_caller]
    pub fn run(&mut self, qp: Qp, request: SendWr<'_>, status: Status) -> Cqe {
        self.post(qp, request).expect("the post works");
        self.expect(request.header.wr_id, status)
    }

    #[track_caller]
    pub fn expect_no_completion(&mut self) {
        std::thread::sleep(QUIET);
        let cq = self.cq;
        assert_eq!(self.poll(cq).expect("the poll works"), None);
    }

    #[track_caller]
    pub fn expect_notification(&mut self) -> Cq {
        let fired = self.next_notification(TIMEOUT).expect("the wait works");
        fired.expect("no notification came")
    }

    #[track_caller]
    pub fn expect_no_notification(&mut self) {
        assert_eq!(self.next_notification(QUIET).expect("the wait works"), None);
    }

    #[track_caller]
    pub fn expect_event(&mut self, kind: EventType, info: u32) {
        let event = self.next_event(TIMEOUT).expect("the wait works");
        assert_eq!(event, Some(Event { kind, info }));
    }

    #[track_caller]
    pub fn expect_no_event(&mut self) {
        assert_eq!(self.next_event(QUIET).expect("the wait works"), None);
    }

    #[track_caller]
    pub fn expect_state(&mut self, qp: Qp, state: QpState) {
        assert_eq!(self.query_qp(qp).expect("the query works").qp_state, state);
    }

    /// Checks that `area` holds these bytes at these offsets, and that all else is untouched.
    #[track_caller]
    pub fn expect_bytes(&mut self, area: Area, pieces: &[(usize, &[u8])]) {
        let mut expected = vec![GUARD; area.len + 2 * MARGIN];
        for (offset, bytes) in pieces {
            expected[MARGIN + offset..][..bytes.len()].copy_from_slice(bytes);
        }
        let actual = self.bytes(area.address - MARGIN as u64, expected.len());
        if actual != expected {
            let wrong = actual.iter().zip(&expected).take_while(|(x, y)| x == y);
            let offset = wrong.count() as isize - MARGIN as isize;
            panic!("byte {offset} of an area of {} is wrong", area.len);
        }
    }

    #[track_caller]
    pub fn expect_untouched(&mut self, area: Area) {
        self.expect_bytes(area, &[]);
    }

    #[track_caller]
    pub fn bytes(&mut self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.load(address, &mut bytes).expect("the bytes exist");
        bytes
    }
}

/// For cases that need a guest of the device.
impl End {
    pub fn inner(&mut self) -> &mut GuestEndpoint {
        self.as_guest().expect("the case declares Need::Device")
    }

    /// The guest, set to use this end's PD and CQ.
    pub fn node(&mut self) -> &mut Node {
        let (pd, cq) = (self.pd, self.cq);
        let node = &mut self.inner().node;
        (node.pd, node.cq) = (pd, cq);
        node
    }

    pub fn guest(&mut self) -> &mut Guest {
        &mut self.inner().node.guest
    }

    pub fn daemon(&mut self) -> (&dyn Witness, usize) {
        let daemon = self.inner().daemon.as_ref();
        let (daemon, device) = daemon.expect("the case declares Need::OwnDaemon");
        (daemon.as_ref(), *device)
    }

    pub fn objects(&mut self) -> Result<Objects> {
        let (daemon, device) = self.daemon();
        Ok(serde_json::from_value(daemon.field(device, "objects")?)?)
    }

    /// Goes on as another process, or as the kernel.
    pub fn enter(&mut self, context: Context) -> Result<()> {
        self.inner().node.context = context;
        (self.pd, self.cq) = (self.create_pd()?, self.create_cq(Self::CQ_ENTRIES)?);
        Ok(())
    }

    /// Sets up again after the driver was reloaded.
    pub fn reopen(&mut self) -> Result<()> {
        let node = &mut self.inner().node;
        node.reopen()?;
        (self.pd, self.cq) = (node.pd, node.cq);
        Ok(())
    }
}

/// Connects a QP at each end, both with the changes that `adjust` makes.
pub fn join(
    (a, qa): (&mut End, Qp),
    (b, qb): (&mut End, Qp),
    adjust: impl Fn(Connection) -> Connection,
) -> Result<()> {
    a.connect(qa, adjust(a.route(b.address(), qb)))?;
    b.connect(qb, adjust(b.route(a.address(), qa)))
}

pub fn pair_with(
    a: &mut End,
    b: &mut End,
    config: impl Fn(QpConfig) -> QpConfig,
    connection: impl Fn(Connection) -> Connection,
) -> Result<(Qp, Qp)> {
    let (qa, qb) = (a.qp(&config)?, b.qp(&config)?);
    join((a, qa), (b, qb), connection)?;
    Ok((qa, qb))
}

/// A new RC connection.
pub fn pair(a: &mut End, b: &mut End) -> Result<(Qp, Qp)> {
    pair_with(a, b, usual, usual)
}

/// Changes nothing.
pub fn usual<T>(settings: T) -> T {
    settings
}

/// Gives up on a silent peer within a tenth of a second.
pub fn impatient(connection: Connection) -> Connection {
    Connection {
        timeout: 12,
        retry_count: 1,
        ..connection
    }
}

/// Checks that a message gets from the first QP to the second.
#[track_caller]
pub fn expect_delivery((a, qa): (&mut End, Qp), (b, qb): (&mut End, Qp)) -> Result<()> {
    let ((from, bytes), into) = (a.source(100)?, b.area(100)?);
    b.receive(qb, into, 0xd2)?;
    a.run(qa, SendWr::send(from.sge(0, 100)).id(0xd1), Status::SUCCESS);
    b.succeeds(0xd2);
    b.expect_bytes(into, &[(0, &bytes)]);
    Ok(())
}

/// Checks that the ends can still connect and talk.
#[track_caller]
pub fn expect_health(a: &mut End, b: &mut End) -> Result<()> {
    let (qa, qb) = pair(a, b)?;
    expect_delivery((a, qa), (b, qb))?;
    expect_delivery((b, qb), (a, qa))
}
