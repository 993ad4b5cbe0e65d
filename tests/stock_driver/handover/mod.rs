//! A VMM's connection, and its guest's objects, pass from one daemon to the next.

mod format;
mod function;
mod refusals;
mod traffic;

use std::fs::File;
use std::io::{Seek, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use pvrdma_driver::Node;
use pvrdma_testkit::{Daemon, service_command};
use pvrdmad::socket::receive_with_fds;
use serde_json::Value;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use crate::node_on;

/// The configuration of one device, with more `keys`.
fn config(keys: &str) -> String {
    format!("[[device]]\nname = 'device0'\ntransport = 'vfio-user'\n{keys}")
}

fn boot(keys: &str) -> Result<(Daemon, Node)> {
    let daemon = Daemon::launch_with_config(service_command(), &config(keys))?;
    let node = node_on(&daemon, 0)?;
    Ok((daemon, node))
}

fn stop(daemon: &mut Daemon) -> Result<()> {
    ensure!(daemon.process.stop(Signal::SIGTERM)?.success());
    Ok(())
}

fn queue_ends(daemon: &mut Daemon) -> Result<Vec<UnixDatagram>> {
    let kept = daemon.store.as_mut().context("it is a service")?.kept()?;
    let ends = kept.iter().map(|(_, end)| Ok(end.try_clone()?.into()));
    ends.collect()
}

fn file_with(bytes: &[u8]) -> Result<OwnedFd> {
    let mut file = tempfile::tempfile()?;
    file.write_all(bytes)?;
    Ok(file.into())
}

/// One message of the queue.
struct Message {
    description: Value,
    files: Vec<OwnedFd>,
}

impl Message {
    fn take(daemon: &mut Daemon) -> Result<Option<Self>> {
        let receive = |end| receive_with_fds(end, &mut [0], 64).ok()?.1;
        let Some(mut files) = queue_ends(daemon)?.into_iter().find_map(receive) else {
            return Ok(None);
        };
        let mut file = File::from(files.pop().context("it has a description")?);
        file.rewind()?;
        let description = serde_json::from_reader(file)?;
        Ok(Some(Self { description, files }))
    }

    fn left_by(daemon: &mut Daemon) -> Result<Self> {
        stop(daemon)?;
        Self::take(daemon)?.with_context(|| daemon.log())
    }

    fn put(mut self, daemon: &mut Daemon) -> Result<()> {
        (self.files).push(file_with(self.description.to_string().as_bytes())?);
        let fds = Vec::from_iter(self.files.iter().map(AsRawFd::as_raw_fd));
        queue_ends(daemon)?[0].send_with_fds(&[&[0_u8][..]], &fds)?;
        Ok(())
    }
}
