//! The control socket: one JSON request line per connection, and one JSON answer.
//!
//! The daemon sends a space before it starts on a request, and leaves it undone if it cannot. So a
//! client that shuts its reading side, and finds no space, knows that nothing will happen.

mod client;
mod connection;
mod server;
mod status;

use serde::{Deserialize, Serialize};

pub use self::client::{request, request_inspection, request_status};
pub use self::server::{Service, serve};
pub use self::status::{Origin, Pending, ServedDevice, Status, WaitingDevice, WorkerStatus};
use crate::config::Setting;

/// Each is answered with what the method of [`Service`] that has its name returns.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "kebab-case")]
pub enum Request {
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
    Reload,
}
