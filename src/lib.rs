//! The pvrdmad daemon, which gives each of many KVM guests an RDMA device.
//!
//! [`daemon::run`] serves a [`config::Config`]. For each [`config::DeviceConfig`] in it, it makes a
//! [`SharedDevice`](pvrdma_backend::SharedDevice) and puts that in a [`worker::DeviceSlot`] of one [`worker::Worker`], the
//! thread that moves the device's data. Another thread runs [`transport::serve`], which accepts a
//! VMM at the device's [`socket::Endpoint`], and hands the device its guest's memory, commands and
//! doorbells until a [`socket::Stopper`] ends it.
//!
//! Operators' requests arrive at [`control::serve`], and are answered with a [`control::Status`]
//! or a change of devices. All these threads are confined by the [`sandbox`]; what that forbids is
//! done for them by a child process, the broker.
//!
//! This library exists for its binary, tests and fuzzers, and makes no promise of a stable API.
#![doc(hidden)]

mod broker;
pub mod config;
pub mod control;
pub mod daemon;
mod duty_cycle;
pub mod limits;
pub mod logging;
mod readiness;
pub mod sandbox;
pub mod socket;
pub mod transport;
pub mod worker;
