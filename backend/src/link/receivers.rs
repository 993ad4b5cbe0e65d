//! The connections that come from peers, from their arrival to their end.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use event_manager::{EventOps, EventSet, Events, MutEventSubscriber};

use super::arrival::{Arrival, Purpose};
use super::channel::Error;
use super::peer::{Inbound, Peer};
use super::service::Link;

/// Each connection costs a descriptor and buffers before it has shown that it knows the key.
const MAX_LINKS_PER_ADDRESS: usize = 8;
/// One that has not said what it is for costs only a descriptor. All of a peer's workers may connect at once.
const MAX_ARRIVALS_PER_ADDRESS: usize = 64;

pub(super) struct Connection {
    peer: Arc<Peer>,
    pub from: IpAddr,
    stage: Stage,
}

enum Stage {
    Arrived(Arrival),
    Link(Box<Inbound>),
}

impl Connection {
    pub fn deadline(&self) -> Instant {
        match &self.stage {
            Stage::Arrived(arrival) => arrival.deadline,
            Stage::Link(inbound) => inbound.receiver.deadline(),
        }
    }
}

pub(super) struct Receivers<'a> {
    pub link: &'a Link,
    pub connections: HashMap<RawFd, Connection>,
}

impl MutEventSubscriber for Receivers<'_> {
    fn init(&mut self, _: &mut EventOps<'_>) {}

    fn process(&mut self, events: Events, ops: &mut EventOps<'_>) {
        if let Some(connection) = self.connections.remove(&events.fd()) {
            let from = connection.from;
            if let Err(error) = self.serve(events.fd(), connection, ops) {
                log::warn!("the link from {from} ended: {error}");
            }
        } else if !self.link.stopped.load(Ordering::Acquire) {
            match self.link.listener.accept() {
                Ok((stream, from)) => self.admit(stream, from.ip().to_canonical(), ops),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) => return log::warn!("cannot accept a peer: {error}"),
            }
            // This has the listener reported again if another connection is waiting.
            let _ = ops.modify(self.link.listener_events());
        }
    }
}

impl Receivers<'_> {
    fn admit(&mut self, stream: TcpStream, from: IpAddr, ops: &mut EventOps<'_>) {
        let Some(peer) = self.link.roster.at(from) else {
            // A daemon that listens everywhere finds itself in its list by connecting.
            if !stream
                .local_addr()
                .is_ok_and(|to| to.ip().to_canonical() == from)
            {
                log::warn!("refused a link from {from}, which neither --peer nor etcd names");
            }
            return;
        };
        let fd = stream.as_raw_fd();
        let kept = Arrival::new(stream).and_then(|arrival| {
            let stage = Stage::Arrived(arrival);
            self.keep(fd, Connection { peer, from, stage }, ops)
        });
        if let Err(error) = kept {
            log::warn!("refused a link from {from}: {error}");
        }
    }

    /// Waits for what comes on `connection`, if its address has room for another at its stage.
    fn keep(
        &mut self,
        fd: RawFd,
        connection: Connection,
        ops: &mut EventOps<'_>,
    ) -> Result<(), Error> {
        let kind = |it: &Connection| (it.from, std::mem::discriminant(&it.stage));
        let others = self
            .connections
            .values()
            .filter(|it| kind(it) == kind(&connection));
        let most = match connection.stage {
            Stage::Arrived(_) => MAX_ARRIVALS_PER_ADDRESS,
            Stage::Link(_) => MAX_LINKS_PER_ADDRESS,
        };
        if others.count() >= most {
            return Err(Error::Crowded);
        }
        ops.add(Events::new_raw(fd, EventSet::IN))
            .map_err(io::Error::other)?;
        self.connections.insert(fd, connection);
        Ok(())
    }

    fn serve(
        &mut self,
        fd: RawFd,
        mut connection: Connection,
        ops: &mut EventOps<'_>,
    ) -> Result<(), Error> {
        let peer = connection.peer.clone();
        // Each of these is none while the connection stays at its stage.
        let outcome = match &mut connection.stage {
            Stage::Arrived(arrival) => arrival.read_greeting().transpose(),
            Stage::Link(inbound) => match peer.receive(inbound) {
                Ok(true) => None,
                ended => Some(ended.map(|_| Purpose::Link)),
            },
        };
        let Some(outcome) = outcome else {
            self.connections.insert(fd, connection);
            return Ok(());
        };
        let _ = ops.remove(Events::empty_raw(fd));
        let Stage::Arrived(arrival) = connection.stage else {
            return outcome.map(drop);
        };
        match outcome {
            Ok(Purpose::Data) => (self.link.take_data_connection)(peer.id, arrival.stream),
            Ok(Purpose::Link) => {
                connection.stage = Stage::Link(peer.accept(arrival.stream)?.into());
                self.keep(fd, connection, ops)?;
            }
            Err(Error::Closed) => {}
            Err(Error::FirstRelease) if !peer.note_first_release() => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}
