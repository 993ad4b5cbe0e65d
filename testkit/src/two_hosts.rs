//! Two daemons' TCP paths in one [`World`], joined by wires that move only when a test says so.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use pvrdma_backend::directory::{Directory, Message, PeerId};
use pvrdma_backend::link::Key;
use pvrdma_backend::local::LocalFabric;
use pvrdma_backend::tcp::frame::{Addressee, Frame};
use pvrdma_backend::tcp::{Error, Hosts, Receiver, Settings, Stream};
use pvrdma_device::{Lane, Turn};
use pvrdma_driver::{Node, Result};

use crate::world::World;

/// How far the clock moves for each record that crosses a wire.
const STEP: Duration = Duration::from_micros(20);
/// How far it moves while nothing does.
const QUIET_STEP: Duration = Duration::from_millis(1);

struct Host {
    fabric: LocalFabric,
    directory: Arc<Directory>,
    hosts: Arc<Hosts>,
    /// Its name for the other one.
    peer: PeerId,
}

struct End {
    stream: Arc<Stream>,
    receiver: Receiver,
    /// The records that are on their way to this end.
    arriving: VecDeque<Vec<u8>>,
}

pub struct TwoHosts {
    pub world: Arc<World>,
    hosts: [Host; 2],
    /// Each has an end at each host.
    wires: Vec<[End; 2]>,
    /// While set for a host, records leave the other and do not arrive at it.
    pub is_deaf: [bool; 2],
    /// The same for one lane, both ways.
    pub stalled_lane: Option<Lane>,
    pub bytes_carried: usize,
    /// Whom replies to the latest request on a wire must name.
    pub latest_requester: Option<Addressee>,
}

impl Host {
    fn new() -> Self {
        let settings = Settings {
            key: Key::new([0; 32]),
            allows_plain_text: false,
            linger: Duration::ZERO,
        };
        let directory = Arc::<Directory>::default();
        let hosts = Hosts::new(directory.clone(), settings, NonZeroUsize::MIN);
        Self {
            fabric: LocalFabric::with_peers(hosts.clone()),
            peer: directory.add_unlinked_peer(),
            directory,
            hosts,
        }
    }

    fn end(&self, stream: Arc<Stream>) -> End {
        End {
            receiver: Receiver::new(self.directory.clone(), stream.clone()),
            stream,
            arriving: VecDeque::new(),
        }
    }
}

impl TwoHosts {
    pub fn new(world: Arc<World>) -> Self {
        Self {
            world,
            hosts: [Host::new(), Host::new()],
            wires: Vec::new(),
            is_deaf: [false; 2],
            stalled_lane: None,
            bytes_carried: 0,
            latest_requester: None,
        }
    }

    /// A guest on host 0 or 1, which the other host learns of at once.
    pub fn boot(&self, host: usize, network: &str) -> Result<Node> {
        let (home, other) = (&self.hosts[host], &self.hosts[1 - host]);
        let node = self.world.boot_on(&home.fabric, network)?;
        for message in home.directory.whole_table(home.peer) {
            if let Message::Change(id, change) = message {
                let learnt = other.directory.learn(other.peer, id, change);
                learnt.expect("the table is small");
            }
        }
        Ok(node)
    }

    /// The connections that are open.
    pub fn connections(&self) -> usize {
        self.wires.len()
    }

    /// Resets every connection. What was on its way is lost.
    pub fn reset(&mut self) {
        self.accept();
        for end in self.wires.drain(..).flatten() {
            end.stream.close();
        }
    }

    /// Gives the devices every turn that workers would within `duration`, and moves their records.
    pub fn pass(&mut self, duration: Duration) {
        let (end, mut quiet_steps) = (self.world.now() + duration, 0);
        while self.world.now() < end {
            quiet_steps = if self.step() { 0 } else { quiet_steps + 1 };
            if quiet_steps > 2 {
                self.world
                    .pass(QUIET_STEP.min(end.saturating_duration_since(self.world.now())));
            }
        }
    }

    /// Moves a record each way on each wire. Returns whether there was one.
    pub fn step(&mut self) -> bool {
        self.world.pass(STEP);
        self.accept();
        let (now, mut has_moved) = (self.world.now(), false);
        for wire in &mut self.wires {
            for (from, to) in [(0, 1), (1, 0)] {
                let End {
                    stream,
                    receiver,
                    arriving,
                } = &mut wire[to];
                let is_stalled = self.is_deaf[to] || self.stalled_lane == Some(stream.lane);
                if let Some(record) = arriving.pop_front_if(|_| !is_stalled) {
                    let mut frames = &record[..];
                    (receiver.handle(&mut frames, &mut Turn::unlimited(now)))
                        .expect("its peer is honest");
                    assert!(frames.is_empty(), "no device is locked");
                    stream.life().heard = Some(now);
                    has_moved = true;
                }
                let stream = wire[from].stream.clone();
                stream.announce_receives();
                let mut outgoing = stream.outgoing();
                if let Some(record) = outgoing.take_record() {
                    let mut frames = record.frames();
                    while let Ok((frame, _)) = Frame::take(&mut frames) {
                        if let Frame::Route(route) = frame {
                            self.latest_requester = Some(route.requester);
                        }
                    }
                    self.bytes_carried += record.frames().len();
                    wire[to].arriving.push_back(record.frames().into());
                    has_moved = true;
                }
                has_moved |= outgoing.wake_a_sleeper(stream.lane);
            }
        }
        has_moved
    }

    /// Has `host` take `frames` as if the other had sent them on that lane.
    pub fn inject(
        &mut self,
        host: usize,
        lane: Lane,
        mut frames: &[u8],
    ) -> std::result::Result<(), Error> {
        let (now, sender) = (self.world.now(), &self.hosts[1 - host]);
        sender.hosts.host(sender.peer).stream(lane, now);
        self.accept();
        let Some(wire) = self
            .wires
            .iter_mut()
            .find(|wire| wire[host].stream.lane == lane)
        else {
            return Err(Error::Closed);
        };
        let handled = wire[host]
            .receiver
            .handle(&mut frames, &mut Turn::unlimited(now));
        handled.inspect_err(|_| wire[host].stream.close())
    }

    /// Drops the wires that an end has closed, and makes one for each stream that is being dialled.
    fn accept(&mut self) {
        let is_closed = |wire: &mut [End; 2]| wire.iter().any(|end| end.stream.is_closed());
        for end in self.wires.extract_if(.., is_closed).flatten() {
            end.stream.close();
        }
        for (from, to) in [(0, 1), (1, 0)] {
            let (dialler, other) = (&self.hosts[from], &self.hosts[to]);
            for stream in dialler.hosts.host(dialler.peer).streams() {
                if !self
                    .wires
                    .iter()
                    .any(|wire| Arc::ptr_eq(&wire[from].stream, &stream))
                {
                    let accepted = other.hosts.host(other.peer).adopt(
                        stream.lane,
                        from == 0,
                        self.world.now(),
                    );
                    let mut wire = [dialler.end(stream), other.end(accepted)];
                    wire.rotate_left(from);
                    self.wires.push(wire);
                }
            }
        }
    }
}

/// The bytes of `frames`, each with a payload of ones.
pub fn encode(frames: &[Frame]) -> Vec<u8> {
    let encode = |frame: &Frame| {
        let header = postcard::to_stdvec(frame).expect("a frame can be encoded");
        [header, vec![0xff; frame.payload_len()]]
    };
    Vec::from_iter(frames.iter().flat_map(encode)).concat()
}
