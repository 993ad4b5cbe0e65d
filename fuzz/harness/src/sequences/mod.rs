//! Two guests that create, connect, post, ring, scribble, destroy, pause and reset in any order,
//! on one host or two, while their devices are restored from saved state.

mod actor;
mod work;

use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, Instant};

use anyhow::Result;
use pvrdma_backend::Pace;
use pvrdma_device::{Policy, StockDoorbell};
use pvrdma_driver::abi::{Access, GSI_QKEY, QpState, QpType};
use pvrdma_driver::{Connection, FULL_ACCESS, datagram_transitions, numbered_gid};
use pvrdma_ring::CopyPlan;

use self::actor::Actor;
use crate::input::Input;
use crate::stage::{MOMENT, Stage};

/// The most steps in one run.
const STEPS: usize = 200;

/// An inspection that never waits for a worker.
struct Unhurried(Instant);

impl Pace for Unhurried {
    fn now(&self) -> Instant {
        self.0
    }

    fn slice_ended(&mut self, _: Instant, _: bool) {}
}

pub fn run(bytes: &[u8]) -> Result<()> {
    let input = &mut Input(bytes);
    let stage = match input.one_in(4) {
        true => Stage::with_two_hosts(input)?,
        false => Stage::new(input, None)?,
    };
    play(input, stage)
}

pub(crate) fn play(input: &mut Input<'_>, stage: Stage) -> Result<()> {
    let mut first = Actor::boot(&stage, 1, input)?;
    let mut second = Actor::boot(&stage, 2, input)?;
    connect(input, &stage, &mut first, &mut second);
    let restores = input.one_in(2);
    for _ in 0..STEPS {
        if input.is_empty() {
            break;
        }
        match input.one_in(2) {
            false => step(input, &stage, &mut first, &mut second),
            true => step(input, &stage, &mut second, &mut first),
        };
        first.check()?;
        second.check()?;
        if restores && input.one_in(8) {
            first.restart(&stage)?;
            second.restart(&stage)?;
        }
    }
    stage.pass(MOMENT);
    first.check()?;
    second.check()?;
    stage.finish(2)
}

/// The device may refuse any step, and the guest may lack what it takes. Either gives `None`.
fn step(input: &mut Input<'_>, stage: &Stage, actor: &mut Actor, peer: &mut Actor) -> Option<()> {
    let (world, guest) = (&stage.world, &mut actor.node.guest);
    let device = world.device(actor.index);
    match input.below(62) {
        // A transport runs no command while the device is frozen.
        _ if actor.is_paused && input.one_in(2) => actor.resume()?,
        0..=3 => stage.pass(MOMENT),
        4 => stage.pass(Duration::from_millis(input.pick(&[1, 20, 300, 1100]))),
        // Small budgets leave messages half done.
        5..=7 => drop(device.run(world.now(), input.pick(&[1, 1500, 5000]))),
        55 | 56 => {
            let (budget, plan) = (input.pick(&[1 << 20, 5000]), &mut CopyPlan::default());
            device.run_and_plan(world.now(), budget, Some(input.pick(&[128, 4096])), plan);
            plan.run();
        }
        57 => drop(device.inspect(&mut Default::default(), &mut Unhurried(world.now()))),
        60 => {
            let hosts = &mut *stage.hosts.as_ref()?.borrow_mut();
            match input.one_in(2) {
                true => hosts.reset(),
                false => hosts.is_deaf[input.below(2)] ^= true,
            }
        }
        61 if input.one_in(4) => device.set_policy(any_policy(input)),
        _ if actor.is_paused => {}
        58 => guest.set_link(!input.one_in(2)).ok()?,
        59 => drop(device.prefault(|| false)),
        8..=17 | 44..=51 => work::post_send(input, stage, actor, peer)?,
        18..=22 | 40..=43 => work::post_receive(input, actor)?,
        23 | 24 => {
            let cq = input.pick_if_any(&actor.cqs)?;
            // Long enough for the watchdog, or not.
            for _ in 0..input.pick(&[1, 3]) {
                (0..8).try_for_each(|_| guest.poll(cq).ok().map(drop))?;
                stage.pass(input.pick(&[MOMENT, Duration::from_millis(1100)]));
            }
        }
        25 => guest
            .arm(input.pick_if_any(&actor.cqs)?, input.one_in(2))
            .ok()?,
        26..=28 => connect(input, stage, actor, peer)?,
        29 | 30 => actor.create(input)?,
        52..=54 => actor.change(input)?,
        31 => actor.destroy(input)?,
        32 | 33 => {
            use QpState as S;
            let state = input.pick(&[S::ERR, S::SQD, S::RTS, S::RESET, S::INIT]);
            let mut transition = pvrdma_driver::transition_to(state);
            input.spoil(&mut transition.mask);
            input.spoil(&mut transition.attributes);
            guest
                .modify_qp(input.pick_if_any(&actor.qps)?.0, &transition)
                .ok()?;
        }
        34 => guest
            .set_srq_limit(input.pick_if_any(&actor.srqs)?, input.below(4) as u32)
            .ok()?,
        35 => actor.scribble(input)?,
        36 => {
            use StockDoorbell::{Arm, EmptyPoll, Recv, Send, SrqRecv};
            let arm = Arm {
                solicited_only: input.one_in(2),
            };
            let doorbell = input.pick(&[Send, Recv, SrqRecv, arm, EmptyPoll]);
            device.ring_stock(
                input.below(3) as u32,
                doorbell,
                input.instead_of(2),
                world.now(),
            );
        }
        37 => {
            let (index, gid) = (input.below(2) as u32, numbered_gid(input.below(4)));
            match input.one_in(2) {
                true => guest.unbind_gid(index, gid).ok()?,
                false => guest.bind_gid(index, gid).ok()?,
            }
        }
        61 if input.one_in(4) => {
            for actor in [actor, peer].into_iter().filter(|actor| !actor.is_paused) {
                let ip = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, actor.index as u16);
                actor.node.gid = IpAddr::V6(ip).into();
                actor.node.guest.bind_gid(0, actor.node.gid).ok()?;
            }
        }
        38 if input.one_in(4) => actor.reset(input)?,
        38 => actor.pause()?,
        39 if actor.is_unplugged || input.one_in(4) => actor.unplug_or_plug(&device),
        _ => {}
    }
    Some(())
}

