//! How a guest reaches its device. Everything above a [`Link`] is the same on all of them.

mod vfio_client;
mod vfio_user;
mod vhost_user;
mod virtqueue;

use std::any::Any;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use pvrdma_ring::abi::command::{Command, RequestHeader};
use pvrdma_ring::abi::extension::{Doorbell, Features};
use pvrdma_ring::abi::{Capabilities, Event};
use pvrdma_ring::{GuestRam, Layout};
use vm_memory::GuestRegionMmap;
use zerocopy::IntoBytes;

pub use vfio_client::VfioClient;
pub use vfio_user::VfioUser;
pub use vhost_user::VhostUser;
pub use virtqueue::Virtqueue;

use crate::{Error, Result};

/// A command as a device takes it. Its response repeats the `number`.
pub fn with_header(command: Command, number: u64, body: &[u8]) -> Vec<u8> {
    let header = RequestHeader {
        response: number,
        command,
        reserved: 0,
    };
    [header.as_bytes(), body].concat()
}

/// What a driver learns when it starts the device.
#[derive(Clone, Copy, Debug)]
pub struct DeviceInfo {
    pub layout: Layout,
    pub features: Features,
    pub capabilities: Capabilities,
    pub max_inline_data: u32,
    /// The page frame at which the stock device's doorbell BAR starts.
    pub doorbell_frame: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum MemoryChange<'a> {
    Plugged(&'a GuestRegionMmap),
    Unplugged(&'a GuestRegionMmap),
}

/// A VMM, and the part of a guest driver that depends on the transport.
///
/// A link is made from the guest's [`Memory`](crate::Memory), which it shares with the device and
/// from which it takes the pages that it needs.
pub trait Link: Any + Send {
    /// Loads the driver, which leaves the device without objects.
    fn start(&mut self, ram: &GuestRam) -> Result<DeviceInfo>;

    /// Unloads the driver.
    fn stop(&mut self, ram: &GuestRam) -> Result<()>;

    /// Runs a command, or fails with [`Error::Refused`]. Both buffers are bodies, without headers.
    fn command(
        &mut self,
        ram: &GuestRam,
        command: Command,
        request: &[u8],
        response: &mut [u8],
    ) -> Result<()>;

    /// Rings from a context's doorbell page. On stock rings a CQ's doorbell is the poll hint.
    fn ring(&mut self, ram: &GuestRam, doorbell_page: u32, doorbell: Doorbell) -> Result<()>;

    /// Arms a CQ that has a stock ring. Fast rings are armed in memory.
    fn arm(&mut self, _doorbell_page: u32, _cq_handle: u32, _solicited_only: bool) -> Result<()> {
        Err(Error::Unsupported("arm a stock ring"))
    }

    /// The next async event or CQ notification, if one comes within `timeout`.
    fn next_event(&mut self, ram: &GuestRam, timeout: Duration) -> Result<Option<Event>>;

    /// Lets the device get on while the guest waits for its memory to change.
    fn idle(&mut self, _ram: &GuestRam, waited: Duration) -> Result<()> {
        relax(waited);
        Ok(())
    }

    /// Returns once the device has followed the change.
    fn change_memory(&mut self, change: MemoryChange<'_>) -> Result<()>;

    fn pause(&mut self) -> Result<()>;

    fn resume(&mut self, ram: &GuestRam) -> Result<()>;

    /// Goes on with the daemon behind `socket`, and leaves the machine running.
    fn reconnect(&mut self, _socket: UnixStream, _ram: &GuestRam) -> Result<()> {
        Err(Error::Unsupported("reconnect"))
    }

    /// Resets the machine, paused or not. The driver is then not loaded.
    fn reset(&mut self, ram: &GuestRam) -> Result<()>;
}

/// Gives the processor away, for longer as a wait that has lasted `waited` drags on.
pub fn relax(waited: Duration) {
    if waited < Duration::from_micros(20) {
        std::hint::spin_loop();
    } else {
        std::thread::sleep((waited / 8).min(Duration::from_millis(1)));
    }
}
