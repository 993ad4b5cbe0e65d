//! The host's limits on descriptors, threads and mappings.
//!
//! The daemon refuses a newcomer while it still has some of each to spare, because running out is
//! not always an error that can be handled. `vhost` waits for ever after a message whose
//! descriptors found no room, and the allocator aborts if it gets no mapping.

mod descriptors;

use std::io;

use anyhow::{Result, anyhow};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use pvrdma_backend::mappings;

pub use self::descriptors::{Claim, has_spare_descriptors, refuse_next};

/// A VMM's socket, event loop, eventfds and a few memory regions.
const DESCRIPTORS_PER_VMM: u64 = 24;
/// The stacks of its threads, with their guards.
const MAPPINGS_PER_VMM: usize = 8;
const REGIONS_PER_MESSAGE: usize = 8;

/// Raises the soft limits to the hard ones, and opens what the checks need inside the sandbox.
pub fn raise() -> io::Result<()> {
    for resource in [
        Resource::RLIMIT_NOFILE,
        Resource::RLIMIT_NPROC,
        Resource::RLIMIT_AS,
    ] {
        let (_, hard) = getrlimit(resource)?;
        setrlimit(resource, hard, hard)?;
    }
    mappings::start_counting();
    descriptors::keep_one_back()
}

/// Sets aside what one more VMM will need, or names the limit that is in the way.
pub fn claim_for_vmm() -> Result<Claim> {
    mappings::claim_after_count(MAPPINGS_PER_VMM)?;
    Claim::new(DESCRIPTORS_PER_VMM)
}

/// For after a VMM has shared more memory, each region of which takes a descriptor and a mapping.
pub fn check_spare() -> io::Result<()> {
    let checked = descriptors::check_spare(0)
        .and_then(|()| Ok(mappings::claim_after_count(REGIONS_PER_MESSAGE)?));
    checked.map(drop).map_err(io::Error::other)
}

/// Adds the limit to an error that comes of reaching one.
pub fn explain(error: anyhow::Error) -> anyhow::Error {
    // The errors of the vhost crates give their causes only as text.
    let text = format!("{error:#}");
    let is = |errno: i32| text.contains(&io::Error::from_raw_os_error(errno).to_string());
    let limit = if is(libc::EMFILE) {
        descriptors::limit_reached()
    } else if is(libc::ENFILE) {
        "the host's limit on open files is reached; raise fs.file-max".into()
    } else if is(libc::EAGAIN) {
        let threads = soft_limit(Resource::RLIMIT_NPROC);
        format!(
            "the limit on threads is reached; raise TasksMax= or `ulimit -u`, which is {threads}"
        )
    } else if is(libc::ENOMEM) {
        let bytes = soft_limit(Resource::RLIMIT_AS);
        format!(
            "a limit on mappings is reached; raise vm.max_map_count, or the address space \
             (LimitAS=, `ulimit -v`), which is {bytes}"
        )
    } else {
        return error;
    };
    anyhow!("{text}: {limit}")
}

fn soft_limit(resource: Resource) -> String {
    match getrlimit(resource) {
        Ok((soft, _)) if soft != libc::RLIM_INFINITY => soft.to_string(),
        _ => "unlimited".into(),
    }
}
