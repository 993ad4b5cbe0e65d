//! Whatever takes memory from the device takes it at once, even in the middle of a peer's write.

use anyhow::Result;
use nix::sys::signal::Signal;
use pvrdma_driver::abi::{Cqe, QpState, Status};
use pvrdma_driver::{
    Buffer, Connection, FULL_ACCESS, Mr, Node, Placement, Qp, QpConfig, Region, SendWr, wait_for,
};
use pvrdma_testkit::{Daemon, Objects};

use crate::host::{self, AtRest, scaled};

const POISON: u8 = 0xdb;
const WRITTEN: u8 = 0x11;

/// A writer that has far more under way than the device moves during one command.
struct Barrage {
    writer: Node,
    victim: Node,
    victim_qp: Qp,
    region: Region,
    target: Buffer,
    mr: Mr,
    writes: u64,
    at_rest: AtRest,
    daemon: Daemon,
}

impl Barrage {
    /// The writer gives a silent peer two tries of 4 µs × 2^`timeout`.
    fn start(timeout: u8) -> Result<Self> {
        let (size, writes) = scaled((8 << 20, 2048), (256 << 10, 256));
        let daemon = host::daemon(4, 2)?;
        let at_rest = AtRest::of(&daemon)?;
        let (mut writer, mut victim) = (daemon.node(0)?, daemon.node(1)?);
        let create = |node: &mut Node| {
            node.guest
                .create_qp(node.pd, &QpConfig::rc(node.cq).depth(writes))
        };
        let (qp, victim_qp) = (create(&mut writer)?, create(&mut victim)?);
        let outward = Connection {
            timeout,
            retry_count: 1,
            ..Connection::to(victim.gid, victim_qp.number)
        };
        writer.guest.connect_qp(qp, &outward)?;
        victim
            .guest
            .connect_qp(victim_qp, &Connection::to(writer.gid, qp.number))?;

        let (source, from) = writer.registered(size, Placement::Adjacent)?;
        writer.guest.write(&source, 0, &vec![WRITTEN; size])?;
        let region = victim.guest.plug(size as u64)?;
        let target = victim
            .guest
            .memory()
            .alloc_in(region, size, Placement::Adjacent)?;
        let mr = victim.guest.register(victim.pd, &target, FULL_ACCESS)?;
        let write = |id| SendWr::write(from.sge(0, size), mr.remote(0)).id(id);
        writer.guest.post_sends(qp, (0..writes.into()).map(write))?;
        victim.guest.wait_until("the first write", |guest| {
            Ok((guest.read(&target, 0, 1)? == [WRITTEN]).then_some(()))
        })?;
        Ok(Self {
            writer,
            victim,
            victim_qp,
            region,
            target,
            mr,
            writes: writes.into(),
            at_rest,
            daemon,
        })
    }

    /// The statuses of all writes, each run of one status once.
    fn outcome(&mut self) -> Result<Vec<Status>> {
        let mut statuses = Vec::new();
        for id in 0..self.writes {
            let Cqe { wr_id, status, .. } = self.writer.guest.wait_completion(self.writer.cq)?;
            assert_eq!(wr_id, id);
            let repeats = matches!(status, Status::SUCCESS | Status::FLUSHED);
            if !repeats || statuses.last() != Some(&status) {
                statuses.push(status);
            }
        }
        Ok(statuses)
    }

    fn assert_cut_off(&mut self, errors: &[Status]) -> Result<()> {
        let outcome = self.outcome()?;
        let failure = outcome.strip_prefix(&[Status::SUCCESS]).unwrap_or(&outcome);
        assert!(
            matches!(failure, [error, Status::FLUSHED] if errors.contains(error)),
            "{outcome:?}"
        );
        Ok(())
    }
}

/// After `revoke` returns, the pages are poisoned, and must still be when the writer has given up.
fn revoked(
    errors: &[Status],
    revoke: impl FnOnce(&mut Barrage) -> pvrdma_driver::Result<()>,
) -> Result<()> {
    let mut barrage = Barrage::start(scaled(14, 19))?;
    let ram = barrage.victim.guest.ram().clone();
    revoke(&mut barrage)?;
    let mut bytes = vec![POISON; barrage.target.len()];
    barrage.target.write(&ram, 0, &bytes)?;
    barrage.assert_cut_off(errors)?;
    barrage.target.read(&ram, 0, &mut bytes)?;
    assert!(
        bytes == vec![POISON; bytes.len()],
        "a write landed afterwards"
    );
    drop((barrage.writer, barrage.victim));
    barrage.at_rest.assert_restored(&barrage.daemon);
    Ok(())
}

