//! The socket between the daemon and its broker. A message is one byte, which may bring a
//! descriptor, and then a line of JSON. Each side waits for the other's before it sends the next.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use crate::socket::receive_with_fds;

const MAX_MESSAGE_BYTES: u64 = 64 << 20;

pub(super) fn encode(message: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string(message)? + "\n")
}

pub(super) fn send(mut channel: &UnixStream, line: &str, fd: Option<RawFd>) -> Result<()> {
    channel.send_with_fds(&[&[0][..]], fd.as_slice())?;
    Ok(channel.write_all(line.as_bytes())?)
}

/// Fails once the other side has gone.
pub(super) fn receive<T: DeserializeOwned>(channel: &UnixStream) -> Result<(T, Option<OwnedFd>)> {
    let (_, fds) = receive_with_fds(channel, &mut [0], 1)?;
    let mut line = String::new();
    BufReader::new(channel.take(MAX_MESSAGE_BYTES)).read_line(&mut line)?;
    Ok((serde_json::from_str(&line)?, fds.unwrap_or_default().pop()))
}
