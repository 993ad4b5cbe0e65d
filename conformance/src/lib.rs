//! One suite of RDMA behaviour, which `tests/conformance` and `pvrdmad selftest` run.
//!
//! An [`endpoint::Endpoint`] is anything that offers verbs. An [`end::End`] adds to one the steps
//! from which [`cases`] are written. A case that fails panics, or returns an error.

pub mod adapter;
pub mod cases;
pub mod end;
pub mod endpoint;
pub mod news;
mod refusal;
pub mod witness;

pub use refusal::{expect_errno, expect_error};
