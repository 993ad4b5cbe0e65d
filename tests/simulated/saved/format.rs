//! Every release opens the state that earlier ones have left in their guests.
//!
//! `samples/N.txt` has the RAM of two guests under format N, as an address and 32 bytes a line. A
//! sample is never changed. `WRITE_SAMPLE=path` makes that of a new format.

use std::path::Path;

use anyhow::Result;
use pvrdma_device::{ObjectCounts, Resumed};
use pvrdma_driver::abi::command::{Command, Handle, MrKind};
use pvrdma_driver::abi::{
    Access, Cqe, CqeOpcode, GSI_QKEY, Gid, PAGE_SIZE, QpAttributes, QpState, QpType, Status,
};
use pvrdma_driver::{
    Connection, Context, FULL_ACCESS, GuestRam, Node, Placement, QpConfig, RecvWr, SendWr,
    datagram_transitions, pattern,
};
use pvrdma_testkit::dump;

use super::scene;
use crate::scene::{MOMENT, Scene};

/// Leaves a connection with some history, and with work that needs every kind of key. Returns the
/// addresses that a test of the sample needs: the peer's buffer, and our CQ's entries.
fn furnish(scene: &mut Scene) -> Result<[u64; 2]> {
    let Scene {
        world,
        ours,
        peer,
        qp,
        peer_qp,
    } = scene;
    let target = peer.guest.alloc(40 * 4096, Placement::Adjacent)?;
    let to = peer
        .guest
        .register(peer.pd, &target, FULL_ACCESS | Access::MW_BIND)?;
    let mut window = peer.guest.create_window(peer.pd, MrKind::WINDOW_1)?;
    let bind = window.aim_at(to, 64..128, Access::REMOTE_WRITE);
    peer.guest.post_send(*peer_qp, SendWr::bind(bind))?;
    peer.guest
        .post_recvs(*peer_qp, [RecvWr::new(to.sge(128, 64)); 2])?;
    let srq = peer.guest.create_srq(peer.pd, 4, 1)?;
    let member = peer
        .guest
        .create_qp(peer.pd, &QpConfig::ud(peer.cq).sharing(srq))?;
    peer.guest
        .apply(member, &datagram_transitions(QpType::UD, GSI_QKEY))?;
    peer.guest
        .attach_to_group(member, Gid::from(std::net::IpAddr::from([239, 0, 0, 1])))?;

    let (source, from) = ours.registered(4096, Placement::Adjacent)?;
    ours.guest.write(&source, 0, &pattern(1, 128))?;
    let add = SendWr::fetch_add(from.sge(1024, 8), to.remote(0), 21);
    ours.guest
        .post_sends(*qp, [add, SendWr::send(from.sge(0, 8))])?;
    let (pd, cq) = (
        ours.guest.create_pd(Context::KERNEL)?,
        ours.guest.create_cq(Context::KERNEL, 4)?,
    );
    let looped = ours.guest.create_qp(pd, &QpConfig::rc(cq))?;
    ours.guest
        .connect_qp(looped, &Connection::to(ours.gid, looped.number))?;
    let mut fast = ours.guest.create_fast_mr(pd, 1)?;
    let register = ours
        .guest
        .map_fast_mr(&mut fast, &source, 0..4096, FULL_ACCESS)?;
    ours.guest
        .post_send(looped, SendWr::fast_register(register))?;
    world.pass(MOMENT);

    peer.guest.pause()?;
    ours.guest.pause()?;
    let write = SendWr::write(from.sge(0, 64), window.remote(0));
    ours.guest.post_sends(
        *qp,
        [add.id(1), write.id(2), SendWr::send(from.sge(64, 64)).id(3)],
    )?;
    ours.guest
        .post_send(looped, SendWr::write(fast.mr.sge(0, 8), fast.mr.remote(8)))?;
    Ok([
        target.physical(0),
        ours.guest.cq_pages(ours.cq)?.physical(PAGE_SIZE as usize),
    ])
}

fn write_sample(path: &Path) -> Result<()> {
    let mut scene = scene()?;
    let [target, cqes] = furnish(&mut scene)?;
    let roots = [&scene.ours, &scene.peer].map(|node| node.guest.saved_pages()[0]);
    let mut text = format!("{:x} {:x} {target:x} {cqes:x}\n", roots[0], roots[1]);
    for node in [&mut scene.ours, &mut scene.peer] {
        text += "\n";
        for (start, bytes) in node.guest.memory().snapshot()? {
            text += &dump::to_lines(start, &bytes);
        }
    }
    Ok(std::fs::write(path, text)?)
}

fn load(node: &mut Node, lines: &str) -> Result<GuestRam> {
    for (start, bytes) in node.guest.memory().snapshot()? {
        node.guest
            .ram()
            .write(start, &vec![0_u8; bytes.len()][..])?;
    }
    for (address, bytes) in dump::from_lines(lines)? {
        node.guest.ram().write(address, &bytes[..])?;
    }
    Ok(node.guest.ram().clone())
}

#[test]
fn format_1_opens_and_its_connections_go_on() -> Result<()> {
    if let Some(path) = std::env::var_os("WRITE_SAMPLE") {
        write_sample(path.as_ref())?;
    }
    let parts = Vec::from_iter(include_str!("samples/1.txt").split("\n\n"));
    let addresses = parts[0]
        .split(' ')
        .map(|word| u64::from_str_radix(word, 16));
    let [our_root, peer_root, target, cqes] = addresses.collect::<Result<Vec<_>, _>>()?[..] else {
        panic!("the first line has four addresses");
    };
    let Scene {
        world,
        mut ours,
        mut peer,
        ..
    } = scene()?;
    let _ = [0, 1].map(|index| world.unplug(index));
    let (our_ram, peer_ram) = (load(&mut ours, parts[1])?, load(&mut peer, parts[2])?);
    for (index, root) in [(0, our_root), (1, peer_root)] {
        let resumed = world.replug(index, root);
        assert!(matches!(resumed, Resumed::Restored), "{resumed:?}");
    }
    let counts = |pds, cqs, srqs| ObjectCounts {
        contexts: 1,
        pds,
        mrs: 2,
        cqs,
        srqs,
        qps: 2,
    };
    assert_eq!(
        [0, 1].map(|index| world.device(index).status().objects),
        [counts(2, 2, 0), counts(1, 1, 1)]
    );
    world.pass(MOMENT);

    let opcodes = [CqeOpcode::FETCH_ADD, CqeOpcode::WRITE, CqeOpcode::SEND];
    for (id, opcode) in (1..).zip(opcodes) {
        let cqe: Cqe = our_ram.read(cqes + (1 + id) * size_of::<Cqe>() as u64)?;
        assert_eq!(
            (cqe.wr_id, cqe.opcode, cqe.status),
            (id, opcode, Status::SUCCESS)
        );
    }
    assert_eq!(peer_ram.read::<u64>(target)?, 42);
    assert_eq!(
        peer_ram.read::<[u8; 128]>(target + 64)?[..],
        pattern(1, 128)
    );
    // The QP that has used the fast MR.
    let looped: QpAttributes = ours.guest.command(
        Command::QUERY_QP,
        &Handle {
            handle: 2,
            reserved: 0,
        },
    )?;
    assert_eq!(
        (looped.qp_state, looped.sq_psn),
        (QpState::RTS, looped.rq_psn)
    );
    assert_eq!(world.device(0).status().counters.error_completions, 0);
    Ok(())
}
