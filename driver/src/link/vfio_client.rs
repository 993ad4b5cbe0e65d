//! A VMM's end of a vfio-user socket.

use std::io::{self, Read};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;

use pvrdma_ring::abi::vfio_user::{
    DmaMap, DmaUnmap, Header, MAJOR_VERSION, MessageFlags, Permissions, RegionAccess, Request,
    Version,
};
use vm_memory::{GuestMemoryRegion, GuestRegionMmap};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Error, Result, TIMEOUT};

const LONGEST_REPLY: usize = 1 << 16;

pub struct VfioClient {
    socket: UnixStream,
    last_id: u16,
    buffer: Vec<u8>,
    /// Whether writes go without waiting for an answer, as QEMU's do by default.
    pub posts_writes: bool,
}

impl VfioClient {
    /// Agrees on the protocol's version.
    pub fn new(socket: UnixStream) -> Result<Self> {
        let mut client = Self::negotiated(socket)?;
        let version = Version {
            major: MAJOR_VERSION,
            minor: 0,
        };
        let body = [version.as_bytes(), b"{\"capabilities\":{}}\0"].concat();
        client.call::<Version>(Request::VERSION, &body[..], &[])?;
        Ok(client)
    }

    /// For a connection that has its version already.
    pub fn negotiated(socket: UnixStream) -> Result<Self> {
        socket.set_read_timeout(Some(TIMEOUT))?;
        Ok(Self {
            socket,
            last_id: 0,
            buffer: vec![0; LONGEST_REPLY],
            posts_writes: false,
        })
    }

    pub fn socket(&self) -> &UnixStream {
        &self.socket
    }

    /// Sends any request, and returns the start of its reply. A refusal is an [`Error::Io`].
    pub fn call<Reply: FromBytes>(
        &mut self,
        request: Request,
        body: &(impl IntoBytes + Immutable + ?Sized),
        fds: &[RawFd],
    ) -> Result<Reply> {
        self.send(request, MessageFlags::empty(), [body.as_bytes(), &[]], fds)?;
        self.receive(request)
    }

    pub fn read(&mut self, region: u32, offset: u64) -> Result<u32> {
        let access = word_at(region, offset);
        let [.., value]: [u32; 5] = self.call(Request::REGION_READ, &access, &[])?;
        Ok(value)
    }

    pub fn write(&mut self, region: u32, offset: u64, value: u32) -> Result<()> {
        let mut flags = MessageFlags::empty();
        flags.set(MessageFlags::NO_REPLY, self.posts_writes);
        let access = word_at(region, offset);
        let body = [access.as_bytes(), value.as_bytes()];
        self.send(Request::REGION_WRITE, flags, body, &[])?;
        if self.posts_writes {
            return Ok(());
        }
        self.receive(Request::REGION_WRITE)
    }

    pub fn map(&mut self, region: &GuestRegionMmap) -> Result<()> {
        let backing = region.file_offset();
        let range = DmaMap {
            argsz: size_of::<DmaMap>() as u32,
            permissions: Permissions::all(),
            file_offset: backing.map_or(0, |backing| backing.start()),
            address: region.start_addr().0,
            size: region.len(),
        };
        let file = backing.map(|backing| backing.file().as_raw_fd());
        self.call(Request::DMA_MAP, &range, file.as_slice())
    }

    pub fn unmap(&mut self, address: u64, size: u64) -> Result<()> {
        let range = DmaUnmap {
            argsz: size_of::<DmaUnmap>() as u32,
            address,
            size,
            ..Default::default()
        };
        self.call(Request::DMA_UNMAP, &range, &[])
    }

    fn send(
        &mut self,
        request: Request,
        flags: MessageFlags,
        [body, data]: [&[u8]; 2],
        fds: &[RawFd],
    ) -> Result<()> {
        self.last_id = self.last_id.wrapping_add(1);
        let header = Header {
            id: self.last_id,
            request,
            size: (size_of::<Header>() + body.len() + data.len()) as u32,
            flags,
            errno: 0,
        };
        let sent = (self.socket).send_with_fds(&[header.as_bytes(), body, data], fds);
        sent.map(drop).map_err(|errno| describe(errno.into()))
    }

    fn receive<Reply: FromBytes>(&mut self, request: Request) -> Result<Reply> {
        let mut len = 0;
        let (header, body) = loop {
            match self.socket.read(&mut self.buffer[len..]) {
                Ok(0) => return Err(Error::Disconnected),
                Ok(more) => len += more,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(describe(error)),
            }
            match Header::read_from_prefix(&self.buffer[..len]) {
                Ok((header, body)) if header.size as usize <= len => break (header, body),
                _ => {}
            }
        };
        let complaint = || Error::Protocol(format!("it answered {request:?} with {header:?}"));
        if (header.id, header.request, header.size as usize) != (self.last_id, request, len)
            || !header.flags.contains(MessageFlags::REPLY)
            || header.flags.contains(MessageFlags::ERROR) != (header.errno != 0)
        {
            return Err(complaint());
        }
        if header.errno != 0 {
            return Err(io::Error::from_raw_os_error(header.errno as i32).into());
        }
        let (reply, _rest) = Reply::read_from_prefix(body).map_err(|_| complaint())?;
        Ok(reply)
    }
}

fn word_at(region: u32, offset: u64) -> RegionAccess {
    RegionAccess {
        offset,
        region,
        count: 4,
    }
}

fn describe(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::WouldBlock => Error::Timeout("a vfio-user reply"),
        io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Error::Disconnected,
        _ => error.into(),
    }
}
