//! Keeping the lease, following the keys and writing the daemon's, until one of these fails.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use etcd_client::{Client, EventType, GetOptions, KeyValue, PutOptions, Txn, TxnOp, WatchOptions};
use pvrdma_backend::fleet::wire::{Entry, Report, Resume, Transaction};
use tokio::sync::mpsc::Receiver;
use tokio::time::{sleep, timeout};

use crate::{Arguments, REQUEST_TIMEOUT, report, sandbox};

const KEYS_PER_PAGE: i64 = 1000;
/// Room for a page of the largest records that a daemon writes.
const MAX_RESPONSE_BYTES: usize = 128 << 20;

pub async fn run(
    mut client: Client,
    arguments: &Arguments,
    resume: Resume,
    transactions: Receiver<Transaction>,
) -> Result<()> {
    let prefix = &arguments.prefix;
    let now = client.get(&**prefix, None).await?;
    let now = now.header().context("etcd sent no revision")?.revision();
    if arguments.sandbox {
        sandbox::enter().context("cannot enter the sandbox")?;
    }
    let (lease, revision) = match resume.lease {
        // A cluster that was restored from a backup has gone back in revisions.
        Some(lease) if client.lease_time_to_live(lease, None).await?.ttl() > 0 => {
            (lease, resume.revision.filter(|&seen| seen <= now))
        }
        _ => (
            client
                .lease_grant(arguments.lease_seconds.into(), None)
                .await?
                .id(),
            None,
        ),
    };
    report([Report::Lease(lease)])?;
    let interval = Duration::from_secs(arguments.lease_seconds.into()) / 4;
    tokio::select! {
        ended = keep_alive(client.clone(), lease, interval) => ended,
        ended = follow(client.clone(), prefix, revision) => ended,
        ended = write(client, prefix, lease, transactions) => ended,
    }
}

async fn keep_alive(mut client: Client, lease: i64, interval: Duration) -> Result<()> {
    let (mut keeper, mut answers) = client.lease_keep_alive(lease).await?;
    loop {
        sleep(interval).await;
        keeper.keep_alive().await?;
        let answer = timeout(REQUEST_TIMEOUT, answers.message()).await;
        let answer = answer
            .ok()
            .context("it fell silent")??
            .context("it hung up")?;
        ensure!(answer.ttl() > 0, "the lease has expired");
    }
}

async fn follow(client: Client, prefix: &str, mut seen: Option<i64>) -> Result<()> {
    loop {
        let revision = match seen.take() {
            Some(revision) => revision,
            None => read_all(&client, prefix).await?,
        };
        report([Report::Revision(revision)])?;
        watch(&client, prefix, revision).await?;
    }
}

/// Returns the revision that the keys were read at.
async fn read_all(client: &Client, prefix: &str) -> Result<i64> {
    let mut keys = client
        .kv_client()
        .max_decoding_message_size(MAX_RESPONSE_BYTES);
    // The prefix ends in a slash, and this is the character after that.
    let end = format!(
        "{}0",
        prefix
            .strip_suffix('/')
            .context("the prefix must end in a slash")?
    );
    let (mut start, mut revision) = (prefix.as_bytes().to_vec(), 0);
    report([Report::BeginAll])?;
    loop {
        let options = GetOptions::new()
            .with_range(&*end)
            .with_limit(KEYS_PER_PAGE);
        let page = keys
            .get(start, Some(options.with_revision(revision)))
            .await?;
        if revision == 0 {
            revision = page.header().context("etcd sent no revision")?.revision();
        }
        report(
            page.kvs()
                .iter()
                .map(|pair| Report::Put(entry(prefix, pair))),
        )?;
        match page.kvs().last().filter(|_| page.more()) {
            Some(last) => start = [last.key(), &[0]].concat(),
            None => return Ok(revision),
        }
    }
}

/// Returns without an error if etcd has compacted away the changes that follow `seen`.
async fn watch(client: &Client, prefix: &str, seen: i64) -> Result<()> {
    let mut watcher = client
        .watch_client()
        .max_decoding_message_size(MAX_RESPONSE_BYTES);
    let options = WatchOptions::new()
        .with_prefix()
        .with_start_revision(seen + 1);
    let mut stream = watcher.watch(prefix, Some(options)).await?;
    while let Some(response) = stream.message().await? {
        if response.compact_revision() != 0 {
            return report([Report::Compacted]);
        }
        ensure!(
            !response.canceled(),
            "it ended the watch: {}",
            response.cancel_reason()
        );
        let (mut reports, mut revision) = (Vec::new(), None);
        for event in response.events() {
            let pair = event.kv().context("etcd sent no key")?;
            let entry = entry(prefix, pair);
            revision = Some(Report::Revision(pair.mod_revision()));
            reports.push(match event.event_type() {
                EventType::Put => Report::Put(entry),
                EventType::Delete => Report::Delete(entry.key),
            });
        }
        report(reports.into_iter().chain(revision))?;
    }
    bail!("it hung up")
}

fn entry(prefix: &str, pair: &KeyValue) -> Entry {
    let key = pair.key().get(prefix.len()..).unwrap_or_default();
    Entry {
        key: String::from_utf8_lossy(key).into(),
        value: String::from_utf8_lossy(pair.value()).into(),
        lease: pair.lease(),
        created: pair.create_revision(),
    }
}

async fn write(
    mut client: Client,
    prefix: &str,
    lease: i64,
    mut transactions: Receiver<Transaction>,
) -> Result<()> {
    while let Some(Transaction(writes)) = transactions.recv().await {
        let operations = writes.into_iter().map(|(key, value)| {
            let key = format!("{prefix}{key}");
            match value {
                Some(value) => TxnOp::put(key, value, Some(PutOptions::new().with_lease(lease))),
                None => TxnOp::delete(key, None),
            }
        });
        client
            .txn(Txn::new().and_then(Vec::from_iter(operations)))
            .await?;
        report([Report::Written])?;
    }
    Ok(())
}
