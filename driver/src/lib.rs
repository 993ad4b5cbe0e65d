//! A guest in Rust.
