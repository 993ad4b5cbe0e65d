//! Devices in this process, on a simulated clock, so that tests can assert exact counts and times.

mod checks;
mod fairness;
mod fast_path;
mod inspection;
mod locks;
mod long_copies;
mod many_qps;
mod multicast;
mod policy;
mod saved;
mod scene;
mod tcp;
mod timing;
mod watchdog;
