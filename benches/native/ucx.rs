//! The host's `ucx_perftest`, on the same two cores.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use pvrdma_driver::{DaemonProcess, TIMEOUT, wait_for};
use pvrdma_testkit::method::{Cores, Samples};

const PROGRAM: &str = "ucx_perftest";

#[derive(Clone, Copy)]
pub enum Medium {
    SharedMemory,
    /// On loopback.
    Tcp,
}

/// The median one-way latency, in microseconds.
pub fn latency(cores: Cores, size: usize, samples: Samples) -> Result<f64> {
    run(
        cores,
        Medium::SharedMemory,
        "tag_lat",
        size,
        samples,
        "50.0_percentile_lat",
    )
}

/// In MiB/s, which UCX calls MB/s.
pub fn bandwidth(cores: Cores, medium: Medium, size: usize, samples: Samples) -> Result<f64> {
    run(cores, medium, "tag_bw", size, samples, "overall_bw")
}

/// In millions per second.
pub fn message_rate(cores: Cores, medium: Medium, size: usize, samples: Samples) -> Result<f64> {
    Ok(run(cores, medium, "tag_bw", size, samples, "overall_mr")? / 1e6)
}

fn run(
    cores: Cores,
    medium: Medium,
    test: &str,
    size: usize,
    samples: Samples,
    column: &str,
) -> Result<f64> {
    // The server listens on every address, so the port must be free on all of them.
    let port = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0))?
        .local_addr()?
        .port();
    let place = |command: &mut Command, core: usize| {
        match medium {
            Medium::SharedMemory => command.env("UCX_TLS", "sm,self"),
            Medium::Tcp => command
                .env("UCX_TLS", "tcp,self")
                .env("UCX_NET_DEVICES", "lo"),
        };
        command.args([format!("-p{port}"), format!("-c{core}")]);
    };
    let mut server = Command::new(PROGRAM);
    place(server.stdout(Stdio::null()), cores.daemon);
    let _server = DaemonProcess::start(&mut server, &[])
        .with_context(|| format!("cannot run {PROGRAM}, which Debian has in ucx-utils"))?;
    let listening = format!(":{port:04X} 00000000:0000 0A");
    wait_for("ucx_perftest to listen", || {
        Ok(fs::read_to_string("/proc/net/tcp")?
            .contains(&listening)
            .then_some(()))
    })?;

    let mut client = Command::new("timeout");
    client.arg(TIMEOUT.as_secs().to_string());
    client.args([PROGRAM, "127.0.0.1", "-f", "-v", "-t", test]);
    place(&mut client, cores.guests);
    let Samples { warm_up, timed } = samples;
    client.args([
        format!("-s{size}"),
        format!("-w{warm_up}"),
        format!("-n{timed}"),
    ]);
    let output = client.stderr(Stdio::inherit()).output()?;
    let table = String::from_utf8_lossy(&output.stdout);
    ensure!(output.status.success(), "{PROGRAM} failed: {table}");
    cell(&table, column).with_context(|| format!("{PROGRAM} printed no {column}: {table}"))
}

/// A number from the last line of a CSV table.
fn cell(table: &str, column: &str) -> Option<f64> {
    let index = table
        .lines()
        .find_map(|line| line.split(',').position(|name| name == column))?;
    table
        .lines()
        .last()?
        .split(',')
        .nth(index)?
        .trim()
        .parse()
        .ok()
}
