//! What the verbs backend needs of its host, and what it says where that is lacking.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::Signal;
use pvrdma_driver::abi::{PAGE_SIZE, Status};
use pvrdma_driver::link::{Link, MemoryChange, VhostUser};
use pvrdma_driver::{FULL_ACCESS, Node, Placement, QpConfig, SendWr, pattern, wait_for};
use pvrdma_testkit::{Daemon, expect_errno, send_between, verbs_args};
use vm_memory::{FileOffset, GuestAddress, GuestRegionMmap};

pub type Check = fn(&str) -> Result<()>;

pub const CHECKS: &[(&str, Check)] = &[
    ("too_little_locked_memory", too_little_locked_memory),
    ("too_few_mappings", too_few_mappings),
    (
        "queues_leave_mappings_to_spare",
        queues_leave_mappings_to_spare,
    ),
    ("ram_on_huge_pages", ram_on_huge_pages),
    ("bad_choices", bad_choices),
    ("devices_come_and_go", devices_come_and_go),
    (
        "devices_are_reloaded_and_last",
        devices_are_reloaded_and_last,
    ),
    ("peers_have_names", peers_have_names),
];

fn start(command: Command, device: &str) -> Result<(Daemon, Node)> {
    let args = verbs_args(device);
    let args: Vec<_> = args.iter().map(String::as_str).collect();
    let daemon = Daemon::launch(command, &[""], &args)?;
    let node = daemon.node(0)?;
    Ok((daemon, node))
}

/// Expects that `len` scattered bytes are refused with `advice`, and that fewer are not.
fn expect_refusal((daemon, mut node): (Daemon, Node), len: usize, advice: &str) -> Result<()> {
    expect_errno(node.registered(len, Placement::Scattered), libc::ENOMEM);
    let log = daemon.log();
    ensure!(log.contains(advice), "no word of {advice} in:\n{log}");
    node.registered(len / 16, Placement::Scattered)?;
    Ok(())
}

/// Ends in the name of a daemon that may lock 1 MiB.
pub fn with_little_locked_memory() -> Command {
    let mut command = Command::new("prlimit");
    command.args(["--memlock=1048576", "setpriv", "--bounding-set=-ipc_lock"]);
    command.arg(pvrdma_testkit::binary());
    command
}

fn too_little_locked_memory(device: &str) -> Result<()> {
    expect_refusal(
        start(with_little_locked_memory(), device)?,
        2 << 20,
        "RLIMIT_MEMLOCK",
    )
}

/// It changes a setting of the whole host for a moment, as only a lab guest should allow.
fn with_setting(file: &str, value: &str, check: impl FnOnce() -> Result<()>) -> Result<()> {
    let usual = fs::read(file)?;
    fs::write(file, value)?;
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(check));
    fs::write(file, usual)?;
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn with_1000_mappings(check: impl FnOnce() -> Result<()>) -> Result<()> {
    with_setting("/proc/sys/vm/max_map_count", "1000", check)
}

fn too_few_mappings(device: &str) -> Result<()> {
    let started = start(Command::new(pvrdma_testkit::binary()), device)?;
    with_1000_mappings(|| expect_refusal(started, 4 << 20, "vm.max_map_count"))
}

/// rxe maps each queue.
fn queues_leave_mappings_to_spare(device: &str) -> Result<()> {
    let (daemon, mut node) = start(Command::new(pvrdma_testkit::binary()), device)?;
    with_1000_mappings(|| {
        let config = QpConfig::rc(node.cq).depth(1);
        while node.guest.create_qp(node.pd, &config).is_ok() {}
        daemon.await_log("the limit of 1000 mappings")?;
        let mappings = fs::read_to_string(daemon.proc_path("maps"))?
            .lines()
            .count();
        assert!((400..600).contains(&mappings), "{mappings}");
        drop(node);
        daemon.node(0)?.guest.query_port()?;
        Ok(())
    })
}

pub const START: u64 = 1 << 40;
pub const HUGE: u64 = 2 << 20;

/// `check` gets three huge pages, as a file and as RAM to plug in at [`START`].
pub fn with_huge_pages(check: impl FnOnce(&File, &GuestRegionMmap) -> Result<()>) -> Result<()> {
    let pool = "/sys/kernel/mm/hugepages/hugepages-2048kB/nr_overcommit_hugepages";
    with_setting(pool, "3", || {
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_HUGETLB | MFdFlags::MFD_HUGE_2MB;
        let file = File::from(memfd_create("huge-ram", flags)?);
        file.set_len(3 * HUGE)?;
        let backing = Some(FileOffset::new(file.try_clone()?, 0));
        let region = GuestRegionMmap::from_range(GuestAddress(START), 3 * HUGE as usize, backing)?;
        check(&file, &region)
    })
}

