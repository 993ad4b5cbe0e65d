//! What an operator does: configuring the daemon, changing its devices and watching them.

mod changes;
mod config_file;
mod control_socket;
mod lasting;
mod limits;
mod log;
mod migration;
mod placement;
mod reload;
mod restarts;
mod sockets;
mod watching;
