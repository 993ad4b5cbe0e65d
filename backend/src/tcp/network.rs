//! All that a poller needs of the kernel, so that a simulation can take its place.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Duration;

use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token};
use socket2::{Domain, SockAddr, SockRef, TcpKeepalive, Type};

pub const EVENTS_PER_POLL: usize = 64;
/// So much may wait in the kernel to be sent. More would only grow cold, and delay what follows.
const MAX_UNSENT_BYTES: u32 = 512 << 10;
/// The kernel ends a connection whose bytes are not taken for this long.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// So that an idle connection to a host that has gone does not stay for ever.
const KEEPALIVE_TIME: Duration = Duration::from_secs(60);

/// One end of a TCP connection, which does not block.
pub trait Socket: Read + Write {
    /// This end's and the other's. There are none before it is connected.
    fn addresses(&self) -> Option<[IpAddr; 2]>;

    fn take_error(&self) -> io::Result<Option<io::Error>>;

    /// Has closing it discard what is yet to be sent.
    fn reset_on_close(&self) -> io::Result<()>;
}

/// What has changed about the socket with this token.
#[derive(Clone, Copy, Debug, Default)]
pub struct Readiness {
    pub token: usize,
    pub is_readable: bool,
    pub is_writable: bool,
    pub is_read_closed: bool,
    pub is_error: bool,
}

pub trait Network {
    type Socket: Socket;

    /// Starts to connect, from `own` if that is given.
    fn dial(&mut self, own: Option<IpAddr>, to: SocketAddr) -> io::Result<Self::Socket>;

    /// Takes a connection that the link has accepted.
    fn adopt(&mut self, socket: std::net::TcpStream) -> io::Result<Self::Socket>;

    fn register(&mut self, socket: &mut Self::Socket, token: usize) -> io::Result<()>;

    /// Adds the changes since the last call, or [`EVENTS_PER_POLL`] of them. It does not wait.
    fn poll(&mut self, events: &mut Vec<Readiness>);
}

impl<T: Read + Write + AsFd> Socket for T {
    fn addresses(&self) -> Option<[IpAddr; 2]> {
        let socket = SockRef::from(self);
        let ip = |end: io::Result<SockAddr>| Some(end.ok()?.as_socket()?.ip().to_canonical());
        Some([ip(socket.local_addr())?, ip(socket.peer_addr())?])
    }

    fn take_error(&self) -> io::Result<Option<io::Error>> {
        SockRef::from(self).take_error()
    }

    fn reset_on_close(&self) -> io::Result<()> {
        SockRef::from(self).set_linger(Some(Duration::ZERO))
    }
}

pub struct Kernel {
    poll: Poll,
    events: Events,
}

impl Kernel {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            poll: Poll::new()?,
            events: Events::with_capacity(EVENTS_PER_POLL),
        })
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.poll.as_raw_fd()
    }
}

impl Network for Kernel {
    type Socket = TcpStream;

    fn dial(&mut self, own: Option<IpAddr>, to: SocketAddr) -> io::Result<TcpStream> {
        let kind = Type::STREAM.nonblocking();
        let socket = socket2::Socket::new(Domain::for_address(to), kind, None)?;
        if let Some(own) = own {
            socket.bind(&SocketAddr::new(own, 0).into())?;
        }
        match socket.connect(&to.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => self.adopt(socket.into()),
        }
    }

    fn adopt(&mut self, socket: std::net::TcpStream) -> io::Result<TcpStream> {
        let options = SockRef::from(&socket);
        options.set_tcp_nodelay(true)?;
        options.set_tcp_notsent_lowat(MAX_UNSENT_BYTES)?;
        options.set_tcp_user_timeout(Some(WRITE_TIMEOUT))?;
        options.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE_TIME))?;
        Ok(TcpStream::from_std(socket))
    }

    fn register(&mut self, socket: &mut TcpStream, token: usize) -> io::Result<()> {
        let interest = Interest::READABLE | Interest::WRITABLE;
        (self.poll.registry()).register(socket, Token(token), interest)
    }

    fn poll(&mut self, events: &mut Vec<Readiness>) {
        // Only a signal can make this fail, and the events then stay for the next call.
        let _ = self.poll.poll(&mut self.events, Some(Duration::ZERO));
        events.extend(self.events.iter().map(|event| Readiness {
            token: event.token().0,
            is_readable: event.is_readable(),
            is_writable: event.is_writable(),
            is_read_closed: event.is_read_closed(),
            is_error: event.is_error(),
        }));
    }
}
