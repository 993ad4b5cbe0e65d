//! Saved state: crashes between any two stores, refusals, pauses, snapshots and the stored format.

mod crashes;
mod format;
mod pauses;
mod refusals;

use anyhow::Result;
use pvrdma_device::{Resumed, Tuning};
use pvrdma_driver::abi::{QpState, Status};
use pvrdma_driver::{Connection, Layout, Node};

use crate::scene::{MOMENT, Scene, completions};

/// Its QPs give up after half a second, as most programs' do.
fn scene() -> Result<Scene> {
    let mut scene = Scene::new(Layout::Stamped, Tuning::default())?;
    let ends = [(scene.peer.gid, scene.peer_qp), (scene.ours.gid, scene.qp)];
    let own = [
        (&mut scene.ours, scene.qp),
        (&mut scene.peer, scene.peer_qp),
    ];
    for ((node, qp), (gid, peer_qp)) in own.into_iter().zip(ends) {
        let connection = Connection {
            timeout: 14,
            ..Connection::to(gid, peer_qp.number)
        };
        node.guest.set_qp_state(qp, QpState::RESET)?;
        node.guest.connect_qp(qp, &connection)?;
    }
    Ok(scene)
}

/// The ids of the completions in the node's own CQ, all of which must be successes.
#[track_caller]
fn successes(node: &mut Node) -> Vec<u64> {
    let all = completions(node).expect("the CQ can be polled");
    assert!(
        all.iter().all(|cqe| cqe.status == Status::SUCCESS),
        "{all:?}"
    );
    all.iter().map(|cqe| cqe.wr_id).collect()
}

impl Scene {
    fn restart_both(&self) {
        self.world.pass(MOMENT);
        for index in 0..2 {
            let resumed = self.world.restart(index);
            assert!(matches!(resumed, Resumed::Restored), "{resumed:?}");
        }
    }
}
