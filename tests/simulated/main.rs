//! Devices in this process, on a simulated clock, so that tests can assert exact counts and times.

mod checks;
mod fairness;
mod fast_path;
mod inspection;
mod locks;
mod policy;
mod scene;
mod timing;
mod watchdog;
