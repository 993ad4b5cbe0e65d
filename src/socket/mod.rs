//! The Unix sockets that the daemon listens on.

mod folder;
mod stopper;

use std::fs::Permissions;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt, lchown};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Gid;

pub use self::folder::SocketFolder;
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
    pub fn inherit(fd: RawFd) -> anyhow::Result<Self> {
        let socket = adopt(fd).with_context(|| format!("--fd {fd} is not an open descriptor"))?;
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

#[allow(unsafe_code)]
fn adopt(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: asking for a descriptor's flags is harmless, whatever the number.
    if unsafe { libc::fcntl(fd, libc::F_GETFD) } < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: it is open, and was handed to the daemon for this use alone. The daemon has opened
    // nothing of its own yet.
    Ok(unsafe { std::os::fd::FromRawFd::from_raw_fd(fd) })
}

/// A socket's file, by its absolute path. It is removed when this is dropped.
pub struct SocketFile(PathBuf);

impl SocketFile {
    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn folder(&self) -> PathBuf {
        self.0.with_file_name("")
    }

    fn share_with(&self, group: Gid) -> anyhow::Result<()> {
        lchown(&self.0, None, Some(group.as_raw()))
            .and_then(|()| std::fs::set_permissions(&self.0, Permissions::from_mode(0o660)))
            .with_context(|| {
                format!(
                    "cannot give {:?} to group {group}, of which the daemon must be a member",
                    self.0
                )
            })
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

/// Listens at `path`, replacing a socket that nobody has any more, and nothing else. The owner and
/// `group` may connect.
pub fn listen(path: &Path, group: Option<Gid>) -> anyhow::Result<(UnixListener, SocketFile)> {
    let absolute =
        std::path::absolute(path).with_context(|| format!("cannot listen at {path:?}"))?;
    if let Ok(metadata) = path.symlink_metadata() {
        if !metadata.file_type().is_socket() {
            bail!("{path:?} exists and is not a socket; choose another path");
        }
        // A datagram probe is refused only by a dead socket, and does not disturb a live one.
        match UnixDatagram::unbound()?.connect(path) {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                std::fs::remove_file(path)
                    .with_context(|| format!("cannot remove the stale socket {path:?}"))?;
            }
            _ => bail!("{path:?} is in use; stop its server or choose another path"),
        }
    }
    let listener =
        UnixListener::bind(path).with_context(|| format!("cannot listen at {path:?}"))?;
    let file = SocketFile(absolute);
    if let Some(group) = group {
        file.share_with(group)?;
    }
    Ok((listener, file))
}
