//! Every way of copying, at any length and alignment, moves its bytes and no others.

use std::sync::LazyLock;

use anyhow::{Result, ensure};
use pvrdma_driver::pattern;
use pvrdma_ring::{CopyPlan, GuestRam, PinnableRam, Stores};
use vm_memory::{GuestAddress, GuestMemoryMmap};

use crate::input::Input;

/// Longer than the pieces that a plan cuts.
const SIZE: usize = 80 << 10;

static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| pattern(0, SIZE));

pub fn run(input: &mut Input<'_>) -> Result<()> {
    let ram = || GuestMemoryMmap::from_ranges(&[(GuestAddress(0), SIZE)]).map(GuestRam::new);
    let (source, target) = (ram()?, ram()?);
    source.write(0, &BYTES[..])?;
    let pins = [&source, &target].map(|ram| PinnableRam::new(ram.clone()));
    let mut plan = CopyPlan::default();
    plan.begin(&pins[0], &pins[1]);

    let (mut expected, mut to, mut total) = (vec![0; SIZE], input.below(128), 0);
    while to < SIZE && !input.is_empty() {
        let len = (1 + input.below(1 << 16) + input.pick(&[0, 0, 0, 1 << 16])) >> input.below(8);
        let len = len.clamp(1, SIZE - to);
        let from = input.below(SIZE - len + 1);
        let stores = input.pick(&[Stores::Cached, Stores::Streamed, Stores::LastByteLast]);
        let room = target.span_mut(to as u64, len as u64)?;
        plan.push(source.span(from as u64, len as u64)?, &room, stores);
        expected[to..][..len].copy_from_slice(&BYTES[from..][..len]);
        (to, total) = (to + len + input.below(4), total + len);
    }
    ensure!(plan.bytes() == total as u64);
    let shares = if plan.is_divisible() { 3 } else { 1 };
    (0..shares).rev().for_each(|it| plan.run_share(it, shares));
    plan.clear();

    let mut copied = vec![0; SIZE];
    target.span(0, SIZE as u64)?.read_payload(0, &mut copied)?;
    ensure!(copied == expected, "the copy differs");
    ensure!(!pins.iter().any(PinnableRam::is_pinned));
    Ok(())
}
