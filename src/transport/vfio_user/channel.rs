//! Messages on the socket: framing, passed descriptors and replies.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, ensure};
use pvrdma_ring::abi::vfio_user::{Header, MessageFlags};
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use crate::socket::receive_with_fds;

/// The most bytes in one region access.
pub(super) const MAX_DATA: usize = 4096;
/// The most descriptors in one message.
pub(super) const MAX_FDS: usize = 8;
const MAX_MESSAGE: usize = 2 * MAX_DATA;
const HEADER_SIZE: usize = size_of::<Header>();

pub(super) struct Message<'a> {
    pub header: Header,
    pub body: &'a [u8],
    pub fds: Vec<OwnedFd>,
}

/// Takes in whatever has arrived at once, so that a message costs one system call each way.
pub(super) struct Channel<'a> {
    socket: &'a UnixStream,
    input: Box<[u8]>,
    /// The part of `input` that is not handled yet.
    start: usize,
    end: usize,
    /// Each with the end of the read that brought it. Linux ends a read with the bytes that
    /// descriptors were sent with, so they belong to the message that this position is in.
    fds: Vec<(usize, OwnedFd)>,
    output: Vec<u8>,
}

impl<'a> Channel<'a> {
    pub fn new(socket: &'a UnixStream) -> Self {
        Self {
            socket,
            input: vec![0; MAX_MESSAGE].into(),
            start: 0,
            end: 0,
            fds: Vec::new(),
            output: Vec::with_capacity(MAX_MESSAGE),
        }
    }

    /// Has `handle` append the body of the next message's reply, and sends that if it is wanted.
    /// Returns false once the VMM has left.
    pub fn answer_next(
        &mut self,
        handle: impl FnOnce(Message<'_>, &mut Vec<u8>) -> Result<(), Errno>,
    ) -> anyhow::Result<bool> {
        let header = loop {
            match self.whole_message()? {
                Some(header) => break header,
                None if self.receive()? => {}
                None => return Ok(false),
            }
        };
        let body = self.start + HEADER_SIZE..self.start + header.size as usize;
        self.start = body.end;
        let fds = self.fds.extract_if(.., |(end, _)| *end <= body.end);
        let message = Message {
            header,
            fds: fds.map(|(_, fd)| fd).collect(),
            body: &self.input[body],
        };
        self.output.resize(HEADER_SIZE, 0);
        let outcome = handle(message, &mut self.output);
        if header.flags.contains(MessageFlags::NO_REPLY) {
            return Ok(true);
        }
        self.reply(header, outcome)
    }

    fn whole_message(&self) -> anyhow::Result<Option<Header>> {
        let input = &self.input[self.start..self.end];
        let Ok((header, _)) = Header::read_from_prefix(input) else {
            return Ok(None);
        };
        let size = header.size as usize;
        ensure!(
            (HEADER_SIZE..=MAX_MESSAGE).contains(&size),
            "a vfio-user message cannot be {size} bytes long; does the VMM speak that protocol?"
        );
        ensure!(
            !header.flags.contains(MessageFlags::REPLY),
            "it sent a vfio-user reply to no request; does it speak that protocol?"
        );
        Ok((size <= input.len()).then_some(header))
    }

    fn receive(&mut self) -> anyhow::Result<bool> {
        self.input.copy_within(self.start..self.end, 0);
        self.fds.iter_mut().for_each(|(end, _)| *end -= self.start);
        (self.start, self.end) = (0, self.end - self.start);

        let (len, fds) = match receive_with_fds(self.socket, &mut self.input[self.end..], MAX_FDS) {
            Err(Errno::CONNRESET) => return Ok(false),
            other => other?,
        };
        // One message may be unfinished when the next one's descriptors come.
        let fds = fds.filter(|fds| self.fds.len() + fds.len() <= 2 * MAX_FDS);
        let fds = fds.context("it sent more descriptors than the daemon can take")?;
        self.end += len;
        self.fds.extend(fds.into_iter().map(|fd| (self.end, fd)));
        Ok(len > 0)
    }

    fn reply(&mut self, mut header: Header, outcome: Result<(), Errno>) -> anyhow::Result<bool> {
        (header.flags, header.errno) = (MessageFlags::REPLY, 0);
        if let Err(errno) = outcome {
            self.output.truncate(HEADER_SIZE);
            header.flags |= MessageFlags::ERROR;
            header.errno = errno.raw_os_error().unsigned_abs();
        }
        header.size = self.output.len() as u32;
        self.output[..HEADER_SIZE].copy_from_slice(header.as_bytes());
        match self.socket.write_all(&self.output) {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
            Err(error) => Err(error.into()),
        }
    }
}
