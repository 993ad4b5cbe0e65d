//! Guests of two daemons, each in a network namespace, while the cable between them misbehaves.

mod eavesdropping;
mod hosts;
mod monitoring;
mod outages;
mod traffic;
