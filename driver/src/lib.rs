//! A pvrdma guest in Rust, for tests, benchmarks and fuzzing.
//!
//! A [`Guest`] owns its RAM and plays VMM, kernel driver and provider at once. Its objects are
//! plain `Copy` handles, and it leaves it to the device to refuse what is wrong.
//!
//! ```no_run
//! use pvrdma_driver::abi::{Access, Gid};
//! use pvrdma_driver::{Connection, Guest, Placement, QpConfig, RecvWr, SendWr};
//!
//! # fn main() -> pvrdma_driver::Result<()> {
//! let mut guest = Guest::connect("device.sock", 1 << 30)?;
//! let gid = Gid::from(std::net::IpAddr::from([192, 0, 2, 1]));
//! guest.bind_gid(0, gid)?;
//!
//! let context = guest.create_context()?;
//! let pd = guest.create_pd(context)?;
//! let cq = guest.create_cq(context, 256)?;
//! let qp = guest.create_qp(pd, &QpConfig::rc(cq))?;
//! guest.connect_qp(qp, &Connection::to(gid, qp.number))?;
//!
//! let buffer = guest.alloc(8192, Placement::Scattered)?;
//! let mr = guest.register(pd, &buffer, Access::LOCAL_WRITE)?;
//! guest.write(&buffer, 0, b"hello")?;
//! guest.post_recv(qp, RecvWr::new(mr.sge(4096, 5)))?;
//! guest.post_send(qp, SendWr::send(mr.sge(0, 5)).unsignalled())?;
//! assert_eq!(guest.wait_completion(cq)?.byte_len, 5);
//! # Ok(())
//! # }
//! ```

mod connection;
mod crash;
mod guest;
pub mod link;
mod memory;
mod node;
mod objects;
mod process;
mod work;

use std::time::Duration;

pub use connection::{Connection, Transition, datagram_transitions, transition_to};
pub use crash::Crash;
pub use guest::{ChunkListing, Guest, MrChange};
pub use memory::{Buffer, Memory, Placement, Region};
pub use node::{Node, numbered_gid, pattern};
pub use objects::{Context, Cq, FULL_ACCESS, FastMr, Mr, Pd, Qp, QpConfig, Srq, Window};
pub use process::{DaemonProcess, wait_for};
pub use pvrdma_ring::{GuestRam, Layout, abi};
pub use work::{Payload, RecvWr, Remote, SendWr};

/// How long any wait may take. Generous, since tests also run in emulated machines.
pub const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the device refused {command:?}: {}", std::io::Error::from_raw_os_error(*errno))]
    Refused {
        command: abi::command::Command,
        errno: i32,
    },
    #[error("timed out waiting for {0}")]
    Timeout(&'static str),
    #[error("the device hung up")]
    Disconnected,
    #[error("the device broke the protocol: {0}")]
    Protocol(String),
    #[error("the queue was full after {posted} requests")]
    QueueFull { posted: usize },
    #[error("the guest has no {0} with handle {1}")]
    NoSuchObject(&'static str, u32),
    #[error("the guest has run out of {0}")]
    Exhausted(&'static str),
    #[error("this link cannot {0}")]
    Unsupported(&'static str),
    #[error(transparent)]
    Ring(#[from] pvrdma_ring::Error),
    #[error("vhost-user: {0}")]
    Vhost(#[from] vhost::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

impl From<nix::Error> for Error {
    fn from(errno: nix::Error) -> Self {
        Self::Io(errno.into())
    }
}

pub type Result<T> = std::result::Result<T, Error>;
