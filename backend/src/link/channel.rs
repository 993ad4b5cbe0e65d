//! An authenticated, encrypted stream of messages in one direction, over TCP.

use std::fs::File;
use std::io::{self, Read, Write};
use std::mem::MaybeUninit;
use std::net::{IpAddr, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use pvrdma_ring::abi::Gid;
use snow::{HandshakeState, TransportState};
use socket2::SockRef;

use super::message::Message;

const NOISE: &str = "Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s";
/// Changes with the messages, so that daemons that would misread each other never connect.
const PROTOCOL: &[u8] = b"pvrdmad link 2";
const MAX_FRAME: usize = u16::MAX as usize;
const TAG_BYTES: usize = 16;
/// As many of the largest messages fit in a frame.
pub(super) const MESSAGES_PER_FRAME: usize = 128;
/// A connection that takes this long over one frame is given up.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the handshake failed; both daemons need the same key, with no NAT between them")]
    Handshake,
    #[error("a message failed authentication")]
    Forged,
    #[error("a message is malformed: {0}")]
    Malformed(#[from] postcard::Error),
    #[error("it announced {0}")]
    Excess(&'static str),
    #[error("it fell silent")]
    Silent,
    #[error("it hung up")]
    Closed,
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::WouldBlock => Self::Silent,
            _ => Self::Io(error),
        }
    }
}

type Result<T> = std::result::Result<T, Error>;

/// The secret that linked daemons share.
#[derive(Clone)]
pub struct Key([u8; Self::BYTES]);

impl Key {
    const BYTES: usize = 32;

    pub fn new(bytes: [u8; Self::BYTES]) -> Self {
        Self(bytes)
    }

    pub fn read(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        if file.metadata()?.permissions().mode() & 0o007 != 0 {
            return Err(io::Error::other("any user can open it; run chmod o= on it"));
        }
        let mut bytes = Vec::new();
        file.take(Self::BYTES as u64 + 1).read_to_end(&mut bytes)?;
        let advice = "it must hold exactly 32 bytes, as from `head -c 32 /dev/urandom`";
        bytes
            .try_into()
            .map(Self)
            .map_err(|_| io::Error::other(advice))
    }

    /// The addresses are part of the handshake, so a connection cannot be passed off as another.
    fn handshake(&self, from: IpAddr, to: IpAddr, initiator: bool) -> HandshakeState {
        let prologue = [PROTOCOL, &Gid::from(from).0, &Gid::from(to).0].concat();
        let build = || {
            let builder = snow::Builder::new(NOISE.parse()?);
            let builder = builder.prologue(&prologue)?.psk(0, &self.0)?;
            match initiator {
                true => builder.build_initiator(),
                false => builder.build_responder(),
            }
        };
        build().expect("the Noise parameters are valid")
    }
}

/// Frames on a stream, each after its length as a big-endian `u16`.
struct Frames {
    stream: TcpStream,
    buffer: Vec<u8>,
}

impl Frames {
    fn new(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(PATIENCE))?;
        let buffer = vec![0; 2 + MAX_FRAME];
        Ok(Self { stream, buffer })
    }

    /// Sends the frame that `fill` writes.
    fn write(&mut self, fill: impl FnOnce(&mut [u8]) -> Result<usize>) -> Result<()> {
        let len = fill(&mut self.buffer[2..])?;
        self.buffer[..2].copy_from_slice(&(len as u16).to_be_bytes());
        Ok(self.stream.write_all(&self.buffer[..2 + len])?)
    }

    fn read(&mut self) -> Result<&[u8]> {
        let deadline = Instant::now() + PATIENCE;
        self.fill(2, deadline)?;
        let len = u16::from_be_bytes([self.buffer[0], self.buffer[1]]).into();
        self.fill(len, deadline)?;
        Ok(&self.buffer[..len])
    }

    fn fill(&mut self, len: usize, deadline: Instant) -> Result<()> {
        let mut filled = 0;
        while filled < len {
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Err(Error::Silent);
            }
            self.stream.set_read_timeout(Some(left))?;
            match self.stream.read(&mut self.buffer[filled..len]) {
                Ok(0) => return Err(Error::Closed),
                Ok(count) => filled += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn write_handshake(&mut self, noise: &mut HandshakeState) -> Result<()> {
        self.write(|frame| noise.write_message(&[], frame).or(Err(Error::Handshake)))
    }

    fn read_handshake(&mut self, noise: &mut HandshakeState) -> Result<()> {
        let frame = self.read().map_err(|error| match error {
            Error::Closed => Error::Handshake,
            other => other,
        })?;
        let read = noise.read_message(frame, &mut []);
        read.map(drop).or(Err(Error::Handshake))
    }
}

/// The end that connected.
pub struct Sender {
    frames: Frames,
    noise: TransportState,
}

impl Sender {
    pub fn open(stream: TcpStream, key: &Key) -> Result<Self> {
        let mut noise = key.handshake(stream.local_addr()?.ip(), stream.peer_addr()?.ip(), true);
        let mut frames = Frames::new(stream)?;
        frames.write_handshake(&mut noise)?;
        frames.read_handshake(&mut noise)?;
        let noise = noise.into_transport_mode().or(Err(Error::Handshake))?;
        Ok(Self { frames, noise })
    }

    /// Sends one frame. An empty one shows that we are alive.
    pub fn send(&mut self, messages: &[Message]) -> Result<()> {
        self.send_bytes(&postcard::to_stdvec(messages)?)
    }

    pub fn send_bytes(&mut self, plain: &[u8]) -> Result<()> {
        // The other end never writes, so anything to read is the end of the stream.
        let socket = SockRef::from(&self.frames.stream);
        if socket
            .recv_with_flags(&mut [MaybeUninit::uninit()], libc::MSG_DONTWAIT)
            .is_ok()
        {
            return Err(Error::Closed);
        }
        let too_long = |_| postcard::Error::SerializeBufferFull.into();
        let seal = |frame: &mut [u8]| self.noise.write_message(plain, frame).map_err(too_long);
        self.frames.write(seal)
    }
}

/// The end that accepted.
pub(super) struct Receiver {
    frames: Frames,
    noise: TransportState,
    plain: Vec<u8>,
}

impl Receiver {
    /// A handshake can be a replay: only the first frame proves that the sender has the key.
    pub fn open(stream: TcpStream, key: &Key) -> Result<Self> {
        let mut noise = key.handshake(stream.peer_addr()?.ip(), stream.local_addr()?.ip(), false);
        let mut frames = Frames::new(stream)?;
        frames.read_handshake(&mut noise)?;
        frames.write_handshake(&mut noise)?;
        Ok(Self {
            frames,
            noise: noise.into_transport_mode().or(Err(Error::Handshake))?,
            plain: vec![0; MAX_FRAME - TAG_BYTES],
        })
    }

    pub fn receive(&mut self) -> Result<Vec<Message>> {
        let len = self
            .noise
            .read_message(self.frames.read()?, &mut self.plain);
        let len = len.or(Err(Error::Forged))?;
        Ok(postcard::from_bytes(&self.plain[..len])?)
    }
}
