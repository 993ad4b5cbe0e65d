//! What the verbs backend adds to a message, on an adapter that takes no time.

use std::process::Command;

use anyhow::Result;
use pvrdma_testkit::method::{Cores, Figures};
use pvrdma_testkit::{Daemon, stand_in};

use crate::latency;
use crate::testbed::Pair;

pub const ROW: &str = "verbs_overhead_64b";
const FOLDER: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/instant-adapter");

pub fn latency(cores: Cores) -> Result<Figures> {
    stand_in::build("benches/native/instant_adapter.c", FOLDER.as_ref())?;
    let mut command = Command::new(pvrdma_testkit::binary());
    command.env("LD_LIBRARY_PATH", FOLDER);
    let launch = || Daemon::launch(command, &["", ""], &["--workers=1", "--backend=verbs"]);
    let daemon = cores.visit(&[cores.daemon], launch)?;
    let pair = Pair::on(&daemon, 0, 1)?;
    latency::gauge_beside_cache_line(cores, latency::gauge_of(daemon, pair)?)
}
