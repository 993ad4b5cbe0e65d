//! Which worker a device gets, which CPU a worker, and which group a socket.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use nix::sched::sched_getcpu;
use nix::unistd::{geteuid, getgid};
use pvrdma_testkit::{Daemon, send_between};
use serde_json::json;

#[test]
fn a_device_goes_to_its_worker_and_the_others_to_the_rest() -> Result<()> {
    let daemon = Daemon::with_devices(&["", "", "worker=0", "worker=0"], &["--workers=2"])?;
    let cpu_seconds = || -> Result<_> {
        let workers = &daemon.status_json()?["workers"];
        Ok([0, 1].map(|number| workers[number]["cpu_seconds"].as_f64()))
    };
    let (mut from, mut to) = (daemon.node(2)?, daemon.node(3)?);
    let before = cpu_seconds()?;
    send_between(&mut from, &mut to)?;
    assert!(cpu_seconds()?[0] > before[0]);

    let status = daemon.status_json()?;
    assert_eq!(
        [0, 1, 2, 3].map(|index| status["devices"][index]["worker"].clone()),
        [1, 1, 0, 0]
    );
    assert_eq!(status["workers"][1]["devices"], 2);
    Ok(())
}

#[test]
fn a_worker_is_pinned_and_no_other_thread_is() -> Result<()> {
    let cpus_of = |task: &std::path::Path| -> Result<String> {
        let status = fs::read_to_string(task.join("status"))?;
        let list = status
            .lines()
            .find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
        Ok(list.context("no list")?.trim().into())
    };
    let (cpu, all) = (sched_getcpu()?, cpus_of("/proc/thread-self".as_ref())?);
    let daemon = Daemon::start(1, &[&format!("--worker-cpus={cpu}")])?;
    let _guest = daemon.guest(0)?;
    let mut pinned = 0;
    for task in fs::read_dir(daemon.proc_path("task"))? {
        let task = task?.path();
        let is_worker = fs::read_to_string(task.join("comm"))? == "worker0\n";
        assert_eq!(
            cpus_of(&task)?,
            if is_worker {
                cpu.to_string()
            } else {
                all.clone()
            }
        );
        pinned += usize::from(is_worker);
    }
    assert_eq!(pinned, 1);
    assert_eq!(daemon.status_json()?["workers"][0]["cpu"], json!(cpu));
    Ok(())
}

#[test]
fn each_socket_can_have_a_group_of_its_own() -> Result<()> {
    // Only root can give a file to a group that it is not in.
    let [common, own, later] = [65531, 65532, 65533].map(|group| match geteuid().is_root() {
        true => group,
        false => getgid().as_raw(),
    });
    let text = format!(
        "socket-group = {common}\n[[device]]\nname = 'device0'\n\
         [[device]]\nname = 'device1'\nsocket-group = {own}"
    );
    let daemon = Daemon::with_config(&text)?;
    let group = |device| {
        daemon
            .socket(device)
            .metadata()
            .map(|it| (it.gid(), it.mode() & 0o777))
    };
    assert_eq!([group(0)?, group(1)?], [(common, 0o660), (own, 0o660)]);
    for (setting, expected) in [
        (own.to_string(), own),
        (later.to_string(), later),
        (String::new(), common),
    ] {
        daemon.ask(&["add", "device2", &format!("socket-group={setting}")])?;
        assert_eq!(group(2)?, (expected, 0o660));
    }
    Ok(())
}
