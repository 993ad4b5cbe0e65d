//! The daemon's side of the control socket. It carries out one request at a time, as each is
//! complete, and waits for no client.

use std::collections::HashMap;
use std::io::{self, BufWriter, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};
use serde::Serialize;

use super::connection::Connection;
use super::{Request, Status};
use crate::config::Setting;
use crate::duty_cycle::PacedWriter;
use crate::limits;
use crate::socket::Stopper;

/// A client that neither sends nor takes anything for so long is dropped.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// Beyond these, a new client takes the place of the one that has been idle longest.
const MAX_CLIENTS: usize = 256;
const MAX_CLIENTS_WHEN_SHORT_OF_DESCRIPTORS: usize = 4;

/// Carries out the requests. The daemon's table of devices implements it.
pub trait Service {
    fn status(&mut self) -> Status;

    fn inspect(&mut self, device: Option<&str>) -> Result<Status>;

    /// Returns the socket of the device, which may have been there already.
    fn add(&mut self, settings: Vec<Setting>) -> Result<PathBuf>;

    /// Returns a remark, if there is one.
    fn remove(&mut self, name: &str, force: bool) -> Result<Option<String>>;

    /// Returns a line for each change.
    fn reload(&mut self) -> Result<Vec<String>>;

    /// Runs between requests. Returns how soon it is to run again.
    fn sample(&mut self) -> Duration;
}

pub fn serve(listener: &UnixListener, stopper: &Stopper, service: impl Service) -> Result<()> {
    let Some(alarm) = stopper.alarm() else {
        return Ok(());
    };
    let mut manager = EventManager::new_with_capacity(MAX_CLIENTS + 2)?;
    let id = manager.add_subscriber(Server {
        listener,
        stopper,
        service,
        clients: HashMap::new(),
    });
    for fd in [listener.as_raw_fd(), alarm.as_raw_fd()] {
        manager
            .event_ops(id)?
            .add(Events::new_raw(fd, EventSet::IN))?;
    }
    let mut next_sample = Instant::now();
    while !stopper.is_stopped() {
        if next_sample <= Instant::now() {
            let interval = manager.subscriber_mut(id)?.service.sample();
            next_sample = Instant::now() + interval;
        }
        // Taken before the wait, so that a slow request does not make other clients seem idle.
        let now = Instant::now();
        let wait = next_sample.saturating_duration_since(now).as_millis() + 1;
        manager.run_with_timeout(wait.try_into().unwrap_or(i32::MAX))?;
        let clients = &mut manager.subscriber_mut(id)?.clients;
        let idle = clients.extract_if(|_, client| now >= client.last_active + IDLE_TIMEOUT);
        for (_, client) in Vec::from_iter(idle) {
            manager.event_ops(id)?.remove(client.events())?;
        }
    }
    Ok(())
}

struct Server<'a, S> {
    listener: &'a UnixListener,
    stopper: &'a Stopper,
    service: S,
    clients: HashMap<RawFd, Connection>,
}

impl<S: Service> MutEventSubscriber for Server<'_, S> {
    fn init(&mut self, _: &mut EventOps<'_>) {}

    fn process(&mut self, events: Events, ops: &mut EventOps<'_>) {
        match self.clients.get_mut(&events.fd()) {
            _ if self.stopper.is_stopped() => {}
            None => self.accept(ops),
            Some(client) => {
                if !client.advance(|line| answer(line, &mut self.service)) {
                    self.close(events.fd(), ops);
                }
            }
        }
    }
}

impl<S> Server<'_, S> {
    fn accept(&mut self, ops: &mut EventOps<'_>) {
        let most = match limits::has_spare_descriptors(1) {
            true => MAX_CLIENTS,
            false => MAX_CLIENTS_WHEN_SHORT_OF_DESCRIPTORS,
        };
        let idlest = self.clients.iter().min_by_key(|(_, it)| it.last_active);
        if let Some((&fd, _)) = idlest.filter(|_| self.clients.len() >= most) {
            self.close(fd, ops);
        }
        match self.listener.accept() {
            Ok((socket, _)) => {
                if let Ok(client) = Connection::new(socket)
                    && ops.add(client.events()).is_ok()
                {
                    self.clients.insert(client.events().fd(), client);
                }
            }
            Err(error) => {
                let error = limits::explain(error.into());
                log::warn!("refused a control client: {error:#}");
                let refusal = encode::<()>(Err(error)).unwrap_or_default();
                limits::refuse_next(self.listener, |mut client| drop(client.write_all(&refusal)));
            }
        }
    }

    fn close(&mut self, fd: RawFd, ops: &mut EventOps<'_>) {
        if let Some(client) = self.clients.remove(&fd) {
            let _ = ops.remove(client.events());
        }
    }
}

fn answer(line: &[u8], service: &mut impl Service) -> io::Result<Vec<u8>> {
    match serde_json::from_slice(line).context("bad request") {
        Ok(Request::Status) => encode(Ok(service.status())),
        Ok(Request::Inspect { device }) => encode(service.inspect(device.as_deref())),
        Ok(Request::Add { settings }) => encode(service.add(settings)),
        Ok(Request::Remove { name, force }) => encode(service.remove(&name, force)),
        Ok(Request::Reload) => encode(service.reload()),
        Err(error) => encode::<()>(Err(error)),
    }
}

fn encode<T: Serialize>(answer: Result<T>) -> io::Result<Vec<u8>> {
    let mut writer = BufWriter::new(PacedWriter::new());
    serde_json::to_writer(&mut writer, &answer.map_err(|error| format!("{error:#}")))?;
    Ok(writer.into_inner()?.bytes)
}
