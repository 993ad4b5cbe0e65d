//! Passes messages between an inherited connection and `vhost-user-backend`, which can only
//! accept or make its own. Nothing but set-up travels on that socket.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::thread::JoinHandle;

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use vhost::vhost_user::message::{MAX_ATTACHED_FD_ENTRIES, MAX_MSG_SIZE};

/// Request, flags and body size, 4 bytes each.
const HEADER_SIZE: usize = 12;

/// Hangs up when dropped.
pub(super) struct Relay {
    vmm: UnixStream,
    threads: Vec<JoinHandle<()>>,
}

pub(super) fn start(vmm: &UnixStream, backend: &UnixStream) -> io::Result<Relay> {
    vmm.set_nonblocking(false)?;
    let mut threads = Vec::new();
    for (from, to) in [(vmm, backend), (backend, vmm)] {
        let (from, to) = (from.try_clone()?, to.try_clone()?);
        threads.push(
            std::thread::Builder::new()
                .name("relay".into())
                .spawn(move || {
                    while pass_message(&from, &to).is_ok() {}
                    let _ = to.shutdown(Shutdown::Both);
                })?,
        );
    }
    Ok(Relay {
        vmm: vmm.try_clone()?,
        threads,
    })
}

impl Drop for Relay {
    fn drop(&mut self) {
        let _ = self.vmm.shutdown(Shutdown::Both);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

/// Passes one whole message, so that its descriptors stay with its header.
fn pass_message(mut from: &UnixStream, mut to: &UnixStream) -> io::Result<()> {
    let mut message = [0; HEADER_SIZE + MAX_MSG_SIZE];
    let mut control = nix::cmsg_space!([RawFd; MAX_ATTACHED_FD_ENTRIES]);
    let mut header = [IoSliceMut::new(&mut message[..HEADER_SIZE])];
    let received = recvmsg::<()>(
        from.as_raw_fd(),
        &mut header,
        Some(&mut control),
        MsgFlags::MSG_CMSG_CLOEXEC,
    )?;
    let mut fds = Descriptors(Vec::new());
    for control in received.cmsgs()? {
        if let ControlMessageOwned::ScmRights(rights) = control {
            fds.0.extend(rights);
        }
    }
    let started = received.bytes;
    from.read_exact(&mut message[started..HEADER_SIZE])?;
    let size = u32::from_le_bytes([message[8], message[9], message[10], message[11]]);
    let message = message
        .get_mut(..HEADER_SIZE + size as usize)
        .ok_or(io::ErrorKind::InvalidData)?;
    from.read_exact(&mut message[HEADER_SIZE..])?;

    let rights = [ControlMessage::ScmRights(&fds.0)];
    let sent = sendmsg::<()>(
        to.as_raw_fd(),
        &[IoSlice::new(message)],
        &rights,
        MsgFlags::MSG_NOSIGNAL,
        None,
    )?;
    to.write_all(&message[sent..])
}

struct Descriptors(Vec<RawFd>);

impl Drop for Descriptors {
    fn drop(&mut self) {
        for &fd in &self.0 {
            let _ = nix::unistd::close(fd);
        }
    }
}
