//! `pvrdmad-etcd`: one connection to etcd, on behalf of a daemon that started it.
//!
//! It is a program apart so that the process which maps guests' RAM holds no gRPC, TLS or
//! credentials for etcd. It knows nothing of what the keys mean, and ends at its first failure.
//! The daemon then starts another, which goes on with the same lease and revision.
//! [`pvrdma_backend::fleet::wire`] has what the two say to each other.

mod sandbox;
mod session;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use etcd_client::{Certificate, Client, ConnectOptions, Identity, TlsOptions};
use pvrdma_backend::fleet::wire::{Report, Resume, Transaction};
use tokio::sync::mpsc;

/// How long etcd may take over connecting, or over one request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// Speaks to etcd for pvrdmad, which starts it. It is not to be run by hand.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[arg(long)]
    endpoint: String,
    #[arg(long)]
    prefix: String,
    #[arg(long)]
    lease_seconds: u16,
    #[arg(long)]
    sandbox: bool,
    #[arg(long)]
    cacert: Option<PathBuf>,
    #[arg(long, requires = "key")]
    cert: Option<PathBuf>,
    #[arg(long, requires = "cert")]
    key: Option<PathBuf>,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    if let Err(error) = run(&arguments) {
        let mut cause = describe(&error);
        // An etcd that wants a certificate only hangs up.
        if arguments.endpoint.starts_with("https://") && arguments.cert.is_none() {
            cause += " (no --etcd-cert was given)";
        }
        let _ = report([Report::Failed(format!("{}: {cause}", arguments.endpoint))]);
    }
    ExitCode::FAILURE
}

fn run(arguments: &Arguments) -> Result<()> {
    let mut first = String::new();
    io::stdin().read_line(&mut first)?;
    let resume: Resume = serde_json::from_str(&first)?;
    let (sender, transactions) = mpsc::channel::<Transaction>(1);
    std::thread::spawn(move || {
        for line in io::stdin().lines().map_while(Result::ok) {
            let Ok(transaction) = serde_json::from_str(&line) else {
                break;
            };
            let _ = sender.blocking_send(transaction);
        }
        // The lease is left to expire, so that a daemon which restarts keeps its claims.
        std::process::exit(0)
    });
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(async {
        let client = Client::connect([&arguments.endpoint], Some(options(arguments)?)).await?;
        session::run(client, arguments, resume, transactions).await
    });
    // A look-up of etcd's name may still be waiting.
    runtime.shutdown_background();
    outcome
}

fn options(arguments: &Arguments) -> Result<ConnectOptions> {
    let options = ConnectOptions::new()
        .with_connect_timeout(REQUEST_TIMEOUT)
        .with_timeout(REQUEST_TIMEOUT)
        // A member that is cut off from the others would keep a watch open, and send nothing.
        .with_require_leader(true);
    if !arguments.endpoint.starts_with("https://") {
        return Ok(options);
    }
    let read =
        |path: &PathBuf| std::fs::read(path).with_context(|| format!("cannot read {path:?}"));
    let mut tls = match &arguments.cacert {
        Some(path) => TlsOptions::new().ca_certificate(Certificate::from_pem(read(path)?)),
        None => TlsOptions::new().with_native_roots(),
    };
    if let (Some(cert), Some(key)) = (&arguments.cert, &arguments.key) {
        tls = tls.identity(Identity::from_pem(read(cert)?, read(key)?));
    }
    Ok(options.with_tls(tls))
}

/// The client's own text for an error is a dump of its fields, without the cause.
fn describe(error: &anyhow::Error) -> String {
    let (summary, inner): (_, &dyn std::error::Error) = match error.downcast_ref() {
        Some(etcd_client::Error::GRpcStatus(status)) => (status.message().into(), status),
        Some(etcd_client::Error::TransportError(error)) => (error.to_string(), error),
        _ => return format!("{error:#}"),
    };
    let causes = std::iter::successors(inner.source(), |cause| cause.source());
    match causes.last().map(ToString::to_string) {
        Some(cause) if !summary.contains(&cause) => format!("{summary}: {cause}"),
        _ => summary,
    }
}

fn report(reports: impl IntoIterator<Item = Report>) -> Result<()> {
    let mut lines = Vec::new();
    for report in reports {
        serde_json::to_writer(&mut lines, &report)?;
        lines.push(b'\n');
    }
    Ok(io::stdout().write_all(&lines)?)
}
