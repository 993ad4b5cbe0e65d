//! Many connections, many guests, and teardown with work in flight.
//!
//! They use the local backend, or the verbs backend on the device in `CONFORMANCE_IB_DEVICE`.

mod host;
mod many;
mod model;
mod stress;
mod teardown;
