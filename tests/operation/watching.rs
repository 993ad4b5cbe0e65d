//! `pvrdmad status`, `top` and `metrics`.

use std::io::{Seek, Write};
use std::process::Command;

use anyhow::{Context, Result};
use pvrdma_driver::{Node, Payload, SendWr, numbered_gid, wait_for};
use pvrdma_testkit::linked::Peering;
use pvrdma_testkit::{Daemon, MESSAGE_SIZE, send_between};
use pvrdmad::config::Transport;
use serde_json::{Value, json};

/// Gives `from` so many QPs whose sends find no receive, and waits until that is known.
fn stall(daemon: &Daemon, from: &mut Node, to: &mut Node, count: usize) -> Result<()> {
    let pairs = (0..count).map(|_| from.pair_with(to, |config| config.depth(1)));
    for (qp, _) in pairs.collect::<Result<Vec<_>, _>>()? {
        from.guest.post_send(qp, SendWr::send(Payload::EMPTY))?;
    }
    await_words(
        daemon,
        "metrics",
        &format!("stalled_qps{{device=\"device0\"}} {count}\n"),
    )
}

fn await_words(daemon: &Daemon, command: &str, words: &str) -> Result<()> {
    let mut output = String::new();
    let found = wait_for("some words", || {
        output = daemon.ask(&[command]).map_err(std::io::Error::other)?;
        Ok(output.contains(words).then_some(()))
    });
    found.with_context(|| format!("no {words:?} in:\n{output}"))
}

fn fits_80_columns(text: &str) -> bool {
    text.lines().all(|line| line.len() <= 80)
}

#[test]
fn status_of_3000_stalled_qps_fits_a_screen_and_starts_with_the_cause() -> Result<()> {
    let daemon = Daemon::start(2, &[])?;
    let (mut from, mut to) = (daemon.node(0)?, daemon.node(1)?);
    stall(&daemon, &mut from, &mut to, 3000)?;
    let text = daemon.ask(&["status"])?;
    assert!(
        fits_80_columns(&text) && text.lines().count() < 24,
        "{text}"
    );
    let first = text.lines().nth(1).unwrap_or_default();
    for words in ["device0", "3000 QPs", "the peer has no receive posted"] {
        assert!(first.contains(words), "{text}");
    }
    assert!(text.contains("and 5995 more"), "{text}");
    let all = daemon.ask(&["status", "--all", "device0"])?;
    assert_eq!(all.matches(" RTS ").count(), 3000);
    daemon.expect_refusal(&["status", "absent"], "there is no device \"absent\"");
    Ok(())
}

#[test]
fn json_describes_each_queue_and_the_daemon_keeps_ages_by_itself() -> Result<()> {
    let daemon = Daemon::start(2, &[])?;
    let (mut from, mut to) = (daemon.node(0)?, daemon.node(1)?);
    let (qp, peer) = from.pair_with(&mut to, |config| config)?;
    from.guest.post_send(qp, SendWr::send(Payload::EMPTY))?;
    // Nobody asks meanwhile, so only the daemon's own samples can have seen the send.
    std::thread::sleep(std::time::Duration::from_secs(4));
    let mut status: Value = serde_json::from_str(&daemon.ask(&["status", "--json"])?)?;
    let queues = &mut status["devices"][0]["queues"];
    let age = queues["qps"][0]["oldest_send_seconds"].take();
    assert!(age.as_f64() > Some(0.0), "{age}");
    let cq = from.cq.handle;
    let expected = json!({
        "qps": [{
            "number": qp.number, "type": "rc", "state": "rts",
            "peer": {"gid": to.gid.ip(), "qp": peer.number}, "path": "local",
            "path_reason": "same host",
            "send_cq": cq, "recv_cq": cq, "srq": null, "sends": 1, "receives": 0,
            "oldest_send_seconds": null, "oldest_receive_seconds": null,
            "likely_cause": "the peer has no receive posted",
        }],
        "cqs": [{
            "handle": cq, "missing_cqes": 1, "missing_is_lower_bound": false, "srq_receives": 0,
            "unpolled_cqes": 0, "oldest_unpolled_seconds": null, "empty_polls": 0, "warnings": 0,
            "likely_cause": null,
        }],
    });
    assert_eq!(*queues, expected);
    Ok(())
}

