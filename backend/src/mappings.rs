//! Keeping the process within `vm.max_map_count`, however much its guests ask for. At that limit
//! the allocator fails, and so aborts the daemon.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// So many mappings stay free, for the allocator and for the stacks of new threads.
const SPARE: usize = 512;
/// A region leaves free as many again as it takes, up to one in so many of all.
const KEPT_FROM_REGIONS: usize = 8;
/// A crowd of VMMs that arrive together shares one count.
const RECENT: Duration = Duration::from_secs(1);

static LEDGER: Mutex<Option<Ledger>> = Mutex::new(None);

#[derive(Debug, thiserror::Error)]
#[error("the limit of {0} mappings leaves no room; raise vm.max_map_count")]
pub struct NoRoom(usize);

/// Room for some mappings. Drop it once they are made.
pub struct Claim(usize);

struct Ledger {
    mappings: File,
    limit: File,
    /// The last count, and all that was claimed since. Counting is slow, so it is done only when
    /// this comes near the limit.
    estimate: usize,
    counted: Instant,
    /// Claimed, and perhaps not made yet.
    pending: usize,
}

/// Opens what the checks need inside the sandbox. Without `/proc`, only a failure tells of the limit.
pub fn start_counting() {
    let open = || Ledger::new(File::open("/proc/sys/vm/max_map_count")?);
    *LEDGER.lock() = open().ok();
}

pub fn claim(count: usize) -> Result<Claim, NoRoom> {
    claim_with(count, Ledger::claim)
}

/// Like [`claim`], for one region's scattered pages, which must leave room for everybody else.
pub fn claim_for_region(count: usize) -> Result<Claim, NoRoom> {
    claim_with(count, Ledger::claim_for_region)
}

fn claim_with(
    count: usize,
    enter: fn(&mut Ledger, usize) -> Result<(), NoRoom>,
) -> Result<Claim, NoRoom> {
    match &mut *LEDGER.lock() {
        Some(ledger) => enter(ledger, count).map(|()| Claim(count)),
        None => Ok(Claim(0)),
    }
}

/// Like [`claim`], for what is rare enough to afford a recent count. That also finds the mappings
/// that the allocator has made.
pub fn claim_after_count(count: usize) -> Result<Claim, NoRoom> {
    if let Some(ledger) = &mut *LEDGER.lock()
        && ledger.counted.elapsed() > RECENT
    {
        ledger.recount();
    }
    claim(count)
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(ledger) = &mut *LEDGER.lock() {
            ledger.pending -= self.0;
        }
    }
}

impl Ledger {
    fn new(limit: File) -> io::Result<Self> {
        let mut ledger = Self {
            mappings: File::open("/proc/self/maps")?,
            limit,
            estimate: 0,
            counted: Instant::now(),
            pending: 0,
        };
        ledger.recount();
        Ok(ledger)
    }

    /// Reads the limit afresh, since the operator can change it.
    fn limit(&self) -> Option<usize> {
        let mut text = [0; 16];
        let len = self.limit.read_at(&mut text, 0).ok()?;
        str::from_utf8(&text[..len]).ok()?.trim().parse().ok()
    }

    fn recount(&mut self) {
        if self.mappings.rewind().is_ok() {
            let lines = BufReader::new(&self.mappings).split(b'\n');
            self.estimate = lines.map_while(Result::ok).count() + self.pending;
            self.counted = Instant::now();
        }
    }

    fn claim(&mut self, count: usize) -> Result<(), NoRoom> {
        self.claim_leaving(count, |_| SPARE)
    }

    fn claim_for_region(&mut self, count: usize) -> Result<(), NoRoom> {
        self.claim_leaving(count, |limit| SPARE + count.min(limit / KEPT_FROM_REGIONS))
    }

    fn claim_leaving(
        &mut self,
        count: usize,
        spare: impl Fn(usize) -> usize,
    ) -> Result<(), NoRoom> {
        let limit = self.limit().unwrap_or(usize::MAX);
        let fits = |ledger: &Self| ledger.estimate + count + spare(limit) <= limit;
        if !fits(self) {
            self.recount();
        }
        if !fits(self) {
            return Err(NoRoom(limit));
        }
        self.estimate += count;
        self.pending += count;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use nix::sys::memfd::{MFdFlags, memfd_create};

    use super::*;

    #[test]
    fn claims_stop_short_of_the_limit_together_and_room_comes_back() -> io::Result<()> {
        let mut limit = File::from(memfd_create("limit", MFdFlags::MFD_CLOEXEC)?);
        limit.write_all(b"10000\n")?;
        let mut ledger = Ledger::new(limit.try_clone()?)?;
        assert!(matches!(ledger.claim(10_000 - SPARE), Err(NoRoom(10_000))));
        assert!(ledger.claim(5000).is_ok());
        let refusal = ledger.claim(5000).unwrap_err().to_string();
        assert!(refusal.contains("10000 mappings") && refusal.contains("vm.max_map_count"));

        // The first claim ends, and has left no mapping.
        ledger.pending -= 5000;
        assert!(ledger.claim(5000).is_ok());
        assert!(matches!(ledger.claim(5000), Err(NoRoom(10_000))));
        limit.write_all_at(b"20000", 0)?;
        assert!(ledger.claim(5000).is_ok());
        Ok(())
    }

    #[test]
    fn the_largest_region_leaves_room_for_others() -> io::Result<()> {
        let mut limit = File::from(memfd_create("limit", MFdFlags::MFD_CLOEXEC)?);
        limit.write_all(b"80000")?;
        let mut ledger = Ledger::new(limit)?;
        let mut sizes = (1..80).rev().map(|thousands| thousands * 1000);
        let largest = sizes.find(|&count| ledger.claim_for_region(count).is_ok());
        assert!(largest.is_some_and(|count| count > 60_000));
        assert!(ledger.claim_for_region(64).is_ok() && ledger.claim(9000).is_ok());
        Ok(())
    }
}
