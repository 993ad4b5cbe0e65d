//! Runs each target on seeded inputs, and on those in `kept/<target>`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use pvrdma_driver::pattern;

fn exercise(name: &str, run: fn(&[u8]) -> Result<()>, seeds: u64) -> Result<()> {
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

macro_rules! targets {
    ($($name:ident: $seeds:expr,)*) => {$(
        #[test]
        fn $name() -> Result<()> {
            exercise(stringify!($name), pvrdmad_fuzz::$name::run, $seeds)
        }
    )*};
}

targets! {
    rings: 2000,
    commands: 300,
    sequences: 500,
    saved_state: 500,
    vfio_user: 300,
    vhost_user: 100,
    peer_frames: 300,
    peer_link: 30,
    control: 100,
}
