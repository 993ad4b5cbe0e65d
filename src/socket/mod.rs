//! The Unix sockets that the daemon listens on.

mod file;
mod handover_queue;
mod interrupter;
mod rights;
mod stopper;

use std::fs::Permissions;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};

use anyhow::Context;
use nix::sys::socket::{getsockopt, sockopt};

pub use self::file::{MAX_PATH_BYTES, SocketFile, check_length, listen, set_group};
pub use self::handover_queue::HandoverQueue;
pub(crate) use self::interrupter::Interrupter;
pub use self::rights::receive_with_fds;
pub use self::stopper::Stopper;

/// Where a device's VMMs come from.
pub enum Endpoint {
    Listening(UnixListener),
    /// The only VMM that there will be.
    Connected(UnixStream, Loopback),
}

/// A connection to a listener that nobody else can find, not accepted yet. The sandbox would not
/// let one be made later.
pub struct Loopback {
    pub listener: UnixListener,
    pub client: UnixStream,
}

impl Loopback {
    pub fn new() -> io::Result<Self> {
        let folder = tempfile::tempdir()?;
        // The umask has taken the right to enter it.
        std::fs::set_permissions(&folder, Permissions::from_mode(0o700))?;
        let path = folder.path().join("socket");
        Ok(Self {
            listener: UnixListener::bind(&path)?,
            client: UnixStream::connect(&path)?,
        })
    }
}

impl Endpoint {
    /// Takes over a socket that the daemon was started with.
    ///
    /// # Safety
    ///
    /// Nothing else in the process may own `fd`.
    #[allow(unsafe_code)]
    pub unsafe fn inherit(fd: RawFd) -> anyhow::Result<Self> {
        // SAFETY: asking for a descriptor's flags is harmless, whatever the number.
        if unsafe { libc::fcntl(fd, libc::F_GETFD) } < 0 {
            let error = io::Error::last_os_error();
            return Err(error).context(format!("--fd {fd} is not an open descriptor"));
        }
        // SAFETY: the descriptor is open, and has no other owner.
        let socket = unsafe { OwnedFd::from_raw_fd(fd) };
        let listening = getsockopt(&socket, sockopt::AcceptConn)
            .with_context(|| format!("--fd {fd} is not a socket"))?;
        Ok(if listening {
            Self::Listening(socket.into())
        } else {
            let loopback = Loopback::new().context("cannot make a private socket for --fd")?;
            Self::Connected(socket.into(), loopback)
        })
    }
}