const REFUSED: &[Status] = &[Status::REMOTE_ACCESS];
const UNANSWERED: &[Status] = &[Status::RETRIES_EXCEEDED];
/// Which comes first depends on the order in which a host device lets go.
const EITHER: &[Status] = &[Status::REMOTE_ACCESS, Status::RETRIES_EXCEEDED];

#[test]
fn deregistering_ends_a_write() -> Result<()> {
    revoked(REFUSED, |b| b.victim.guest.deregister(b.mr))
}

#[test]
fn destroying_the_qp_ends_a_write() -> Result<()> {
    revoked(UNANSWERED, |b| b.victim.guest.destroy_qp(b.victim_qp))
}

#[test]
fn resetting_the_qp_ends_a_write() -> Result<()> {
    revoked(UNANSWERED, |b| {
        b.victim.guest.set_qp_state(b.victim_qp, QpState::RESET)
    })
}

#[test]
fn the_death_of_the_process_ends_a_write() -> Result<()> {
    revoked(UNANSWERED, |b| {
        b.victim.guest.destroy_context(b.victim.context)
    })
}

#[test]
fn unloading_the_driver_ends_a_write() -> Result<()> {
    revoked(UNANSWERED, |b| b.victim.guest.unload_driver())
}

#[test]
fn resetting_the_machine_ends_a_write() -> Result<()> {
    revoked(UNANSWERED, |b| b.victim.guest.reset_machine())
}

#[test]
fn the_exit_of_the_vmm_ends_a_write() -> Result<()> {
    revoked(UNANSWERED, |b| {
        host::hang_up(&mut b.victim).expect("the socket shuts down");
        wait_for("the VMM's objects to be freed", || {
            let objects = b.daemon.status(1).expect("a status").objects;
            Ok((objects == Objects::default()).then_some(()))
        })
    })
}

#[test]
fn the_daemon_shuts_down_in_the_middle_of_a_write() -> Result<()> {
    let mut barrage = Barrage::start(20)?;
    assert!(barrage.daemon.process.stop(Signal::SIGTERM)?.success());
    Ok(())
}

#[test]
fn unplugging_the_memory_ends_a_write() -> Result<()> {
    revoked(scaled(REFUSED, EITHER), |b| {
        b.victim.guest.unplug(b.region).map(drop)
    })
}

#[test]
fn a_five_second_pause_under_load_touches_only_its_peers() -> Result<()> {
    // Two tries of four seconds outlast the pause.
    let mut barrage = Barrage::start(20)?;
    let (mut a, mut b) = (barrage.daemon.node(2)?, barrage.daemon.node(3)?);
    let (qp, _) = a.pair_with(&mut b, |config| config)?;
    let (from, into) = (
        a.registered(64, Placement::Adjacent)?.1,
        b.registered(64, Placement::Adjacent)?.1,
    );

    barrage.victim.guest.pause()?;
    let poison = vec![POISON; barrage.target.len()];
    barrage.victim.guest.write(&barrage.target, 0, &poison)?;
    for _ in 0..50 {
        a.guest
            .post_send(qp, SendWr::write(from.sge(0, 64), into.remote(0)))?;
        assert_eq!(a.guest.wait_completion(a.cq)?.status, Status::SUCCESS);
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    assert!(
        barrage
            .victim
            .guest
            .read(&barrage.target, 0, poison.len())?
            == poison
    );
    barrage.victim.guest.resume()?;

    if pvrdma_testkit::ib_device().is_some() {
        return barrage.assert_cut_off(UNANSWERED);
    }
    assert_eq!(barrage.outcome()?, [Status::SUCCESS]);
    assert!(
        barrage
            .victim
            .guest
            .read(&barrage.target, 0, poison.len())?
            == vec![WRITTEN; poison.len()]
    );
    Ok(())
}
