//! The fast path and the general one give the same results.
//!
//! An empty SGE changes nothing about a request, but only the general path takes a list of two. So
//! each sequence runs twice, once with such SGEs.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use pvrdma_device::Tuning;
use pvrdma_driver::abi::{Access, Cqe, QpState, Sge};
use pvrdma_driver::{
    FULL_ACCESS, Layout, Mr, Node, Payload, Placement, Qp, RecvWr, Result, SendWr, pattern,
};
use pvrdma_testkit::world::World;

use crate::scene::MOMENT;

const SIZE: usize = 3 * 4096;

/// Some bytes of one of an end's regions. The last region has no rights, and a range may overrun.
#[derive(Clone, Copy, Debug)]
struct Place {
    region: usize,
    offset: usize,
    len: usize,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Receive(Place),
    Send {
        from: Place,
        has_immediate: bool,
        is_inline: bool,
        is_signalled: bool,
    },
    Write {
        from: Place,
        to: Place,
        is_signalled: bool,
    },
    Wait,
}

fn place(lengths: &'static [usize]) -> impl Strategy<Value = Place> {
    let region = prop_oneof![30 => Just(0), 30 => Just(1), 1 => Just(2)];
    let offset = prop_oneof![60 => 0..SIZE - 6000, 1 => SIZE - 64..SIZE];
    (region, offset, prop::sample::select(lengths)).prop_map(|(region, offset, len)| Place {
        region,
        offset,
        len,
    })
}

fn step() -> impl Strategy<Value = Step> {
    const MESSAGES: &[usize] = &[0, 1, 8, 64, 64, 1025, 5000];
    prop_oneof![
        3 => place(&[5000, 5000, 5000, 6000, 6000, 6000, 64]).prop_map(Step::Receive),
        3 => (place(MESSAGES), any::<[bool; 3]>()).prop_map(|(from, [has_immediate, is_inline, is_signalled])| {
            Step::Send { from, has_immediate, is_inline, is_signalled }
        }),
        3 => (place(MESSAGES), place(&[0]), any::<bool>())
            .prop_map(|(from, to, is_signalled)| Step::Write { from, to, is_signalled }),
        2 => Just(Step::Wait),
    ]
}

/// All that a guest can see, with the names that differ between runs left out.
#[derive(Debug, PartialEq)]
struct Outcome {
    completions: Vec<Cqe>,
    memory: Vec<Vec<u8>>,
    state: QpState,
    sequence_numbers: [u32; 2],
    counters: [u64; 4],
}

struct End {
    node: Node,
    qp: Qp,
    regions: Vec<(pvrdma_driver::Buffer, Mr)>,
}

impl End {
    fn new(mut node: Node, qp: Qp, seed: u64) -> Result<Self> {
        let kinds = [
            (Placement::Adjacent, FULL_ACCESS),
            (Placement::Scattered, FULL_ACCESS),
            (Placement::Adjacent, Access::empty()),
        ];
        let mut regions = Vec::new();
        for (placement, access) in kinds {
            let buffer = node.guest.alloc(SIZE, placement)?;
            node.guest
                .write(&buffer, 0, &pattern(seed + regions.len() as u64, SIZE))?;
            let mr = node.guest.register(node.pd, &buffer, access)?;
            regions.push((buffer, mr));
        }
        Ok(Self { node, qp, regions })
    }

    fn sge(&self, place: Place) -> Sge {
        self.regions[place.region].1.sge(place.offset, place.len)
    }

    fn outcome(mut self, world: &World, index: usize) -> Result<Outcome> {
        let (guest, mut completions) = (&mut self.node.guest, Vec::new());
        guest.poll_each(self.node.cq, 1000, |cqe| {
            completions.push(Cqe {
                qp_number: 0,
                src_qp: 0,
                ..cqe
            })
        })?;
        let (attributes, counters) = (
            guest.query_qp(self.qp)?,
            world.device(index).status().counters,
        );
        Ok(Outcome {
            completions,
            memory: (self
                .regions
                .iter()
                .map(|(buffer, _)| guest.read(buffer, 0, SIZE)))
            .collect::<Result<_>>()?,
            state: attributes.qp_state,
            sequence_numbers: [attributes.sq_psn, attributes.rq_psn],
            counters: [
                counters.messages_sent,
                counters.bytes_sent,
                counters.messages_received,
                counters.bytes_received,
            ],
        })
    }
}

fn run(steps: &[Step], sges: usize) -> Result<[Outcome; 2]> {
    let world = World::new(Layout::Stamped, Tuning::default());
    let (mut first, mut second) = (world.boot()?, world.boot()?);
    let (from, to) = first.pair_with(&mut second, |config| config.sges(2).inline(64))?;
    let (mut sender, mut receiver) = (End::new(first, from, 10)?, End::new(second, to, 20)?);
    for (id, &step) in (0..).zip(steps) {
        let list = |end: &End, place| [end.sge(place), Sge::default()];
        let (own, mut inline) = (&mut sender, Vec::new());
        match step {
            Step::Receive(place) => {
                let list = list(&receiver, place);
                receiver
                    .node
                    .guest
                    .post_recv(to, RecvWr::new(&list[..sges]).id(id))?;
            }
            Step::Send {
                from: place,
                has_immediate,
                is_inline,
                is_signalled,
            } => {
                let list = list(own, place);
                let mut payload = Payload::List(&list[..sges]);
                if is_inline && place.len <= 64 {
                    inline.extend(pattern(id, place.len));
                    payload = Payload::Inline(&inline);
                }
                let send = SendWr::send(payload).id(id).signalled(is_signalled);
                own.node.guest.post_send(
                    from,
                    if has_immediate {
                        send.with_immediate(7)
                    } else {
                        send
                    },
                )?;
            }
            Step::Write {
                from: place,
                to,
                is_signalled,
            } => {
                let (list, target) = (
                    list(own, place),
                    receiver.regions[to.region].1.remote(to.offset),
                );
                let write = SendWr::write(&list[..sges], target)
                    .id(id)
                    .signalled(is_signalled);
                own.node.guest.post_send(from, write)?;
            }
            Step::Wait => world.pass(MOMENT),
        }
    }
    world.pass(MOMENT);
    Ok([sender.outcome(&world, 0)?, receiver.outcome(&world, 1)?])
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn both_paths_agree(steps in prop::collection::vec(step(), 1..40)) {
        prop_assert!(run(&steps, 1)? == run(&steps, 2)?);
    }
}
