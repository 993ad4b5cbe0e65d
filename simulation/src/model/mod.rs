//! The guests' programs, and what verbs promise them. It knows nothing of how the product works.
//!
//! Every request has a place of its own to store to, so a byte that comes twice, late or astray
//! shows. What a guest remembers is in its [`Program`], which a snapshot takes back with it.

mod areas;
mod completions;
mod keys;
mod objects;
mod work;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use fastrand::Rng;
use parking_lot::Mutex;
use pvrdma_driver::abi::{CqeOpcode, Gid, QpType};
use pvrdma_driver::{Buffer, Cq, Guest, GuestRam, Mr, Pd, Qp, Srq, pattern};

use self::areas::{Area, AreaId};
use self::keys::Lease;
pub use self::objects::{GROUP, QKEY, gid};
use crate::cluster::{Cluster, VmId};
use crate::history::HostSet;

/// Each guest's memory starts with so many bytes that never change, from which all payloads come.
const SOURCE_BYTES: usize = 192 << 10;
const MEMORY_BYTES: usize = 2 << 20;
pub const MAX_GUESTS: usize = 5;

/// The sources of all guests, one after the other.
static SOURCES: LazyLock<Vec<u8>> = LazyLock::new(|| pattern(1, MAX_GUESTS * SOURCE_BYTES));

pub type GuestId = usize;
type RequestId = usize;

/// A connection, and one of its two sides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EndId(usize, usize);

pub struct Model {
    pub cluster: Arc<Mutex<Cluster>>,
    pub machines: Vec<Machine>,
    /// The network of the hostile guest.
    pub hostile: Option<&'static str>,
    connections: Vec<Connection>,
    requests: Vec<Request>,
    areas: Vec<Area>,
    /// Those of requests that have ended with no success, and when nothing may arrive any more.
    closing_areas: Vec<(Instant, AreaId)>,
    /// By the start of their payloads.
    datagrams: BTreeMap<[u8; 16], RequestId>,
    /// Memory that was unplugged, and cleared.
    pub unplugged: Vec<(GuestRam, Buffer)>,
    receives_posted: u64,
    pub successes: u64,
    random: Rng,
}

pub struct Machine {
    pub guest: Guest,
    pub vm: VmId,
    pub network: &'static str,
    pub gid: Gid,
    /// All that it has been on.
    pub hosts: HostSet,
    /// Its VMM is pausing, saving or migrating it.
    pub is_busy: bool,
    pub program: Program,
    memory: Buffer,
    /// How much of `memory` has been handed out. None of it is handed out twice.
    used: usize,
    /// Rises whenever the guest loses what it had, by a reboot or a snapshot.
    life: u32,
    /// When it last took its completions. Any that it takes next may be as old.
    polled: Instant,
}

#[derive(Clone, Default)]
pub struct Program {
    /// There are none between the loss of its device and the next boot.
    pub objects: Option<Objects>,
    ends: BTreeMap<EndId, End>,
    shared_receives: Receives,
    /// Nothing may store to these. Each says whether it held its payload when it was closed.
    closed_areas: BTreeMap<AreaId, bool>,
    received: BTreeSet<RequestId>,
    /// The CQs that were empty when they were armed, and have not fired.
    armed: BTreeSet<u32>,
}

/// What a guest makes as it boots.
#[derive(Clone, Copy)]
pub struct Objects {
    pd: Pd,
    /// For sends and for receives. They may be one.
    cqs: [Cq; 2],
    srq: Srq,
    pub mr: Mr,
    /// With the bytes that they register, as the device counted them.
    counts: (pvrdma_device::ObjectCounts, u64),
}

/// Two QPs, or one for datagrams.
struct Connection {
    kind: QpType,
    guests: [GuestId; 2],
    /// The MR of each side.
    mrs: [Mr; 2],
    patience: Duration,
    longest_send: usize,
    /// Why it may fail.
    excuse: Option<&'static str>,
    /// By the side that posts: the messages that take a receive, the word that its atomics act on,
    /// and each value that one of them leaves there.
    messages: [Vec<RequestId>; 2],
    words: [AreaId; 2],
    values: [Vec<(RequestId, u64)>; 2],
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Opening,
    Open,
    Closing,
}

