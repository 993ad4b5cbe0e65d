//! What an operator does: configuring the daemon, changing its devices and watching them.

mod changes;
mod config_file;
#[path = "../support/mod.rs"]
mod support;
mod watching;
