//! The subcommands that help to set a host up.

mod attach;
mod doctor;
mod selftest;
mod vmm_program;

use clap::Subcommand;

#[derive(Subcommand)]
pub enum Command {
    /// Check and time the device between two built-in guests, with no VM
    Selftest(selftest::Arguments),
    /// Print the arguments or XML that give a VMM's guest a device
    #[command(subcommand)]
    AttachArgs(attach::Vmm),
    /// Check this host's VMM, RDMA device, limits and permissions, and say what to change
    Doctor(doctor::Arguments),
}

pub fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Selftest(arguments) => selftest::run(arguments),
        Command::AttachArgs(vmm) => attach::run(vmm),
        Command::Doctor(arguments) => doctor::run(arguments),
    }
}
