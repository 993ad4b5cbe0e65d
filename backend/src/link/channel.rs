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

use super::version::{LINK_GREETING, Versions};
use crate::directory::Message;

const NOISE: &str = "Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s";
const MAX_FRAME: usize = u16::MAX as usize;
const TAG_BYTES: usize = 16;
/// As many of the largest messages fit in a frame.
pub(super) const MESSAGES_PER_FRAME: usize = 128;
/// A connection that takes this long over one frame is given up.
pub const FRAME_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the handshake failed; both daemons need the same key, with no NAT between them")]
    Handshake,
    #[error("it runs pvrdmad 0.1.0, whose link no later release can join; upgrade it")]
    FirstRelease,
    #[error(
        "it speaks versions {theirs} of the protocol, and this daemon {ours}; upgrade the older"
    )]
    NoCommonVersion { ours: Versions, theirs: Versions },
    #[error("it does not speak as pvrdmad does")]
    Stranger,
    #[error("a message failed authentication")]
    Forged,
    #[error("a message is malformed: {0}")]
    Malformed(#[from] postcard::Error),
    #[error("it announced {0}")]
    Excess(&'static str),
    #[error("it has too many connections")]
    Crowded,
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

    pub fn bytes(&self) -> &[u8; Self::BYTES] {
        &self.0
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
    /// So are both ends' versions, so that nobody between them can force an older one.
    fn handshake(&self, ends: [(IpAddr, Versions); 2], initiator: bool) -> HandshakeState {
        let mut prologue = LINK_GREETING.to_vec();
        for (ip, versions) in ends {
            prologue.extend(Gid::from(ip).0.into_iter().chain(versions.to_bytes()));
        }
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
    /// How much of the next frame, with its length, has been read into `buffer`.
    filled: usize,
    /// When that frame must be whole.
    deadline: Instant,
}

impl Frames {
    fn new(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(FRAME_TIMEOUT))?;
        stream.set_read_timeout(Some(FRAME_TIMEOUT))?;
        Ok(Self {
            stream,
            buffer: vec![0; 2 + MAX_FRAME],
            filled: 0,
            deadline: Instant::now() + FRAME_TIMEOUT,
        })
    }

    /// Sends the frame that `fill` writes.
    fn write(&mut self, fill: impl FnOnce(&mut [u8]) -> Result<usize>) -> Result<()> {
        let len = fill(&mut self.buffer[2..])?;
        self.buffer[..2].copy_from_slice(&(len as u16).to_be_bytes());
        Ok(self.stream.write_all(&self.buffer[..2 + len])?)
    }

    /// Fails with [`Error::Silent`] if the frame is not whole yet, and can then be called again.
    fn read(&mut self) -> Result<&[u8]> {
        self.fill(2)?;
        let end = 2 + usize::from(u16::from_be_bytes([self.buffer[0], self.buffer[1]]));
        self.fill(end)?;
        (self.filled, self.deadline) = (0, Instant::now() + FRAME_TIMEOUT);
        Ok(&self.buffer[2..end])
    }

    fn fill(&mut self, end: usize) -> Result<()> {
        while self.filled < end {
            match self.stream.read(&mut self.buffer[self.filled..end]) {
                Ok(0) => return Err(Error::Closed),
                Ok(count) => self.filled += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
            if self.filled < end && Instant::now() > self.deadline {
                return Err(Error::Silent);
            }
        }
        Ok(())
    }

    fn write_versions(&mut self, versions: Versions) -> Result<()> {
        self.write(|mut frame| Ok(frame.write(&versions.to_bytes())?))
    }

    /// Later releases may add to this frame.
    fn read_versions(&mut self) -> Result<Versions> {
        let bytes = self.read()?.first_chunk().ok_or(Error::Stranger)?;
        Ok(Versions::from_bytes(*bytes))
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

fn agree(ours: Versions, theirs: Versions) -> Result<u16> {
    (ours.highest_in_common(theirs)).ok_or(Error::NoCommonVersion { ours, theirs })
}

/// The end that connected.
pub struct Sender {
    frames: Frames,
    noise: TransportState,
    /// The one that both ends have agreed on.
    pub version: u16,
    /// How long the other end took to answer with its versions.
    pub round_trip: Duration,
}

impl Sender {
    pub fn open(stream: TcpStream, key: &Key) -> Result<Self> {
        Self::open_speaking(Versions::OURS, stream, key)
    }

    pub(super) fn open_speaking(ours: Versions, stream: TcpStream, key: &Key) -> Result<Self> {
        let (from, to) = (stream.local_addr()?.ip(), stream.peer_addr()?.ip());
        let mut frames = Frames::new(stream)?;
        let start = Instant::now();
        frames.stream.write_all(&LINK_GREETING)?;
        frames.write_versions(ours)?;
        let theirs = frames.read_versions()?;
        let (version, round_trip) = (agree(ours, theirs)?, start.elapsed());
        let mut noise = key.handshake([(from, ours), (to, theirs)], true);
        frames.write_handshake(&mut noise)?;
        frames.read_handshake(&mut noise)?;
        let noise = noise.into_transport_mode().or(Err(Error::Handshake))?;
        Ok(Self {
            frames,
            noise,
            version,
            round_trip,
        })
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

/// The end that accepted, which never waits for its stream.
///
/// A handshake can be a replay: only the first frame after it proves that the sender has the key.
pub(super) struct Receiver {
    frames: Frames,
    /// Gives way to `handshake` when the versions are known.
    key: Option<Key>,
    handshake: Option<HandshakeState>,
    /// Takes the place of `handshake` when that is done.
    noise: Option<TransportState>,
    plain: Vec<u8>,
}

impl Receiver {
    /// `stream` does not block, and its greeting has been read.
    pub fn new(stream: TcpStream, key: &Key) -> Result<Self> {
        Ok(Self {
            frames: Frames::new(stream)?,
            key: Some(key.clone()),
            handshake: None,
            noise: None,
            plain: vec![0; MAX_FRAME - TAG_BYTES],
        })
    }

    /// When the connection is to be given up, unless another frame has come.
    pub fn deadline(&self) -> Instant {
        self.frames.deadline
    }

    /// Returns the next frame's messages, or [`Error::Silent`] if that has not all arrived.
    pub fn receive(&mut self) -> Result<Vec<Message>> {
        if let Some(key) = &self.key {
            let (ours, theirs) = (Versions::OURS, self.frames.read_versions()?);
            self.frames.write_versions(ours)?;
            agree(ours, theirs)?;
            let stream = &self.frames.stream;
            let (from, to) = (stream.peer_addr()?.ip(), stream.local_addr()?.ip());
            self.handshake = Some(key.handshake([(from, theirs), (to, ours)], false));
            self.key = None;
        }
        if let Some(handshake) = &mut self.handshake {
            self.frames.read_handshake(handshake)?;
            self.frames.write_handshake(handshake)?;
            self.noise = (self.handshake.take()).and_then(|it| it.into_transport_mode().ok());
        }
        let noise = self.noise.as_mut().ok_or(Error::Handshake)?;
        let len = noise.read_message(self.frames.read()?, &mut self.plain);
        Ok(postcard::from_bytes(
            &self.plain[..len.or(Err(Error::Forged))?],
        )?)
    }
}
