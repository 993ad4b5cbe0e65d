//! `cargo xtask simulate`: many seeds of the simulation, or the proof that it finds faults.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::Deserialize;
use xshell::{Shell, cmd};

use crate::{host, workspace};

const PACKAGE: &str = "pvrdma-simulation";
const PROFILE: &str = "simulation";

#[derive(Args)]
pub struct Arguments {
    /// The first seed [default: a random one, or 0 with --planted]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Go on with the next seeds for so long [default: 60, or only the seed that was given]
    #[arg(long, value_name = "S")]
    seconds: Option<u64>,
    /// How many lines of its trace a failure prints [default: 40]
    #[arg(long, value_name = "N", conflicts_with = "planted")]
    lines: Option<u64>,
    /// Plant each fault of simulation/planted.json in a copy of the source, and count the seeds
    /// that it takes to find, within --seconds or 600 each
    #[arg(long)]
    planted: bool,
}

/// A change of the product's source that the simulation must notice.
#[derive(Deserialize)]
struct Planted {
    fault: String,
    file: PathBuf,
    old: String,
    new: String,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    host::install(host::RUST_BUILD)?;
    let sh = workspace::shell()?;
    if arguments.planted {
        return find_planted(&sh, arguments);
    }
    let options = [
        ("seed", arguments.seed),
        ("seconds", arguments.seconds),
        ("lines", arguments.lines),
    ];
    let options = options.map(|(name, value)| Some(format!("--{name}={}", value?)));
    let options = options.into_iter().flatten();
    Ok(cmd!(
        sh,
        "cargo run --profile {PROFILE} --package {PACKAGE} -- {options...}"
    )
    .run()?)
}

fn find_planted(sh: &Shell, arguments: &Arguments) -> Result<()> {
    let all: Vec<Planted> = serde_json::from_str(&sh.read_file("simulation/planted.json")?)?;
    for Planted { file, old, .. } in &all {
        let count = sh.read_file(file)?.matches(old).count();
        ensure!(
            count == 1,
            "{file:?} has {old:?} {count} times; mend simulation/planted.json"
        );
    }
    let scratch = workspace::target_dir()?.join("planted");
    copy_source(sh, &scratch.join("source"))?;
    sh.change_dir(scratch.join("source"));
    sh.set_var("CARGO_TARGET_DIR", &scratch);
    let program = scratch.join(PROFILE).join(PACKAGE);
    let first = arguments.seed.unwrap_or(0);
    let options = [
        format!("--seed={first}"),
        format!("--seconds={}", arguments.seconds.unwrap_or(600)),
        "--lines=0".into(),
    ];
    let mut missed = 0;
    for Planted {
        fault,
        file,
        old,
        new,
    } in &all
    {
        let original = sh.read_file(file)?;
        sh.write_file(file, original.replace(old, new))?;
        // A fault may leave code unused.
        let built = cmd!(
            sh,
            "cargo build --quiet --profile {PROFILE} --package {PACKAGE}"
        )
        .quiet()
        .ignore_status()
        .output()?;
        ensure!(
            built.status.success(),
            "{}",
            String::from_utf8_lossy(&built.stderr)
        );
        let options = &options;
        let output = cmd!(sh, "{program} {options...}")
            .quiet()
            .ignore_status()
            .read()?;
        sh.write_file(file, original)?;
        match output
            .lines()
            .find_map(|line| line.strip_prefix("seed ")?.split_once(" fails: "))
        {
            Some((seed, violation)) => {
                let seeds = seed.parse::<u64>()? - first + 1;
                println!("{fault}: found in {seeds} seeds: {violation:.100}");
            }
            None => {
                missed += 1;
                println!("{fault}: NOT FOUND in {output}");
            }
        }
    }
    ensure!(missed == 0, "{missed} planted faults were not found");
    Ok(())
}

fn copy_source(sh: &Shell, to: &Path) -> Result<()> {
    sh.remove_path(to)?;
    let files = cmd!(sh, "git ls-files -z --cached --others --exclude-standard").read()?;
    for file in files
        .split_terminator('\0')
        .filter(|file| sh.current_dir().join(file).is_file())
    {
        let copy = to.join(file);
        sh.create_dir(copy.parent().context("a file has a folder")?)?;
        sh.copy_file(file, copy)?;
    }
    Ok(())
}
