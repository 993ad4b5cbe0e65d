//! An accepted connection that has yet to say what it is for.

use std::io::{ErrorKind, Read};
use std::net::TcpStream;
use std::time::Instant;

use super::channel::{Error, FRAME_TIMEOUT};
use super::version::{DATA_GREETING, FIRST_RELEASE_START, LINK_GREETING};

pub(super) enum Purpose {
    Link,
    Data,
}

pub(super) struct Arrival {
    pub stream: TcpStream,
    pub deadline: Instant,
    greeting: [u8; 8],
    filled: usize,
}

impl Arrival {
    pub fn new(stream: TcpStream) -> Result<Self, Error> {
        stream.set_nonblocking(true)?;
        Ok(Self {
            stream,
            deadline: Instant::now() + FRAME_TIMEOUT,
            greeting: [0; 8],
            filled: 0,
        })
    }

    /// Reads no more than the greeting. Returns none while that has not all come.
    pub fn read_greeting(&mut self) -> Result<Option<Purpose>, Error> {
        match self.stream.read(&mut self.greeting[self.filled..]) {
            Ok(0) => return Err(Error::Closed),
            Ok(count) => self.filled += count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error.into()),
        }
        match self.greeting {
            _ if self.filled < self.greeting.len() => Ok(None),
            LINK_GREETING => Ok(Some(Purpose::Link)),
            DATA_GREETING => Ok(Some(Purpose::Data)),
            other if other.starts_with(&FIRST_RELEASE_START) => Err(Error::FirstRelease),
            _ => Err(Error::Stranger),
        }
    }
}