/// An operator's, which may forbid what the guest is doing.
fn any_policy(input: &mut Input<'_>) -> Policy {
    let nothing = || std::iter::empty().collect();
    let mut policy = Policy::default();
    match input.below(4) {
        0 => policy.reach = nothing(),
        1 => policy.addresses = nothing(),
        2 => policy.mac = Some([2; 6]),
        _ => {}
    }
    policy
}

/// Makes a QP in each guest, or one that leads to itself or to the bystander.
fn connect(
    input: &mut Input<'_>,
    stage: &Stage,
    actor: &mut Actor,
    peer: &mut Actor,
) -> Option<()> {
    use QpType as T;
    let kind = input.pick(&[T::RC, T::RC, T::RC, T::RC, T::UC, T::UD, T::GSI]);
    let ours = actor.create_qp(input, kind)?;
    let (own, bystander) = ((actor.node.gid, ours), (stage.bystander.gid, stage.qp));
    let bring_up =
        |input: &mut Input<'_>, actor: &mut Actor, qp, (gid, to): (_, pvrdma_driver::Qp)| {
            let mut transitions = match kind {
                T::RC => Connection {
                    access: input.pick(&[
                        FULL_ACCESS,
                        FULL_ACCESS,
                        FULL_ACCESS | Access::FLUSH_GLOBAL,
                        Default::default(),
                    ]),
                    timeout: input.pick(&[1, 0, 14]),
                    retry_count: input.pick(&[1, 7]),
                    rnr_retry: input.pick(&[7, 1, 0]),
                    ..Connection::to(gid, to.number)
                }
                .transitions(),
                T::UC => Connection::to(gid, to.number).unreliable_transitions(),
                _ => datagram_transitions(kind, GSI_QKEY),
            };
            input.rarely_spoil(&mut transitions[1].attributes);
            let steps = input.pick(&[3, 3, 3, 3, 3, 3, 3, 3, 2, 1]);
            actor.node.guest.apply(qp, &transitions[..steps]).ok()
        };
    match input.below(8) {
        6 => bring_up(input, actor, ours, own),
        7 => bring_up(input, actor, ours, bystander),
        _ if peer.is_paused => None,
        _ => {
            let theirs = peer.create_qp(input, kind)?;
            bring_up(input, peer, theirs, own);
            bring_up(input, actor, ours, (peer.node.gid, theirs))
        }
    }
}
