//! Keeping within `vm.max_map_count`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};

use anyhow::{Result, ensure};
use parking_lot::Mutex;

/// These stay free, for the allocator and for the stacks of new threads.
const SPARE: usize = 512;

static FILES: Mutex<Option<ProcFiles>> = Mutex::new(None);

struct ProcFiles {
    mappings: File,
    limit: File,
}

/// Without `/proc`, only a failure tells of the limit.
pub(super) fn watch() {
    let open = || -> io::Result<_> {
        Ok(ProcFiles {
            mappings: File::open("/proc/self/maps")?,
            limit: File::open("/proc/sys/vm/max_map_count")?,
        })
    };
    *FILES.lock() = open().ok();
}

pub(super) fn check_spare() -> Result<()> {
    FILES.lock().as_mut().map_or(Ok(()), ProcFiles::check_spare)
}

impl ProcFiles {
    fn check_spare(&mut self) -> Result<()> {
        self.limit.rewind()?;
        self.mappings.rewind()?;
        // The kernel gives a setting only to the first read, so that must have room for all of it.
        let mut limit = String::new();
        BufReader::new(&self.limit).read_line(&mut limit)?;
        let limit: usize = limit.trim().parse()?;
        let lines = BufReader::new(&self.mappings).split(b'\n');
        ensure!(
            lines.map_while(Result::ok).count() + SPARE <= limit,
            "the limit of {limit} mappings leaves no room; raise vm.max_map_count"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_is_named_before_it_is_reached_and_can_be_raised() -> Result<()> {
        let limit = tempfile::NamedTempFile::new()?;
        let mut files = ProcFiles {
            mappings: File::open("/proc/self/maps")?,
            limit: limit.reopen()?,
        };
        for _ in 0..2 {
            std::fs::write(&limit, format!("{}\n", SPARE + 1))?;
            let refusal = files.check_spare().unwrap_err().to_string();
            assert!(refusal.contains("513 mappings") && refusal.contains("vm.max_map_count"));
            std::fs::write(&limit, "65530\n")?;
            files.check_spare()?;
        }
        Ok(())
    }
}
