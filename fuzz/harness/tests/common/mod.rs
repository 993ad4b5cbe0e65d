//! Running a target on seeded inputs, and on those in `kept/<target>`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use pvrdma_driver::pattern;

pub fn exercise(name: &str, run: fn(&[u8]) -> Result<()>, seeds: u64) -> Result<()> {
    for seed in 0..seeds {
        run(&pattern(seed, seed as usize * 97 % 2048)).with_context(|| format!("seed {seed}"))?;
    }
    let kept = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("kept")
        .join(name);
    for entry in fs::read_dir(kept).into_iter().flatten() {
        let path = entry?.path();
        run(&fs::read(&path)?).with_context(|| format!("{path:?}"))?;
    }
    Ok(())
}
