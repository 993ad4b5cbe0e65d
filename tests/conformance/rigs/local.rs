//! The local backend, which can run every case.

use super::spawned::{Spawned, VHOST_USER};

pub fn over_vhost_user(workers: usize) -> Spawned {
    Spawned {
        name: format!("vhost_user_local_{workers}"),
        daemon_args: vec![format!("--workers={workers}")],
        transports: [VHOST_USER; 2],
        objection: |_| None,
    }
}
