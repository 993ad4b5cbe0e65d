//! A guest that fills its virtqueues with loops, overlaps and addresses outside its RAM.

use anyhow::Result;
use pvrdma_driver::abi::PAGE_SIZE;
use pvrdma_driver::abi::extension::{COMMAND_QUEUE, WAKE_QUEUE};
use pvrdma_driver::link::VhostUser;
use pvrdma_driver::{Placement, wait_for};
use pvrdmad::config::Transport;

use crate::Scene;

const QUEUE_SIZE: u16 = 256;
const BATCH: u16 = 16;

#[test]
fn every_broken_chain_is_given_back() -> Result<()> {
    let mut scene = Scene::new(Transport::VhostUser)?;
    let mut random = fastrand::Rng::with_seed(1);
    let guest = &mut scene.culprit.guest;
    let (scratch, ram) = (
        guest.alloc(1 << 16, Placement::Adjacent)?.physical(0),
        guest.ram().clone(),
    );
    let link: &mut VhostUser = guest.link().expect("the guest is on vhost-user");
    for queue in [COMMAND_QUEUE, WAKE_QUEUE] {
        let (descriptors, kick) = link.virtqueue(queue)?;
        let (available, used) = (descriptors + PAGE_SIZE, descriptors + 2 * PAGE_SIZE);
        let index_of = |ring| ram.read::<[u16; 2]>(ring).map(|[_flags, index]| index);
        for _ in 0..100 {
            for id in 0..u64::from(QUEUE_SIZE) {
                let addresses = [scratch, scratch + 3, scratch + 64, 0, u64::MAX - 1];
                let len = [0, 1, 8, 16, 184, 4096, u32::MAX][random.usize(..7)];
                // Any of "next", "write" and "indirect".
                let link = random.u32(..8) | u32::from(random.u16(..QUEUE_SIZE + 8)) << 16;
                ram.write(descriptors + 16 * id, &addresses[random.usize(..5)])?;
                ram.write(descriptors + 16 * id + 8, &[len, link])?;
                ram.write(available + 4 + 2 * id, &random.u16(..QUEUE_SIZE))?;
                ram.write(scratch + 4 * id, &random.u32(..24))?;
            }
            let end = index_of(available)? + BATCH;
            ram.write(available + 2, &end)?;
            kick.write(1)?;
            wait_for("the buffers", || Ok((index_of(used)? == end).then_some(())))?;
        }
        // No such descriptor, and then more buffers than the queue can hold.
        ram.write(available + 4, &[u16::MAX; QUEUE_SIZE as usize])?;
        for step in [BATCH, 2 * QUEUE_SIZE] {
            ram.write(available + 2, &(index_of(available)? + step))?;
            kick.write(1)?;
        }
    }
    scene.expect_bystanders_work()?;
    scene.culprit.guest.reset()?;
    scene.culprit.reopen()?;
    scene.expect_all_work()
}
