//! Messages on the socket: framing, passed descriptors and replies.

use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, bail, ensure};
use nix::poll::{PollFd, PollTimeout, poll};
use pvrdma_ring::abi::vfio_user::{Header, MessageFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use zerocopy::{FromBytes, IntoBytes};

use super::handover::{Files, format};
use crate::socket::receive_with_fds;
use crate::transport::incoming::HUNG_UP;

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

    pub fn socket(&self) -> &UnixStream {
        self.socket
    }

    pub fn describe(&self, files: &mut Files) -> io::Result<format::Input> {
        let fds = (self.fds.iter()).map(|(end, fd)| Ok((end - self.start, files.add(fd)?)));
        Ok(format::Input {
            bytes: self.input[self.start..self.end].into(),
            fds: fds.collect::<io::Result<_>>()?,
        })
    }

    pub fn resume(&mut self, input: &format::Input, files: &Files) -> anyhow::Result<()> {
        let room = self.input.get_mut(..input.bytes.len());
        (room.context("its unanswered input is too long")?).copy_from_slice(&input.bytes);
        self.end = input.bytes.len();
        for &(end, index) in &input.fds {
            self.fds.push((end, files.get(index)?));
        }
        Ok(())
    }

    /// Has `handle` append the body of the next message's reply, and sends that if it is wanted.
    /// Returns false once the VMM has left, or if a socket that does not block has no whole message.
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
            Err(Errno::CONNRESET | Errno::AGAIN) => return Ok(false),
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
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                bail!("it does not read its replies")
            }
            Err(error) => Err(error.into()),
        }
    }
}

/// How many of the requests in `input`, and of the first few in `socket`, want a reply. None if the
/// VMM has left.
pub(super) fn count_waiting_requests(socket: &UnixStream, input: &[u8]) -> Option<usize> {
    if poll(
        &mut [PollFd::new(socket.as_fd(), HUNG_UP)],
        PollTimeout::ZERO,
    ) == Ok(1)
    {
        return None;
    }
    let mut unread = [0; MAX_MESSAGE];
    let peeked = recv(socket, &mut unread, RecvFlags::PEEK | RecvFlags::DONTWAIT);
    let bytes = [input, &unread[..peeked.map_or(0, |(len, _)| len)]].concat();
    let (mut rest, mut count) = (&bytes[..], 0);
    while let Ok((header, _)) = Header::read_from_prefix(rest) {
        count += usize::from(!header.flags.contains(MessageFlags::NO_REPLY));
        rest = (rest.get(HEADER_SIZE.max(header.size as usize)..)).unwrap_or_default();
    }
    Some(count)
}
