//! A stand-in for the store in which systemd keeps a service's descriptors across its restarts.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

/// As `FileDescriptorStoreMax=` in the package's unit.
const CAPACITY: usize = 2;

/// Dropping it closes what it keeps, as `systemctl stop` does.
pub struct FdStore {
    path: PathBuf,
    socket: UnixDatagram,
    kept: Vec<(String, OwnedFd)>,
}

impl FdStore {
    /// The service's command line follows these words. They move the descriptors from standard
    /// input and output, the only places where [`Command`] can put them, to where systemd does.
    pub const LAUNCHER: [&str; 3] = [
        "sh",
        "-c",
        r#"[ "$LISTEN_FDS" = 0 ] || exec 3<&0 4<&1; LISTEN_PID=$$ exec "$0" "$@" </dev/null >/dev/null"#,
    ];

    /// `path` becomes the service's `NOTIFY_SOCKET`.
    pub fn new(path: PathBuf) -> io::Result<Self> {
        let (socket, kept) = (UnixDatagram::bind(&path)?, Vec::new());
        Ok(Self { path, socket, kept })
    }

    /// All that the service has stored so far, with the names.
    pub fn kept(&mut self) -> io::Result<&[(String, OwnedFd)]> {
        while self.receive()? {}
        Ok(&self.kept)
    }

    /// Gives copies of all that is kept to `command`, which begins with [`Self::LAUNCHER`].
    pub fn pass_to(&mut self, command: &mut Command) -> io::Result<()> {
        command.env("NOTIFY_SOCKET", &self.path);
        let kept = self.kept()?;
        let names = Vec::from_iter(kept.iter().map(|(name, _)| name.as_str()));
        command.env("LISTEN_FDS", kept.len().to_string());
        match names.is_empty() {
            true => command.env_remove("LISTEN_FDNAMES"),
            false => command.env("LISTEN_FDNAMES", names.join(":")),
        };
        let copy = |index: usize| match kept.get(index) {
            Some((_, fd)) => fd.try_clone().map(Stdio::from),
            None => Ok(Stdio::null()),
        };
        command.stdin(copy(0)?).stdout(copy(1)?);
        Ok(())
    }

    /// Returns false if no message is waiting.
    fn receive(&mut self) -> io::Result<bool> {
        let mut text = [0; 256];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(CAPACITY))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let buffers = &mut [IoSliceMut::new(&mut text)];
        let len = match recvmsg(&self.socket, buffers, &mut control, flags) {
            Err(Errno::AGAIN) => return Ok(false),
            received => received?.bytes,
        };
        let text = String::from_utf8_lossy(&text[..len]);
        let name = text.lines().find_map(|line| line.strip_prefix("FDNAME="));
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(fds) = message
                && text.lines().any(|line| line == "FDSTORE=1")
            {
                for fd in fds.take(CAPACITY - self.kept.len()) {
                    // systemd too passes the latest first.
                    self.kept.insert(0, (name.unwrap_or("stored").into(), fd));
                }
            }
        }
        Ok(true)
    }
}
