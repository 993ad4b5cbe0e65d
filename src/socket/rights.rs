//! Receiving descriptors. They are sent with `ScmSocket` of `vmm-sys-util`, whose own call to
//! receive them is unsafe, and allocates for every doorbell of vfio-user.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::cmsg_space;
use rustix::io::{Result, retry_on_intr};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, recvmsg};

/// Linux passes no more with one message.
pub const MOST_FDS: usize = 253;

/// Reads once into `bytes`, with room for `max_fds` descriptors, up to [`MOST_FDS`]. Returns how
/// many bytes came, and the descriptors unless some found no room.
pub fn receive_with_fds(
    socket: impl AsFd,
    bytes: &mut [u8],
    max_fds: usize,
) -> Result<(usize, Option<Vec<OwnedFd>>)> {
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(MOST_FDS))];
    let mut control = RecvAncillaryBuffer::new(&mut space[..cmsg_space!(ScmRights(max_fds))]);
    let (bytes, flags) = (&mut [IoSliceMut::new(bytes)], RecvFlags::CMSG_CLOEXEC);
    let received = retry_on_intr(|| recvmsg(&socket, bytes, &mut control, flags))?;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    let is_whole = !received.flags.contains(ReturnFlags::CTRUNC);
    Ok((received.bytes, is_whole.then_some(fds)))
}
