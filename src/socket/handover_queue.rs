//! Where a daemon that stops leaves open descriptors for the next one.
//!
//! It is a pair of sockets, both of which systemd keeps in the service's store. Descriptors wait in
//! its messages, and not in that store. So the sandboxed daemon never talks to systemd, a message
//! is there whole or not at all, and nothing that was taken can go stale.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use rustix::io::ioctl_fionbio;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair, sockopt};

use super::rights::{MOST_FDS, receive_with_fds};

/// Room for thousands of messages, as far as `net.core.wmem_max` allows.
const BUFFER_SIZE: usize = 4 << 20;

pub struct HandoverQueue {
    /// They stay open for as long as the process runs.
    ends: [BorrowedFd<'static>; 2],
    is_new: bool,
    is_accepting: AtomicBool,
}

impl HandoverQueue {
    /// The name of both ends in systemd's store.
    pub const NAME: &str = "handover";

    /// The inherited one, or a new one if there is a service manager that may keep it.
    pub fn open() -> io::Result<Option<Self>> {
        let inherited = Self::inherited()?;
        if inherited.is_some() || std::env::var_os("NOTIFY_SOCKET").is_none() {
            return Ok(inherited);
        }
        Self::new().map(Some)
    }

    pub fn new() -> io::Result<Self> {
        // Unlike a datagram socket, these cannot be made to send to any other.
        let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        let ends: [OwnedFd; 2] = socketpair(family, kind, SocketFlags::CLOEXEC, None)?.into();
        let ends = &*Box::leak(Box::new(ends));
        Self::with_ends(ends.each_ref().map(AsFd::as_fd), true)
    }

    #[allow(unsafe_code)]
    pub fn inherited() -> io::Result<Option<Self>> {
        let passed = sd_notify::listen_fds_with_names()?;
        let ends = passed.filter(|(_, name)| name == Self::NAME);
        // SAFETY: systemd has passed them open, and nothing in this process closes them.
        let ends = Vec::from_iter(ends.map(|(fd, _)| unsafe { BorrowedFd::borrow_raw(fd) }));
        let ends = ends.try_into().ok();
        ends.map(|ends| Self::with_ends(ends, false)).transpose()
    }

    fn with_ends(ends: [BorrowedFd<'static>; 2], is_new: bool) -> io::Result<Self> {
        for end in ends {
            ioctl_fionbio(end, true)?;
            sockopt::set_socket_send_buffer_size(end, BUFFER_SIZE)?;
        }
        Ok(Self {
            ends,
            is_new,
            is_accepting: AtomicBool::new(false),
        })
    }

    /// Its ends, unless systemd has them already.
    pub fn ends_to_store(&self) -> Option<[BorrowedFd<'static>; 2]> {
        self.is_new.then_some(self.ends)
    }

    /// The daemon is about to stop as a whole, so its connections are wanted by the next one.
    pub fn start_accepting(&self) {
        self.is_accepting.store(true, Ordering::Release);
    }

    pub fn is_accepting(&self) -> bool {
        self.is_accepting.load(Ordering::Acquire)
    }

    pub fn push(&self, fds: &[OwnedFd]) -> anyhow::Result<()> {
        anyhow::ensure!(fds.len() <= MOST_FDS, "it has over {MOST_FDS} descriptors");
        let fds = Vec::from_iter(fds.iter().map(AsRawFd::as_raw_fd));
        let (bytes, rights) = ([io::IoSlice::new(&[0])], [ControlMessage::ScmRights(&fds)]);
        let end = self.ends[0].as_raw_fd();
        match sendmsg::<()>(end, &bytes, &rights, MsgFlags::empty(), None) {
            Err(nix::Error::EAGAIN) => anyhow::bail!("the queue is full; raise net.core.wmem_max"),
            sent => Ok(sent.map(drop)?),
        }
    }

    /// The descriptors of each message, or none if this process has no room for them.
    pub fn take_all(&self) -> Vec<Option<Vec<OwnedFd>>> {
        let mut messages = Vec::new();
        // systemd passes the ends in any order.
        for end in self.ends {
            while let Ok((1, fds)) = receive_with_fds(end, &mut [0], MOST_FDS) {
                messages.push(fds);
            }
        }
        messages
    }
}
