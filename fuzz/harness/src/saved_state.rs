//! Saved state that a guest has changed, or a damaged export, which a device restores and runs.

use std::time::Duration;

use anyhow::{Result, ensure};
use pvrdma_device::{Policy, Quotas, Resumed, Tuning};
use pvrdma_driver::abi::command::MrKind;
use pvrdma_driver::abi::{Access, GSI_QKEY, Gid, QpType};
use pvrdma_driver::{
    Connection, Context, FULL_ACCESS, Layout, Node, Placement, QpConfig, RecvWr, SendWr,
    datagram_transitions,
};
use pvrdma_testkit::world::World;

use crate::input::Input;
use crate::stage::{MOMENT, PAGE, Stage, expect_empty};

const MOST_QPS: usize = 4;

pub fn run(bytes: &[u8]) -> Result<()> {
    let input = &mut Input(bytes);
    let layout = input.pick(&[
        Layout::Stamped,
        Layout::Stamped,
        Layout::Stamped,
        Layout::Stock,
    ]);
    let world = World::cheap(layout, Tuning::default(), None);
    let stage = Stage::around(world.boot()?, world.clone())?;
    let mut node = world.boot()?;
    let device = world.device(1);
    let quotas = Quotas {
        qps: Some(MOST_QPS),
        ..Quotas::default()
    };
    device.set_policy(Policy {
        quotas,
        ..Policy::default()
    });
    furnish(&mut node, &stage)?;
    let is_restored = match layout {
        Layout::Stamped => crash_and_spoil(input, &world, &node)?,
        Layout::Stock => {
            device.run(world.now(), input.pick(&[1 << 20, 1]));
            let spoil = |state: &mut [u8]| {
                for _ in 0..input.below(6) {
                    let words = input.pick(&[16, 84, 256]);
                    let start = 1024 * input.below(state.len() / 1024);
                    input.spoil_one(&mut state[start..][..4 * words]);
                }
            };
            world.hand_over(1, spoil).is_ok()
        }
    };
    if !is_restored {
        expect_empty(&device)?;
    }
    ensure!(
        device.status().objects.qps <= MOST_QPS,
        "a quota is exceeded"
    );
    for pause in [MOMENT, Duration::from_millis(20)] {
        world.pass(pause);
        // It may have been given anything, and so may be refused anything.
        let _ = node.guest.create_pd(node.context);
        let _ = node.guest.destroy_context(node.context);
    }
    stage.finish(1)
}

/// Returns whether the device has taken the state.
fn crash_and_spoil(input: &mut Input<'_>, world: &World, node: &Node) -> Result<bool> {
    // With luck, in the middle of a journal's entry or of a message.
    world.crash_after(input.below(100) as u32);
    world.device(1).run(world.now(), input.pick(&[1 << 20, 1]));
    let roots = world.kill();

    let (pages, ram) = (node.guest.saved_pages().to_vec(), node.guest.ram().clone());
    for _ in 0..=input.below(6) {
        let record =
            |input: &mut Input<'_>| pages[2 + input.below(5)] + 1024 * input.below(4) as u64;
        let address = match input.below(10) {
            0 => pages[0] + 4 * input.below(52) as u64,
            1 => pages[0] + input.pick(&[512, 1024]) + 4 * input.below(8) as u64,
            2 => pages[1] + 4 * input.below(28) as u64,
            3 => {
                let copy: [u64; 128] = ram.read(record(input))?;
                let to = record(input);
                ram.write(to, &copy)?;
                to + input.pick(&[4, 8])
            }
            4 => record(input) + 4 * input.below(256) as u64,
            5 | 6 => record(input) + 4 * input.below(16) as u64,
            _ => record(input) + 4 * input.below(84) as u64,
        };
        ram.write(address, &input.instead_of(ram.read(address)?))?;
    }
    world.replug(0, roots[0]);
    Ok(!matches!(world.replug(1, roots[1]), Resumed::Lost(_)))
}

/// Makes an object of each kind, and posts work of each kind.
fn furnish(node: &mut Node, stage: &Stage) -> Result<()> {
    let Node {
        guest, pd, cq, gid, ..
    } = node;
    let (pd, cq) = (*pd, *cq);
    let buffer = guest.alloc(32 * PAGE, Placement::Scattered)?;
    let has_windows = guest.device().layout == Layout::Stamped;
    let mut access = FULL_ACCESS;
    access.set(Access::MW_BIND, has_windows);
    let mr = guest.register(pd, &buffer, access)?;
    let srq = guest.create_srq(pd, 4, 2)?;
    guest.post_srq_recvs(srq, [RecvWr::new(mr.sge(0, 16 * PAGE)); 3])?;
    let looped = guest.create_qp(pd, &QpConfig::rc(cq).depth(8).sharing(srq))?;
    guest.connect_qp(looped, &Connection::to(*gid, looped.number))?;
    let intruder = guest.create_qp(pd, &QpConfig::rc(cq).depth(1))?;
    guest.connect_qp(
        intruder,
        &Connection::to(stage.bystander.gid, stage.qp.number),
    )?;
    let member = guest.create_qp(pd, &QpConfig::ud(cq).depth(1))?;
    guest.apply(member, &datagram_transitions(QpType::UD, GSI_QKEY))?;
    let (kernel_pd, kernel_cq) = (
        guest.create_pd(Context::KERNEL)?,
        guest.create_cq(Context::KERNEL, 4)?,
    );
    let kernel = guest.create_qp(kernel_pd, &QpConfig::rc(kernel_cq).depth(2))?;
    guest.connect_qp(kernel, &Connection::to(*gid, kernel.number))?;
    let mut fast = guest.create_fast_mr(kernel_pd, 2)?;
    let register = guest.map_fast_mr(&mut fast, &buffer, 0..PAGE, FULL_ACCESS)?;

    guest.post_send(kernel, SendWr::fast_register(register))?;
    guest.post_send(intruder, SendWr::write(mr.sge(0, 8), stage.mr.remote(0)))?;
    let mut target = mr.remote(0);
    if has_windows {
        guest.attach_to_group(member, Gid::from(std::net::IpAddr::from([239, 0, 0, 1])))?;
        let mut window = guest.create_window(pd, MrKind::WINDOW_2)?;
        let bind = window.aim_at(mr, 0..64, Access::REMOTE_WRITE);
        guest.post_send(looped, SendWr::bind(bind))?;
        target = window.remote(0);
    }
    let sends = [
        SendWr::fetch_add(mr.sge(8, 8), mr.remote(0), 1),
        SendWr::send(mr.sge(16 * PAGE, 12 * PAGE)),
        SendWr::write(mr.sge(64, 8), target),
        SendWr::send(mr.sge(0, 8)),
    ];
    Ok(guest.post_sends(looped, sends)?)
}
