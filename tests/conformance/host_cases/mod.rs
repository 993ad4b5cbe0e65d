//! The cases that need a host with an RDMA device, and may change it.

pub mod fabric;
pub mod host_device;
pub mod native_programs;
