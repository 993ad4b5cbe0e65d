//! A vCPU that changes WQEs, ring counters and page tables while the device reads them.

use std::mem::offset_of;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Result;
use pvrdma_driver::abi::command::Command;
use pvrdma_driver::abi::extension::word;
use pvrdma_driver::abi::{Access, PAGE_SIZE, RdmaOperands, SendHeader, Sge, Status};
use pvrdma_driver::{FULL_ACCESS, GuestRam, Placement, SendWr, pattern};

use crate::quotas::repetitive_mr;
use crate::{Scene, TRANSPORTS, connect_impatiently};

const PAGE: usize = PAGE_SIZE as usize;
const SLOT_SIZE: usize = 128;
const WRITES: usize = 32;
/// How often each outcome must have been seen.
const ENOUGH: usize = 100;

/// Keeps giving one of the `words` its bad value for a moment.
fn rewrite(ram: &GuestRam, words: &[(u64, u32)], seed: u64, done: &AtomicBool) {
    let mut random = fastrand::Rng::with_seed(seed);
    while !done.load(Relaxed) {
        let (address, bad) = words[random.usize(..words.len())];
        let word = ram.word(address).expect("it is in RAM");
        let good = word.swap(bad, Relaxed);
        // On a single core, this is the device's only chance to see it.
        if random.u8(..) == 0 {
            std::thread::yield_now();
        }
        let _ = word.compare_exchange(bad, good, Relaxed, Relaxed);
    }
}

#[test]
fn nothing_outside_the_granted_range_changes() -> Result<()> {
    for transport in TRANSPORTS {
        let mut scene = Scene::new(transport)?;
        let (culprit, victim) = (&mut scene.culprit, &mut scene.bystanders[0]);
        let buffer = victim.guest.alloc(3 * PAGE, Placement::Adjacent)?;
        let granted = PAGE..2 * PAGE;
        let open = victim
            .guest
            .register_range(victim.pd, &buffer, granted.clone(), FULL_ACCESS)?;
        // Another key for the same addresses, but other bytes.
        let (first, access) = (&buffer.pages()[..1], Access::REMOTE_READ);
        let closed =
            victim
                .guest
                .register_pages(victim.pd, first, open.address, PAGE_SIZE, access)?;
        let (source, from) = culprit.registered(2 * PAGE, Placement::Adjacent)?;
        let bytes = pattern(1, 2 * PAGE);
        culprit.guest.write(&source, 0, &bytes)?;
        let write = SendWr::write(from.sge(0, PAGE), open.remote(0));
        let mr = repetitive_mr(culprit, 512)?;
        let ram = culprit.guest.ram().clone();
        let table: u64 = ram.read(mr.pdir_dma)?;

        let (mut successes, mut errors) = (0, 0);
        for round in 0.. {
            if successes.min(errors) >= ENOUGH {
                break;
            }
            assert!(round < 10_000, "{successes} successes, {errors} errors");
            let qp = connect_impatiently(culprit, victim)?;
            let pages = culprit.guest.qp_pages(qp)?;
            let state = pages.physical(0);
            let mut words = vec![(state, 999), (state + word::SEND_HEAD, 999)];
            words.extend([(mr.pdir_dma, 0), (table + 800, 1), (table + 804, !0)]);
            let operands = offset_of!(SendHeader, operands);
            let fields = [
                (offset_of!(SendHeader, num_sge), u32::MAX),
                (operands, open.address as u32 - 1),
                (operands + offset_of!(RdmaOperands, rkey), closed.rkey),
                (
                    size_of::<SendHeader>() + offset_of!(Sge, length),
                    2 * PAGE as u32,
                ),
            ];
            for slot in (0..WRITES).map(|n| PAGE + n * SLOT_SIZE) {
                words.extend(fields.map(|(offset, bad)| (pages.physical(slot + offset), bad)));
            }

            let done = AtomicBool::new(false);
            std::thread::scope(|scope| {
                scope.spawn(|| rewrite(&ram, &words, round, &done));
                // Any of this may fail. The commands also give the device time for the writes.
                for _ in 0..4 {
                    let _ = culprit.guest.post_sends(qp, [write; WRITES / 4]);
                    if let Ok(handle) = culprit.guest.command::<u32>(Command::CREATE_MR, &mr) {
                        let _ = culprit.guest.command::<()>(Command::DESTROY_MR, &handle);
                    }
                }
                done.store(true, Relaxed);
            });
            culprit
                .guest
                .poll_each(culprit.cq, usize::MAX, |cqe| match cqe.status {
                    Status::SUCCESS => successes += 1,
                    _ => errors += 1,
                })?;
            culprit.guest.destroy_qp(qp)?;
        }
        let mut expected = vec![0; 3 * PAGE];
        expected[granted].copy_from_slice(&bytes[..PAGE]);
        assert!(victim.guest.read(&buffer, 0, 3 * PAGE)? == expected);
        scene.expect_all_work()?;
    }
    Ok(())
}
