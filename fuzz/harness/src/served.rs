//! What the targets of both transports have in common: a device with a worker, behind a socket.

use std::io::{ErrorKind, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::Result;
use pvrdma_backend::SharedDevice;
use pvrdma_backend::local::LocalFabric;
use pvrdma_device::Tuning;
use pvrdma_driver::abi::QpState;
use pvrdma_driver::{Connection, Guest, Node, Payload, QpConfig, RecvWr, numbered_gid};
use pvrdmad::config::{DeviceConfig, split_settings};
use pvrdmad::socket::{Endpoint, HandoverQueue, Loopback, Stopper};
use pvrdmad::transport::{self, Handover, Succession};
use pvrdmad::worker::{DeviceSlot, Worker};

use crate::input::Input;
use crate::stage::expect_empty;

/// Few enough to fit the socket's buffer, since the replies may be read at the end.
pub const MESSAGES: usize = 64;
pub const RAM_SIZE: u64 = 4 << 20;

thread_local! {
    /// Its descriptors are never closed, so all runs share one.
    static QUEUE: Arc<HandoverQueue> = HandoverQueue::new().expect("sockets can be made").into();
}

pub struct Served {
    config: DeviceConfig,
    slot: Arc<DeviceSlot>,
    _worker: Worker,
}

impl Served {
    pub fn new(transport: &str) -> Result<Self> {
        let settings = split_settings(&format!("socket=unused,transport={transport}"))?;
        let config = DeviceConfig::from_settings(&settings, None)?;
        let worker = Worker::spawn(0, None, &Default::default(), None)?;
        let (fabric, tuning) = (LocalFabric::default(), Tuning::default());
        let slot =
            worker.add_device(|wake| SharedDevice::new(config.identity(), &fabric, tuning, wake));
        Ok(Self {
            config,
            slot,
            _worker: worker,
        })
    }

    /// Serves one VMM, and checks that it leaves nothing.
    pub fn serve(&self, play_vmm: impl FnOnce(UnixStream) -> Result<()>) -> Result<()> {
        self.run(Succession::default(), |socket, _| play_vmm(socket))?;
        expect_empty(&self.slot.device)
    }

    /// Like [`Self::serve`], but `next` takes the connection over between two parts of the play.
    pub fn serve_with_handover<T>(
        &self,
        next: &Self,
        play_first: impl FnOnce(UnixStream) -> Result<T>,
        play_rest: impl FnOnce(T) -> Result<()>,
    ) -> Result<()> {
        let queue = QUEUE.with(Arc::clone);
        queue.start_accepting();
        let succession = |inherited| Succession {
            inherited,
            queue: Some(queue.clone()),
        };
        let vmm = self.run(succession(None), |socket, stopper| {
            let vmm = play_first(socket);
            stopper.stop();
            vmm
        })?;
        // There is none if the VMM has been dropped.
        match Handover::take_all(&queue).pop() {
            None => play_rest(vmm),
            inherited => next.run(succession(inherited), |_, _| play_rest(vmm)),
        }?;
        expect_empty(&next.slot.device)
    }

    fn run<T>(
        &self,
        succession: Succession,
        play_vmm: impl FnOnce(UnixStream, &Stopper) -> Result<T>,
    ) -> Result<T> {
        let (ours, theirs) = UnixStream::pair()?;
        let endpoint = Endpoint::Connected(theirs, Loopback::new()?);
        let (config, slot, stopper) = (&self.config, &self.slot, Stopper::new()?);
        std::thread::scope(|scope| {
            let server =
                scope.spawn(|| transport::serve(config, &endpoint, slot, &stopper, succession));
            let outcome = play_vmm(ours, &stopper);
            server.join().expect("the server does not panic")?;
            outcome
        })
    }
}

/// A guest with a QP whose receive may be flushed, so that there are completions and interrupts.
pub fn with_receive(input: &mut Input<'_>, guest: Guest) -> Result<Node> {
    let mut node = Node::new(guest, numbered_gid(0))?;
    let guest = &mut node.guest;
    let qp = guest.create_qp(node.pd, &QpConfig::rc(node.cq))?;
    guest.apply(qp, &Connection::to(node.gid, qp.number).transitions()[..1])?;
    guest.post_recv(qp, RecvWr::new(Payload::EMPTY))?;
    if input.one_in(2) {
        guest.arm(node.cq, false)?;
        guest.set_qp_state(qp, QpState::ERR)?;
    }
    Ok(node)
}

/// Returns once the server has dealt with everything.
pub fn hang_up(socket: &mut UnixStream) -> Result<()> {
    socket.shutdown(Shutdown::Write)?;
    match socket.read_to_end(&mut Vec::new()) {
        Err(error) if error.kind() != ErrorKind::ConnectionReset => Err(error.into()),
        _ => Ok(()),
    }
}
