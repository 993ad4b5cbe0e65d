//! Real daemons that find each other in a real etcd, all on loopback addresses.
//!
//! The daemon is taken from beside this crate's program, so build the whole workspace first.

mod claims;
mod discovery;
mod recovery;
mod rig;
mod scale;
