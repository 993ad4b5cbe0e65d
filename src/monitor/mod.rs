//! The subcommands that show what a running daemon does.

mod metrics;
mod peers;
mod settings;
mod stalls;
mod status;
mod text;
mod top;

use clap::Subcommand;
use pvrdmad::control::request_inspection;

use crate::arguments::ControlArgs;
use crate::output::print;

#[derive(Subcommand)]
pub enum Command {
    /// Show what is stalled and why, and a running daemon's devices, QPs and CQs
    Status {
        /// Show this device only
        device: Option<String>,
        /// List every stall, QP and CQ, not only the first few
        #[arg(long)]
        all: bool,
        /// Print JSON, with every counter and queue
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        daemon: ControlArgs,
    },
    /// Show each device's rates, live; q quits
    Top(top::Options),
    /// Print metrics in Prometheus's text format
    Metrics(ControlArgs),
}

pub fn run(command: Command) -> anyhow::Result<()> {
    let output = match command {
        Command::Status {
            device,
            all,
            json,
            daemon,
        } => {
            let status = request_inspection(&daemon.control, device)?;
            match json {
                true => serde_json::to_string_pretty(&status)?,
                false => status::render(&status, all),
            }
        }
        Command::Top(options) => return top::run(&options),
        Command::Metrics(daemon) => metrics::render(&request_inspection(&daemon.control, None)?)?,
    };
    print(&output).map(drop)
}
