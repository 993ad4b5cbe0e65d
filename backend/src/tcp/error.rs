//! Why a connection to another daemon ends.

use std::io;

use crate::link::Versions;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the handshake failed; both daemons need the same key, with no NAT between them")]
    Handshake,
    #[error("it speaks versions {0} of the protocol, and this daemon {ours}", ours = Versions::OURS)]
    NoCommonVersion(Versions),
    #[error("a record failed authentication")]
    Forged,
    #[error("a frame is malformed: {0}")]
    Malformed(#[from] postcard::Error),
    #[error("it sent {0}")]
    Violation(&'static str),
    #[error("it fell silent")]
    Silent,
    #[error("it hung up")]
    Closed,
    #[error("it is no longer a peer")]
    Left,
    #[error("it was replaced by a new one")]
    Replaced,
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;
