//! Devices that run only when a test lets time pass, and the link by which guests reach them.

mod restarts;
mod used_ram;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pvrdma_backend::local::LocalFabric;
use pvrdma_backend::verbs::{Tenant, VerbsFabric};
use pvrdma_backend::{Fabric, SharedDevice};
use pvrdma_device::{
    Activity, GuestChannel, Identity, MAX_DESCRIPTORS, NegotiatedAbi, StockDoorbell, Tuning,
};
use pvrdma_driver::link::{self, DeviceInfo, MemoryChange};
use pvrdma_driver::{Crash, Error, Guest, Memory, Node, Result, numbered_gid};
use pvrdma_ring::abi::command::{Command, ResponseHeader};
use pvrdma_ring::abi::extension::{Doorbell, DoorbellKind, Features, Hello, HelloResponse};
use pvrdma_ring::abi::{self, Event};
use pvrdma_ring::{GuestRam, Layout};
use zerocopy::IntoBytes;

const RAM_SIZE: u64 = 64 << 20;
/// How far the clock moves for each round in which a device wants another.
const TICK: Duration = Duration::from_micros(10);

static LINES: Mutex<Vec<(String, String)>> = Mutex::new(Vec::new());

struct Recorder;

impl log::Log for Recorder {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        LINES
            .lock()
            .push((record.target().into(), record.args().to_string()));
    }

    fn flush(&self) {}
}

pub struct World {
    fabric: LocalFabric,
    /// Takes the place of `fabric`.
    adapter: Option<Arc<VerbsFabric>>,
    is_cheap: bool,
    layout: Layout,
    tuning: Tuning,
    now: Mutex<Instant>,
    steps: Arc<AtomicU32>,
    devices: Mutex<Vec<Arc<SharedDevice>>>,
    /// What each device was connected to.
    guests: Mutex<Vec<(Arc<Queues>, GuestRam)>>,
    crash: Arc<Crash>,
}

impl World {
    pub fn new(layout: Layout, tuning: Tuning) -> Arc<Self> {
        Arc::new(Self::plain(layout, tuning))
    }

    /// For thousands of worlds a second: its guests have small CQs, and earlier guests' RAM.
    pub fn cheap(layout: Layout, tuning: Tuning, adapter: Option<Arc<VerbsFabric>>) -> Arc<Self> {
        Arc::new(Self {
            adapter,
            is_cheap: true,
            ..Self::plain(layout, tuning)
        })
    }

    fn plain(layout: Layout, tuning: Tuning) -> Self {
        if log::set_logger(&Recorder).is_ok() {
            log::set_max_level(log::LevelFilter::Warn);
        }
        Self {
            fabric: LocalFabric::default(),
            adapter: None,
            is_cheap: false,
            layout,
            tuning,
            now: Mutex::new(Instant::now()),
            steps: Arc::default(),
            devices: Mutex::default(),
            guests: Mutex::default(),
            crash: Arc::default(),
        }
    }

    pub fn boot(self: &Arc<Self>) -> Result<Node> {
        self.boot_on(&self.fabric, "simulated")
    }

    pub(crate) fn boot_on(self: &Arc<Self>, fabric: &LocalFabric, network: &str) -> Result<Node> {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        let identity = Identity {
            name: format!("device{}", SERIAL.fetch_add(1, Ordering::Relaxed)).into(),
            network: network.into(),
            guid: [1; 8],
        };
        let mut fabric: &dyn Fabric = fabric;
        if let Some(adapter) = &self.adapter {
            let tenant = Tenant {
                name: identity.name.clone(),
                host_gid: None,
                host_ports: Vec::new(),
                traffic_class: 0,
            };
            adapter.admit(tenant).map_err(std::io::Error::other)?;
            fabric = adapter.as_ref();
        }
        let mut device = SharedDevice::new(identity, fabric, self.tuning, || {});
        let steps = self.steps.clone();
        device.set_yield_to_worker(move || {
            steps.fetch_add(1, Ordering::Relaxed);
        });
        let device = Arc::new(device);
        let queues = Arc::new(Queues {
            crash: self.crash.clone(),
            ..Queues::default()
        });
        let (memory, cq_entries) = match self.is_cheap {
            true => (used_ram::take(RAM_SIZE)?, 64),
            false => (Memory::new(RAM_SIZE)?, Node::CQ_ENTRIES),
        };
        device.connect(queues.clone());
        device.set_memory(memory.ram().clone());
        let gid = numbered_gid(self.devices.lock().len());
        self.devices.lock().push(device.clone());
        self.guests
            .lock()
            .push((queues.clone(), memory.ram().clone()));
        let world = Arc::downgrade(self);
        Node::with_cq_of(
            Guest::new(
                memory,
                Wire {
                    world,
                    device,
                    queues,
                    commands_sent: 0,
                },
            )?,
            gid,
            cq_entries,
        )
    }

    fn abi(&self) -> NegotiatedAbi {
        NegotiatedAbi {
            layout: self.layout,
            version: abi::VERSION,
            doorbell_frame: Some(0),
        }
    }

    pub fn device(&self, index: usize) -> Arc<SharedDevice> {
        self.devices.lock()[index].clone()
    }

    /// How many steps all commands and stock doorbells have taken. No lock is held between two.
    pub fn steps(&self) -> u32 {
        self.steps.load(Ordering::Relaxed)
    }

