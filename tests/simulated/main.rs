//! Devices in this process, on a simulated clock, so that tests can assert exact counts and times.

mod fairness;
mod inspection;
mod policy;
mod scene;
mod timing;
mod watchdog;
