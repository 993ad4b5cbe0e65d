//! The socket between the daemon and its broker. A message is one byte, which may bring a
//! descriptor, and then a line of JSON. Each side waits for the other's before it sends the next.

use std::io::{BufRead, BufReader, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_MESSAGE_BYTES: u64 = 64 << 20;

/// A message as it is sent.
pub(super) fn encode(message: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string(message)? + "\n")
}

pub(super) fn send(
    mut channel: &UnixStream,
    line: &str,
    file: Option<BorrowedFd<'_>>,
) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        ancillary.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    let start = [IoSlice::new(&[0])];
    retry_on_intr(|| sendmsg(channel, &start, &mut ancillary, SendFlags::NOSIGNAL))?;
    Ok(channel.write_all(line.as_bytes())?)
}

/// It fails once the other side has gone.
pub(super) fn receive<T: DeserializeOwned>(channel: &UnixStream) -> Result<(T, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let mut start = [0];
    let start = &mut [IoSliceMut::new(&mut start)];
    retry_on_intr(|| recvmsg(channel, start, &mut ancillary, RecvFlags::CMSG_CLOEXEC))?;
    let file = ancillary.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    let mut line = String::new();
    BufReader::new(channel.take(MAX_MESSAGE_BYTES)).read_line(&mut line)?;
    Ok((serde_json::from_str(&line)?, file))
}