/// Pages that meet at the edges of huge pages make one MR, and others cannot.
fn ram_on_huge_pages(device: &str) -> Result<()> {
    const LEN: usize = 2 * PAGE_SIZE as usize;
    with_huge_pages(|file, region| {
        let daemon = Daemon::start(2, &["--backend=verbs", "--ib-device", device])?;
        let (mut from, mut to) = (daemon.node(0)?, daemon.node(1)?);
        let link = to.guest.link::<VhostUser>().context("another link")?;
        link.change_memory(MemoryChange::Plugged(region))?;

        let mut register = |offsets: [u64; 2]| {
            let pages = offsets.map(|offset| START + offset);
            (to.guest).register_pages(to.pd, &pages, START, LEN as u64, FULL_ACCESS)
        };
        expect_errno(register([0, HUGE]), libc::EINVAL);
        daemon.await_log("scattered within the host's huge pages")?;
        let offsets = [3 * HUGE - PAGE_SIZE, HUGE];
        let target = register(offsets)?;

        let (qp, _) = from.pair_with(&mut to, |config| config)?;
        let (buffer, source) = from.registered(LEN, Placement::Adjacent)?;
        let bytes = pattern(1, LEN);
        from.guest.write(&buffer, 0, &bytes)?;
        let write = SendWr::write(source.sge(0, LEN), target.remote(0));
        from.guest.post_send(qp, write)?;
        assert_eq!(from.guest.wait_completion(from.cq)?.status, Status::SUCCESS);
        let mut arrived = vec![0; LEN];
        for (page, offset) in arrived.chunks_mut(LEN / 2).zip(offsets) {
            file.read_exact_at(page, offset)?;
        }
        assert!(arrived == bytes);
        Ok(())
    })
}

fn devices_are_reloaded_and_last(device: &str) -> Result<()> {
    let options = format!("backend = 'verbs'\nib-device = '{device}'\n");
    let mut daemon = Daemon::with_config(&options)?;
    daemon.ask(&["add", "device0"])?;
    let text = options + "[[device]]\nname = 'device1'\n";
    fs::write(
        daemon.file("a.toml"),
        text.clone() + "host-gid = '198.51.100.1'",
    )?;
    daemon.expect_refusal(&["reload"], "a.toml:5: ");
    fs::write(daemon.file("a.toml"), text)?;
    daemon.ask(&["reload"])?;
    send_between(&mut daemon.node(0)?, &mut daemon.node(1)?)?;
    daemon.restart(Signal::SIGKILL)?;
    send_between(&mut daemon.node(0)?, &mut daemon.node(1)?)
}

/// Two daemons of this host, of which the first is `localhost`.
fn peers_have_names(device: &str) -> Result<()> {
    let mut key = tempfile::NamedTempFile::new()?;
    key.write_all(&[0x5a; 32])?;
    let start = |own: &str| {
        let mut command = Command::new(pvrdma_testkit::binary());
        command
            .args(verbs_args(device))
            .arg("--peer-key")
            .arg(key.path());
        let args = ["--peer=localhost", "--peer=127.0.0.2", "--peer-listen", own];
        Daemon::launch(command, &[""], &args)
    };
    let await_metric = |daemon: &Daemon, line: &str| {
        wait_for("a peer's state", || {
            let metrics = daemon.ask(&["metrics"]).map_err(std::io::Error::other)?;
            let mut peers = metrics
                .lines()
                .filter_map(|it| it.strip_prefix("pvrdmad_peer_up"));
            Ok((peers.next() == Some(line) && peers.next().is_none()).then_some(()))
        })
    };
    let (mut first, second) = (start("127.0.0.1")?, start("127.0.0.2")?);
    await_metric(&first, r#"{peer="127.0.0.2:7820"} 1"#)?;
    await_metric(&second, r#"{peer="localhost:7820"} 1"#)?;
    let status = second.ask(&["status"])?;
    assert!(status.contains("localhost:7820  127.0.0.1 ") && status.ends_with(" linked\n"));
    assert!(first.process.stop(Signal::SIGTERM)?.success());
    Ok(await_metric(&second, r#"{peer="localhost:7820"} 0"#)?)
}

fn devices_come_and_go(device: &str) -> Result<()> {
    let args = verbs_args(device);
    let args: Vec<_> = args.iter().map(String::as_str).collect();
    pvrdma_testkit::changes::devices_come_and_go_beside_traffic(&args)
}

fn bad_choices(device: &str) -> Result<()> {
    let chosen = format!("--ib-device={device}");
    for (options, args, advice) in [
        ("", ["--ib-device=absent", "--ib-port=1"], device),
        ("", [&chosen, "--ib-port=9"], "--ib-port, counting from 1"),
        ("", [&chosen, "--ib-gid-index=200"], "no RoCE v2 GID at"),
        ("host-gid=198.18.9.9", [&chosen, "--ib-port=1"], "add that"),
    ] {
        let started = Daemon::with_devices(&[options], &["--backend=verbs", args[0], args[1]]);
        let complaint = started.err().map(|error| format!("{error:#}"));
        let complaint = complaint.unwrap_or_default();
        ensure!(complaint.contains(advice), "{args:?}: {complaint}");
    }
    Ok(())
}
