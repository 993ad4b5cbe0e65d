//! The folder in which sockets are made after the start.
//!
//! A sandbox that let the daemon make Unix sockets would, on the verbs backend, also let it connect
//! to any on the host. So a child that stays outside makes them. It is told nothing but a file's
//! name, and answers with a socket that listens already.

use std::ffi::OsStr;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use nix::unistd::{ForkResult, Gid, fork};
use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};

use super::{SocketFile, listen};

const MAX_MESSAGE_BYTES: usize = 4096;

pub struct SocketFolder {
    path: PathBuf,
    /// The child ends when this is closed.
    maker: OwnedFd,
}

impl SocketFolder {
    /// It forks, so call it before starting any thread.
    #[allow(unsafe_code)]
    pub fn open(path: &Path, group: Option<Gid>) -> Result<Self> {
        ensure!(
            path.is_dir(),
            "the socket folder {path:?} is not a folder; create it"
        );
        let path = std::path::absolute(path)?;
        let (unix, packets) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        let (maker, daemon) = socketpair(unix, packets, SocketFlags::CLOEXEC, None)?;
        // SAFETY: there is no other thread, so the child inherits no lock that is held.
        if let ForkResult::Child = unsafe { fork() }.context("cannot start the maker of sockets")? {
            drop(maker);
            let _ = rustix::thread::set_name(c"pvrdmad-sockets");
            let failed = make_sockets(&path, group, &daemon).is_err();
            std::process::exit(failed.into());
        }
        Ok(Self { path, maker })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Like [`listen`], for a `path` that is directly in the folder.
    pub fn listen(&self, path: &Path) -> Result<(UnixListener, SocketFile)> {
        let identify = |folder: &Path| folder.metadata().map(|it| (it.dev(), it.ino())).ok();
        let folder = identify(&self.path).with_context(|| format!("{:?} is gone", self.path))?;
        let name = (path.file_name()).filter(|_| path.parent().and_then(identify) == Some(folder));
        let name = name.with_context(|| {
            format!(
                "{path:?} is not directly in the daemon's socket folder, {:?}",
                self.path
            )
        })?;
        let answer = send(&self.maker, name.as_bytes(), None).and_then(|()| receive(&self.maker));
        match answer {
            Ok((_, Some(socket))) => Ok((socket.into(), SocketFile(self.path.join(name)))),
            Ok((error, None)) if !error.is_empty() => {
                Err(anyhow!("{}", String::from_utf8_lossy(&error)))
            }
            Ok(_) | Err(_) => Err(anyhow!(
                "got no socket from the pvrdmad-sockets process; if it has ended, restart the daemon"
            )),
        }
    }
}

/// The child's life. It does not trust the daemon.
fn make_sockets(folder: &Path, group: Option<Gid>, daemon: &OwnedFd) -> Result<()> {
    loop {
        let (name, _) = receive(daemon)?;
        if name.is_empty() {
            return Ok(());
        }
        let name = OsStr::from_bytes(&name);
        ensure!(
            Path::new(name).file_name() == Some(name),
            "not a file's name"
        );
        match listen(&folder.join(name), group) {
            Ok((listener, mut file)) => {
                send(daemon, &[], Some(&listener))?;
                // From here on, the file is the daemon's to remove.
                drop(std::mem::take(&mut file.0));
                std::mem::forget(file);
            }
            Err(error) => send(daemon, format!("{error:#}").as_bytes(), None)?,
        }
    }
}

fn send(channel: &OwnedFd, bytes: &[u8], socket: Option<&UnixListener>) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    let socket = socket.map(AsFd::as_fd);
    if socket.is_some() {
        ancillary.push(SendAncillaryMessage::ScmRights(socket.as_slice()));
    }
    let parts = [IoSlice::new(bytes)];
    retry_on_intr(|| sendmsg(channel, &parts, &mut ancillary, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// No bytes and no descriptor mean that the other side has gone.
fn receive(channel: &OwnedFd) -> Result<(Vec<u8>, Option<OwnedFd>)> {
    let mut bytes = vec![0; MAX_MESSAGE_BYTES];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let parts = &mut [IoSliceMut::new(&mut bytes)];
    let got = retry_on_intr(|| recvmsg(channel, parts, &mut ancillary, RecvFlags::CMSG_CLOEXEC))?;
    bytes.truncate(got.bytes);
    let socket = ancillary.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Ok((bytes, socket))
}
