//! The control socket: one JSON request line per connection, and one JSON answer.
//!
//! The daemon sends a space before it starts on a request, and leaves it undone if it cannot. So a
//! client that shuts its reading side, and finds no space, knows that nothing will happen.

mod client;
mod connection;
mod server;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use self::client::{request_add, request_inspection, request_remove, request_status};
pub use self::server::{Service, serve};
use crate::config::{Setting, Transport};
use crate::device::DeviceStatus;
use crate::inspection::Queues;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "kebab-case")]
enum Request {
    Status,
    /// The status with every queue, of one device or all.
    Inspect {
        device: Option<String>,
    },
    Add {
        settings: Vec<Setting>,
    },
    Remove {
        name: String,
        force: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub devices: Vec<ServedDevice>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ServedDevice {
    #[serde(flatten)]
    pub status: DeviceStatus,
    pub transport: Transport,
    /// Absolute. There is none for `--fd`.
    pub socket: Option<PathBuf>,
    pub mac: Option<String>,
    /// Only from an inspection, and only while the device may read its guest's memory.
    pub queues: Option<Queues>,
}
