//! How a connection starts: Noise `NNpsk0` with the peer key, in messages of fixed length.
//!
//! 1. The dialler sends the greeting, and its versions, the lane and whether it allows plain text.
//! 2. The other end answers with its own.
//! 3. The dialler seals nothing, to show that the first message was no replay.

use std::io::{self, Read};
use std::net::IpAddr;
use std::time::Instant;

use pvrdma_device::Lane;
use pvrdma_ring::abi::Gid;
use snow::HandshakeState;

use super::cipher::{Cipher, TAG_BYTES};
use super::error::{Error, Result};
use super::hosts::Settings;
use super::network::Socket;
use crate::link::{DATA_GREETING, Versions};

const NOISE: &str = "Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s";
const OFFER_BYTES: usize = 6;
/// An ephemeral key, and a sealed offer.
const MESSAGE_BYTES: usize = 32 + OFFER_BYTES + TAG_BYTES;

/// What the two ends have settled.
pub struct Session {
    pub lane: Lane,
    /// For sending and for receiving, unless both ends allow plain text.
    pub ciphers: Option<(Cipher, Cipher)>,
    /// Whether the end with the lower address dialled. Where both did, this connection is used.
    pub is_preferred: bool,
}

enum Step {
    Connecting(Lane),
    AwaitsOffer(Box<HandshakeState>),
    AwaitsProof(Box<(Cipher, Cipher)>),
}

pub struct Handshake {
    /// There is none before an accepted connection's first message.
    step: Option<Step>,
    is_dialler: bool,
    lane: Lane,
    is_plain: bool,
    is_preferred: bool,
    message: [u8; MESSAGE_BYTES],
    filled: usize,
    /// When it began, or last took a step.
    pub stepped: Instant,
    pub(super) versions: Versions,
}

impl Handshake {
    /// With a lane, this end has dialled. Otherwise the greeting has been read.
    pub fn new(lane: Option<Lane>, now: Instant) -> Self {
        Self {
            step: lane.map(Step::Connecting),
            is_dialler: lane.is_some(),
            lane: lane.unwrap_or(Lane::Express),
            is_plain: false,
            is_preferred: false,
            message: [0; MESSAGE_BYTES],
            filled: 0,
            stepped: now,
            versions: Versions::OURS,
        }
    }

    /// Goes as far as `socket` allows.
    pub fn advance(
        &mut self,
        socket: &mut impl Socket,
        settings: &Settings,
        now: Instant,
    ) -> Result<Option<Session>> {
        loop {
            let step = match self.step.take() {
                None => Step::AwaitsOffer(self.begin(socket, settings)?),
                Some(Step::Connecting(lane)) => {
                    socket.take_error()?.map_or(Ok(()), Err)?;
                    if socket.addresses().is_none() {
                        self.step = Some(Step::Connecting(lane));
                        return Ok(None);
                    }
                    let mut noise = self.begin(socket, settings)?;
                    let offer = self.write_offer(&mut noise, settings)?;
                    socket.write_all(&[&DATA_GREETING[..], &offer].concat())?;
                    Step::AwaitsOffer(noise)
                }
                Some(Step::AwaitsOffer(mut noise)) if self.fill(socket, MESSAGE_BYTES)? => {
                    self.read_offer(&mut noise, settings)?;
                    if !self.is_dialler {
                        socket.write_all(&self.write_offer(&mut noise, settings)?)?;
                    }
                    let (diallers, others) = noise.dangerously_get_raw_split();
                    let (mut diallers, others) = (Cipher::new(&diallers), Cipher::new(&others));
                    if self.is_dialler {
                        let mut proof = [0; TAG_BYTES];
                        diallers.seal(&mut proof);
                        socket.write_all(&proof)?;
                        return Ok(Some(self.session((diallers, others))));
                    }
                    Step::AwaitsProof(Box::new((others, diallers)))
                }
                Some(Step::AwaitsProof(mut ciphers)) if self.fill(socket, TAG_BYTES)? => {
                    ciphers.1.open(&mut self.message[..TAG_BYTES])?;
                    return Ok(Some(self.session(*ciphers)));
                }
                unchanged => {
                    self.step = unchanged;
                    return Ok(None);
                }
            };
            (self.step, self.stepped) = (Some(step), now);
        }
    }

    /// The addresses are part of the handshake, so a connection cannot be passed off as another.
    fn begin(&mut self, socket: &impl Socket, settings: &Settings) -> Result<Box<HandshakeState>> {
        let mut ends = socket.addresses().ok_or(Error::Closed)?;
        if !self.is_dialler {
            ends.reverse();
        }
        self.is_preferred = ends[0] < ends[1];
        let [from, to] = ends.map(|ip: IpAddr| Gid::from(ip).0);
        let prologue = [&DATA_GREETING[..], &from, &to].concat();
        let build = || {
            let builder = snow::Builder::new(NOISE.parse()?);
            let builder = builder.prologue(&prologue)?.psk(0, settings.key.bytes())?;
            match self.is_dialler {
                true => builder.build_initiator(),
                false => builder.build_responder(),
            }
        };
        Ok(Box::new(build().expect("the Noise parameters are valid")))
    }

    fn write_offer(
        &self,
        noise: &mut HandshakeState,
        settings: &Settings,
    ) -> Result<[u8; MESSAGE_BYTES]> {
        let [a, b, c, d] = self.versions.to_bytes();
        let offer = [
            a,
            b,
            c,
            d,
            (self.lane == Lane::Bulk).into(),
            settings.allows_plain_text.into(),
        ];
        let mut message = [0; MESSAGE_BYTES];
        noise
            .write_message(&offer, &mut message)
            .or(Err(Error::Handshake))?;
        Ok(message)
    }

    fn read_offer(&mut self, noise: &mut HandshakeState, settings: &Settings) -> Result<()> {
        let mut offer = [0; OFFER_BYTES];
        noise
            .read_message(&self.message, &mut offer)
            .or(Err(Error::Handshake))?;
        let [versions @ .., is_bulk, allows_plain_text] = offer;
        let theirs = Versions::from_bytes(versions);
        (self.versions.highest_in_common(theirs)).ok_or(Error::NoCommonVersion(theirs))?;
        if !self.is_dialler && is_bulk != 0 {
            self.lane = Lane::Bulk;
        }
        self.is_plain = settings.allows_plain_text && allows_plain_text != 0;
        Ok(())
    }

    /// Whether a message of `len` bytes is whole.
    fn fill(&mut self, socket: &mut impl Read, len: usize) -> Result<bool> {
        while self.filled < len {
            match socket.read(&mut self.message[self.filled..len]) {
                Ok(0) => return Err(Error::Closed),
                Ok(count) => self.filled += count,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(error.into()),
            }
        }
        self.filled = 0;
        Ok(true)
    }

    fn session(&self, ciphers: (Cipher, Cipher)) -> Session {
        Session {
            lane: self.lane,
            ciphers: (!self.is_plain).then_some(ciphers),
            is_preferred: self.is_preferred,
        }
    }
}
