//! The pvrdma ABI.