    pub fn now(&self) -> Instant {
        *self.now.lock()
    }

    /// Gives the devices every turn that a worker would within `duration`.
    pub fn pass(&self, duration: Duration) {
        let end = self.now() + duration;
        loop {
            let now = self.now();
            let devices = self.devices.lock();
            for device in devices.iter().filter(|_| self.adapter.is_some()) {
                (0..MAX_DESCRIPTORS).for_each(|index| device.note_readable(index));
            }
            // The second round picks up what the devices mailed each other in the first.
            let rounds = devices.iter().chain(devices.iter());
            let wanted = rounds.filter_map(|device| match device.run(now, 1 << 20) {
                Activity::Asleep(due) => due,
                Activity::Worked | Activity::Streaming | Activity::Watching => Some(now + TICK),
            });
            let next = wanted.min().unwrap_or(end).min(end);
            drop(devices);
            if self.recover() {
                continue;
            } else if now == end {
                return;
            }
            *self.now.lock() = next;
        }
    }

    /// Takes the warnings that a device has logged.
    pub fn warnings(&self, index: usize) -> Vec<String> {
        let device = self.device(index);
        let mut lines = LINES.lock();
        let own = lines.extract_if(.., |(target, _)| target == device.name());
        own.map(|(_, line)| line).collect()
    }
}

#[derive(Default)]
struct Queues {
    events: Mutex<VecDeque<Event>>,
    doorbells: Mutex<VecDeque<Doorbell>>,
    crash: Arc<Crash>,
}

impl GuestChannel for Queues {
    fn raise(&self, _: &GuestRam, event: Event) {
        if !self.crash.has_happened() {
            self.events.lock().push_back(event);
        }
    }

    fn discard_events(&self) {
        self.events.lock().clear();
    }

    fn take_doorbells(&self, _: &GuestRam, room: &mut [Doorbell]) -> (usize, bool) {
        let mut queued = self.doorbells.lock();
        let count = room.len().min(queued.len());
        room[..count].fill_with(|| queued.pop_front().unwrap());
        (count, !queued.is_empty())
    }
}

struct Wire {
    world: Weak<World>,
    device: Arc<SharedDevice>,
    queues: Arc<Queues>,
    commands_sent: u64,
}

impl Wire {
    fn world(&self) -> Arc<World> {
        self.world.upgrade().expect("the world outlives its guests")
    }
}

impl link::Link for Wire {
    fn start(&mut self, ram: &GuestRam) -> Result<DeviceInfo> {
        let layout = self.world().layout;
        if layout == Layout::Stamped {
            let features = Features::FAST_RINGS
                | Features::SEND_BITMAP
                | Features::SAVED_STATE
                | Features::VERBS;
            let (hello, mut answer) = (Hello { features }, HelloResponse::default());
            self.command(ram, Command::HELLO, hello.as_bytes(), answer.as_mut_bytes())?;
            return Ok(DeviceInfo {
                layout,
                features: answer.features,
                capabilities: answer.capabilities,
                max_inline_data: 0,
                doorbell_frame: 0,
            });
        }
        Ok(DeviceInfo {
            layout,
            features: Features::empty(),
            capabilities: self.device.start(self.world().abi()).unwrap(),
            max_inline_data: 0,
            doorbell_frame: 0,
        })
    }

    fn stop(&mut self, _: &GuestRam) -> Result<()> {
        self.device.reset();
        Ok(())
    }

    fn command(
        &mut self,
        _: &GuestRam,
        command: Command,
        request: &[u8],
        response: &mut [u8],
    ) -> Result<()> {
        self.commands_sent += 1;
        let request = link::with_header(command, self.commands_sent, request);
        let world = self.world();
        let reply = loop {
            let reply = self.device.execute(&request, world.now());
            if !world.recover() {
                break reply;
            }
        };
        if reply.errno != 0 {
            let errno = reply.errno.into();
            return Err(Error::Refused { command, errno });
        }
        response.copy_from_slice(&reply.bytes()[size_of::<ResponseHeader>()..][..response.len()]);
        Ok(())
    }

    fn ring(&mut self, _: &GuestRam, page: u32, doorbell: Doorbell) -> Result<()> {
        let world = self.world();
        if world.layout == Layout::Stamped {
            self.queues.doorbells.lock().push_back(doorbell);
            self.device.kick();
            return Ok(());
        }
        let kind = match doorbell.kind {
            DoorbellKind::SEND => StockDoorbell::Send,
            DoorbellKind::RECV => StockDoorbell::Recv,
            DoorbellKind::SRQ => StockDoorbell::SrqRecv,
            _ => StockDoorbell::EmptyPoll,
        };
        self.device
            .ring_stock(page, kind, doorbell.handle, world.now());
        Ok(())
    }

    fn next_event(&mut self, _: &GuestRam, _: Duration) -> Result<Option<Event>> {
        Ok(self.queues.events.lock().pop_front())
    }

    fn change_memory(&mut self, _: MemoryChange<'_>) -> Result<()> {
        Err(Error::Unsupported("change memory"))
    }

    fn pause(&mut self) -> Result<()> {
        self.device.freeze();
        Ok(())
    }

    fn resume(&mut self, _: &GuestRam) -> Result<()> {
        self.device.thaw();
        Ok(())
    }

    fn reset(&mut self, ram: &GuestRam) -> Result<()> {
        self.stop(ram)
    }
}