#[derive(Clone)]
struct End {
    qp: Qp,
    stage: Stage,
    /// Those that have not completed, oldest first.
    sends: VecDeque<RequestId>,
    /// None on the SRQ.
    receives: Option<Receives>,
    /// When a send last completed at the earliest, or was posted to an empty queue.
    progressed: Instant,
    last_sent: Option<RequestId>,
    last_received: Option<RequestId>,
    /// What its atomics so far leave in their word.
    word: u64,
    leases: Vec<Lease>,
    has_failed: bool,
    has_failed_a_send: bool,
    has_given_up: bool,
    has_reached_last_wqe: bool,
}

#[derive(Clone, Default)]
struct Receives {
    idle: Vec<AreaId>,
    /// With their ids, oldest first.
    posted: VecDeque<(u64, AreaId)>,
}

#[derive(Clone, Debug)]
struct Request {
    end: EndId,
    op: Op,
    /// Within [`SOURCES`].
    payload: Range<usize>,
    immediate: Option<u32>,
    is_signalled: bool,
    /// The message that its guest sent before it on that QP.
    previous: Option<RequestId>,
    /// That of the sender and that of its peer, when it was posted.
    lives: [u32; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Op {
    Send,
    SendWithInvalidate {
        key: u32,
    },
    /// Without a recipient it is a multicast.
    Datagram {
        to: Option<GuestId>,
    },
    Write(AreaId),
    Read(AreaId),
    Atomic {
        opcode: CqeOpcode,
        result: AreaId,
        original: u64,
    },
    AtomicWrite,
    Flush,
    Grant {
        opcode: CqeOpcode,
        key: u32,
    },
    Invalidate {
        key: u32,
    },
}

impl EndId {
    fn other(self) -> Self {
        Self(self.0, 1 - self.1)
    }
}

impl Model {
    pub fn new(cluster: Arc<Mutex<Cluster>>, random: Rng) -> Self {
        Self {
            cluster,
            machines: Vec::new(),
            hostile: None,
            connections: Vec::new(),
            requests: Vec::new(),
            areas: Vec::new(),
            closing_areas: Vec::new(),
            datagrams: BTreeMap::new(),
            unplugged: Vec::new(),
            receives_posted: 0,
            successes: 0,
            random,
        }
    }

    fn guest_of(&self, id: EndId) -> GuestId {
        self.connections[id.0].guests[id.1]
    }

    fn machine_of(&mut self, id: EndId) -> &mut Machine {
        let guest = self.guest_of(id);
        &mut self.machines[guest]
    }

    fn find_end(&mut self, id: EndId) -> Option<&mut End> {
        self.machine_of(id).program.ends.get_mut(&id)
    }

    fn end(&mut self, id: EndId) -> &mut End {
        self.find_end(id).expect("its guest has it")
    }

    fn objects(&self, guest: GuestId) -> Objects {
        (self.machines[guest].program.objects).expect("the guest has booted")
    }

    pub fn ends(&self, guest: GuestId) -> Vec<EndId> {
        Vec::from_iter(self.machines[guest].program.ends.keys().copied())
    }

    pub fn kind(&self, id: EndId) -> QpType {
        self.connections[id.0].kind
    }

    pub fn qp_numbers(&self, guest: GuestId) -> impl Iterator<Item = u32> {
        (self.machines[guest].program.ends.values()).map(|end| end.qp.number)
    }

    /// Whether its programs run, and have a device.
    pub fn is_running(&self, guest: GuestId) -> bool {
        let machine = &self.machines[guest];
        machine.program.objects.is_some() && self.cluster.lock().vms[machine.vm].is_running
    }

    /// Whether a command would be answered at once.
    pub fn is_served(&self, guest: GuestId) -> bool {
        self.is_running(guest) && self.cluster.lock().is_served(self.machines[guest].vm)
    }

    fn excuse(&mut self, id: EndId, reason: &'static str) {
        self.connections[id.0].excuse.get_or_insert(reason);
    }
}
