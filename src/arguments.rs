//! The flags that several subcommands share.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::Args;

#[derive(Args)]
pub struct ControlArgs {
    /// The daemon's control socket
    #[arg(
        long,
        value_name = "PATH",
        env = "PVRDMAD_CONTROL",
        hide_env_values = true
    )]
    #[arg(default_value = "/run/pvrdmad/control.sock")]
    pub control: PathBuf,
}

#[derive(Args)]
pub struct ChangeArgs {
    #[command(flatten)]
    pub socket: ControlArgs,
    /// Give up, with nothing changed, if the daemon has not started on it by then
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = parse_seconds)]
    pub timeout: Duration,
}

pub fn parse_seconds(text: &str) -> anyhow::Result<Duration> {
    let seconds = text
        .parse()
        .ok()
        .filter(|seconds| (0.1..=86_400.0).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .context("write it like 0.5, from 0.1 to 86400")
}
