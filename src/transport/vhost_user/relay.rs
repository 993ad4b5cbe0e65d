//! Passes messages between an inherited connection and `vhost-user-backend`, which can only
//! accept or make its own. Nothing but set-up travels on that socket.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::thread::JoinHandle;

use vhost::vhost_user::message::{MAX_ATTACHED_FD_ENTRIES, MAX_MSG_SIZE};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use crate::socket::receive_with_fds;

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
    let (started, fds) =
        receive_with_fds(from, &mut message[..HEADER_SIZE], MAX_ATTACHED_FD_ENTRIES)?;
    let fds = fds.ok_or(io::ErrorKind::InvalidData)?;
    from.read_exact(&mut message[started..HEADER_SIZE])?;
    let size = u32::from_le_bytes([message[8], message[9], message[10], message[11]]);
    let message = message
        .get_mut(..HEADER_SIZE + size as usize)
        .ok_or(io::ErrorKind::InvalidData)?;
    from.read_exact(&mut message[HEADER_SIZE..])?;
    let numbers = Vec::from_iter(fds.iter().map(AsRawFd::as_raw_fd));
    let sent = to.send_with_fds(&[&*message], &numbers)?;
    to.write_all(&message[sent..])
}
