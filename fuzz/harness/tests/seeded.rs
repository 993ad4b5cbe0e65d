//! The targets that can share a process.

mod common;

use anyhow::Result;

use self::common::exercise;

macro_rules! targets {
    ($($name:ident: $seeds:expr,)*) => {$(
        #[test]
        fn $name() -> Result<()> {
            exercise(stringify!($name), pvrdmad_fuzz::$name::run, $seeds)
        }
    )*};
}

targets! {
    rings: 2000,
    commands: 300,
    sequences: 500,
    saved_state: 500,
    vfio_user: 300,
    vhost_user: 100,
    peer_frames: 300,
    peer_link: 30,
    control: 100,
    etcd: 200,
    files: 500,
}
