//! Passing a VMM's connection to the next daemon, since QEMU would never make another.

mod files;
pub(super) mod format;

use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::time::{ClockId, clock_gettime};

pub(super) use self::files::Files;
use self::format::{Description, Heading, VERSION};
use super::channel::{Channel, count_waiting_requests};
use super::session::Session;
use crate::config::{DeviceConfig, Transport};
use crate::socket::HandoverQueue;

/// After less than this, QEMU has not given up on a request: its `x-msg-timeout` is 5 seconds.
const SAFE_ABSENCE: Duration = Duration::from_secs(4);

/// A connection that an earlier daemon has left. Dropping it hangs up on the VMM.
pub struct Handover {
    description: Description,
    /// The last one holds the description.
    files: Files,
}

impl Handover {
    /// Logs those that are of no use.
    pub fn take_all(queue: &HandoverQueue) -> Vec<Self> {
        let open = |fds: Option<_>| {
            let fds = fds.context("the limit of open files leaves no room for it");
            let opened = fds.and_then(Self::open);
            let warn = |error: &_| log::warn!("dropped a VMM of the last daemon: {error:#}");
            opened.inspect_err(warn).ok()
        };
        queue.take_all().into_iter().filter_map(open).collect()
    }

    fn open(fds: Vec<OwnedFd>) -> Result<Self> {
        let (last, files, mut text) = (fds.len().wrapping_sub(1), Files(fds), String::new());
        let mut file = File::from(files.get(last)?);
        file.rewind()?;
        file.read_to_string(&mut text)?;
        let Heading { version, device } = serde_json::from_str(&text)?;
        ensure!(
            version == VERSION,
            "that of {device} comes in format {version}, which needs a newer pvrdmad"
        );
        let description = serde_json::from_str(&text).context(device)?;
        Ok(Self { description, files })
    }

    /// For a daemon that cannot start. A VMM stands still for each request that nobody answers, so
    /// only those stay in the queue that the next daemon could still serve.
    pub fn drop_hopeless() {
        if let Ok(Some(queue)) = HandoverQueue::inherited() {
            for handover in Self::take_all(&queue) {
                handover.put_back(&queue);
            }
        }
    }

    pub(in crate::transport) fn put_back(self, queue: &HandoverQueue) {
        if let Err(error) = self.check_vmm().and_then(|()| queue.push(&self.files.0)) {
            log::warn!(target: self.device(), "dropped the VMM: {error:#}");
        }
    }

    pub fn device(&self) -> &str {
        &self.description.device
    }

    /// The VMM must get no device that it could not have connected to.
    pub fn is_for(&self, device: &DeviceConfig) -> bool {
        let socket = device.path().map(|path| path.to_string_lossy());
        (device.transport, &*device.name) == (Transport::VfioUser, self.device())
            && socket.as_deref() == Some(&self.description.socket)
    }

    pub(super) fn connection(&self) -> Result<UnixStream> {
        Ok(self.files.get(self.description.connection)?.into())
    }

    /// Has a new `channel` and `session` go on where the last daemon's have stopped.
    pub(super) fn resume(self, channel: &mut Channel<'_>, session: &mut Session<'_>) -> Result<()> {
        self.check_vmm()?;
        channel.resume(&self.description.input, &self.files)?;
        session.resume(&self.description.session, &self.files)?;
        // Restoring takes its time too.
        self.check_vmm()
    }

    /// A VMM sends its next request once it has given up on the last. Its guest may then have freed
    /// the pages of objects that the device still has.
    fn check_vmm(&self) -> Result<()> {
        let Description { input, .. } = &self.description;
        let waiting = count_waiting_requests(&self.connection()?, &input.bytes);
        let waiting = waiting.context("it has left meanwhile")?;
        let stopped_at = Duration::from_millis(self.description.stopped_at_ms);
        let absence = monotonic_time()?.saturating_sub(stopped_at);
        ensure!(
            waiting < 2 || absence < SAFE_ABSENCE,
            "it has given up on a request, after {} s without a daemon; restart the VM",
            absence.as_secs()
        );
        Ok(())
    }
}

/// The device must be frozen.
pub(super) fn hand_over(
    queue: &HandoverQueue,
    config: &DeviceConfig,
    channel: &Channel<'_>,
    session: &Session<'_>,
) -> Result<()> {
    let mut files = Files::default();
    let description = Description {
        version: VERSION,
        device: config.name.to_string(),
        socket: (config.path().context("it has no path")?.to_string_lossy()).into(),
        stopped_at_ms: monotonic_time()?.as_millis().try_into()?,
        connection: files.add(channel.socket())?,
        input: channel.describe(&mut files)?,
        session: session.describe(&mut files)?,
    };
    files.add_bytes(&serde_json::to_vec(&description)?)?;
    queue.push(&files.0)
}

fn monotonic_time() -> nix::Result<Duration> {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from)
}
