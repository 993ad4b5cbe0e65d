//! The bodies of the fuzz targets. Each `run` takes any bytes, and fails or panics only if the
//! daemon has broken a promise. See `docs/testing.md`.

pub mod commands;
pub mod control;
mod directory;
pub mod etcd;
pub mod files;
mod input;
pub mod peer_frames;
pub mod peer_link;
mod peer_records;
pub mod rings;
pub mod saved_state;
pub mod sequences;
mod served;
mod stage;
pub mod verbs;
pub mod vfio_user;
pub mod vhost_user;
