//! The conformance cases on the host's device, each with a daemon of its own.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use pvrdma_backend::verbs::{DirectPair, VENDOR_OF_RXE};
use pvrdma_conformance::adapter::Adapter;
use pvrdma_conformance::cases::{self, Case, DAEMON_ARGUMENT};
use pvrdma_conformance::end::End;
use pvrdma_conformance::endpoint::GuestEndpoint;
use pvrdma_conformance::witness::Witness;

use super::daemon::OwnDaemon;

const VENDOR_OF_BNXT_RE: u32 = 0x14e4;
const VENDOR_OF_IRDMA: u32 = 0x8086;

/// Those whose names have one of `texts`, or all if there is none.
pub fn choose(texts: &[String]) -> Result<Vec<Case>> {
    for text in texts {
        let exists = cases::all().any(|case| case.name.contains(text));
        ensure!(
            exists,
            "no case has {text:?} in its name; try a topic, such as transfers"
        );
    }
    let is_chosen = |case: &Case| texts.is_empty() || texts.iter().any(|it| case.name.contains(it));
    Ok(cases::all().filter(is_chosen).collect())
}

/// Prints each failure as it happens, and at the end what was skipped.
pub fn run(cases: Vec<Case>, device: &DirectPair, daemon_args: &[OsString]) -> Result<()> {
    let (limits, vendor) = (device.limits, device.vendor);
    let adapter = Adapter {
        queue_depth: limits.queue_depth,
        sges: limits.sges,
        inline_bytes: limits.inline_bytes,
        has_srqs: limits.srqs > 0,
        has_windows: limits.fast_pages > 0,
        has_open_qps: [VENDOR_OF_BNXT_RE, VENDOR_OF_IRDMA].contains(&vendor),
        reuses_qps: vendor != VENDOR_OF_IRDMA,
        is_rxe: vendor == VENDOR_OF_RXE,
    };
    let daemon_args = [daemon_args, &[DAEMON_ARGUMENT.into()]].concat();
    let (mut passed, mut failed, mut skipped) = (0, 0, BTreeMap::<_, usize>::new());
    println!("running {} conformance cases", cases.len());
    panic::set_hook(Box::new(|panic| println!("{panic}")));
    for case in cases {
        if let Some(reason) = adapter.objection_through_the_daemon(&case) {
            *skipped.entry(reason).or_default() += 1;
            continue;
        }
        let daemon = Arc::new(OwnDaemon::start(&daemon_args, case.device_options())?);
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| play(&case, &daemon, &adapter)));
        match outcome.unwrap_or_else(|_| Err(anyhow!("see above"))) {
            Ok(()) => passed += 1,
            Err(error) => {
                print!("FAILED {}: {error:#}\n{}", case.name, daemon.log());
                failed += 1;
            }
        }
    }
    for (reason, count) in &skipped {
        println!("{count:3} skipped: {reason}");
    }
    let skipped: usize = skipped.values().sum();
    println!("cases: {passed} passed, {skipped} skipped, {failed} failed");
    ensure!(
        failed == 0,
        "some cases have failed; paste this output into a bug report"
    );
    Ok(())
}

fn play(case: &Case, daemon: &Arc<OwnDaemon>, adapter: &Adapter) -> Result<()> {
    let open = |device| -> Result<End> {
        let node = daemon.boot(device, case.ram_size())?;
        let endpoint = GuestEndpoint::new(node, Some((daemon.clone(), device)));
        let mut end = End::new(Box::new(endpoint))?;
        end.on_rxe = adapter.is_rxe;
        Ok(end)
    };
    (case.run)(&mut open(0)?, &mut open(1)?)
}