#[test]
fn a_paused_vm_is_named_and_long_names_are_wrapped() -> Result<()> {
    let network = format!("network={}", "n".repeat(64));
    let long = format!("name={},{network}", "d".repeat(64));
    let daemon = Daemon::with_devices(&[&network, &long], &[])?;
    let (mut from, mut to) = (daemon.node(0)?, daemon.node(1)?);
    stall(&daemon, &mut from, &mut to, 1)?;
    to.guest.pause()?;
    await_words(&daemon, "status", "the VM is paused")?;
    for command in [&["status"][..], &["top", "--count=1", "--interval=0.1"]] {
        let text = daemon.ask(command)?;
        assert!(fits_80_columns(&text), "{text}");
    }
    Ok(())
}

#[test]
fn top_shows_rates_and_not_totals() -> Result<()> {
    let daemon = Daemon::start(2, &[])?;
    let (mut from, mut to) = (daemon.node(1)?, daemon.node(0)?);
    let first_row = || -> Result<Vec<String>> {
        let text = daemon.ask(&["top", "--count=1", "--interval=0.5"])?;
        let row = text.lines().nth(2).context("no row")?;
        Ok(row.split_whitespace().map(String::from).collect())
    };
    let busy = std::thread::scope(|scope| {
        let top = scope.spawn(first_row);
        while !top.is_finished() {
            send_between(&mut from, &mut to)?;
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        top.join().expect("no panic")
    })?;
    // Either end may be the first. At no more than ten messages a second, the figures are whole.
    let start = if busy[0] == "device1" { 3 } else { 5 };
    let (messages, bytes): (f64, f64) = (busy[start].parse()?, busy[start + 1].parse()?);
    assert!(
        messages > 0.0 && (bytes / MESSAGE_SIZE as f64 - messages).abs() <= 0.501,
        "{busy:?}"
    );
    assert_eq!(first_row()?[3..], ["0"; 8]);
    Ok(())
}

#[test]
fn status_shows_the_daemon_and_each_devices_settings_worker_and_vmm() -> Result<()> {
    let daemon = Daemon::with_devices(
        &["max-qps=9,worker=1", "transport=vfio-user", ""],
        &["--workers=2"],
    )?;
    let _guests = (daemon.guest(0)?, daemon.guest_over(Transport::VfioUser, 1)?);
    let text = daemon.ask(&["status"])?;
    let (version, pid) = (env!("CARGO_PKG_VERSION"), std::process::id());
    let expected = format!(
        "pvrdmad {version}, local backend, 2 workers DEVICE WORKER VMM PID SETTINGS \
         device0 1 {pid} max-qps=9 worker=1 device1 0 {pid} transport=vfio-user device2 0 - defaults"
    );
    assert!(
        Vec::from_iter(text.split_whitespace())
            .join(" ")
            .ends_with(&expected),
        "{text}"
    );
    Ok(())
}

fn promtool_accepts(metrics: &str) -> Result<bool> {
    let mut input = tempfile::tempfile()?;
    input.write_all(metrics.as_bytes())?;
    input.rewind()?;
    let checked = Command::new("promtool")
        .args(["check", "metrics"])
        .stdin(input)
        .output();
    let checked = checked.context("cannot run promtool; `cargo xtask setup` installs it")?;
    eprint!("{}", String::from_utf8_lossy(&checked.stderr));
    Ok(checked.status.success())
}

#[test]
fn metrics_are_right_and_pass_promtool() -> Result<()> {
    let daemon = Daemon::start(3, &[])?;
    let (mut from, mut to) = (daemon.node(0)?, daemon.node(1)?);
    send_between(&mut from, &mut to)?;
    stall(&daemon, &mut from, &mut to, 2)?;
    let own = pvrdma_driver::numbered_gid(9);
    (from.guest.bind_gid(1, own)).and(to.guest.bind_gid(1, own))?;
    let metrics = daemon.ask(&["metrics"])?;
    let registered = daemon.status_json()?["devices"][0]["registered_bytes"].take();
    assert!(registered.as_u64() > Some(MESSAGE_SIZE as u64));
    assert!(metrics.contains("pvrdmad_worker_cpu_seconds_total{worker=\"0\"} "));
    for line in [
        "pvrdmad_devices 3",
        "pvrdmad_lost_log_lines_total 0",
        r#"pvrdmad_address_clashes{device="device1"} 1"#,
        concat!(
            r#"pvrdmad_build_info{backend="local",version=""#,
            env!("CARGO_PKG_VERSION"),
            "\"} 1"
        ),
        r#"pvrdmad_worker_devices{worker="0"} 3"#,
        &format!(r#"pvrdmad_registered_bytes{{device="device0"}} {registered}"#),
        r#"pvrdmad_sent_bytes_total{device="device0"} 5000"#,
        r#"pvrdmad_received_messages_total{device="device1"} 1"#,
        r#"pvrdmad_outstanding_sends{device="device0"} 2"#,
        r#"pvrdmad_objects{device="device0",kind="qp"} 3"#,
        r#"pvrdmad_device_state{device="device2",state="listening"} 1"#,
    ] {
        assert!(
            metrics.lines().any(|other| other == line),
            "no {line} in:\n{metrics}"
        );
    }
    assert!(promtool_accepts(&metrics)?);
    assert!(!promtool_accepts(&metrics.replace("_total", ""))?);
    assert!(promtool_accepts(
        &Daemon::extensible(0, &[])?.ask(&["metrics"])?
    )?);
    Ok(())
}

#[test]
fn a_neighbour_is_reached_by_a_copy_and_another_host_over_tcp() -> Result<()> {
    let peering = Peering::new()?;
    let (home, away) = (
        peering.start(0, &["", ""], &[])?,
        peering.start(1, &[""], &[])?,
    );
    let (mut guest, mut distant) = (home.node(0)?, Node::new(away.guest(0)?, numbered_gid(2))?);
    let mut neighbour = home.node(1)?;
    send_between(&mut guest, &mut neighbour)?;
    send_between(&mut guest, &mut distant)?;

    let (status, host) = (home.status_json()?, peering.addresses[1].ip());
    let (device, qps) = (
        &status["devices"][0],
        &status["devices"][0]["queues"]["qps"],
    );
    let paths = Vec::from_iter((0..2).map(|n| json!([qps[n]["path"], qps[n]["host"]])));
    assert_eq!(json!(paths), json!([["local", null], ["tcp", host]]));
    // The first try may have come before the news of its sender.
    let bytes = device["tcp_bytes"].as_u64().unwrap_or(0);
    assert!(
        bytes > 0 && bytes.is_multiple_of(MESSAGE_SIZE as u64),
        "{bytes}"
    );

    assert!(home.ask(&["status"])?.contains(" tcp "));
    assert!(
        home.ask(&["top", "--count=1", "--interval=0.1"])?
            .contains("BY TCP")
    );
    let metrics = home.ask(&["metrics"])?;
    for line in [
        r#"pvrdmad_connected_qps{device="device0",path="local"} 1"#.into(),
        r#"pvrdmad_connected_qps{device="device0",path="tcp"} 1"#.into(),
        format!(r#"pvrdmad_tcp_bytes_total{{device="device0"}} {bytes}"#),
    ] {
        assert!(metrics.lines().any(|found| found == line), "{metrics}");
    }
    Ok(())
}
