//! The rigs of one host with an RDMA device: the verbs backend, and the bare device.

use std::process::Command;
use std::sync::Arc;

use anyhow::Result;
use libtest_mimic::Failed;
use pvrdma_testkit::endpoint::Endpoint;
use pvrdma_testkit::native::NativeEndpoint;
use pvrdma_testkit::verbs_args;

use super::Rig;
use super::spawned::{Spawned, VHOST_USER};
use super::tcp::Apart;
use crate::cases::{self, Case, Need, host_device};
use crate::host;

pub struct OneHost(Spawned);

pub fn on_one_host(device: &str) -> OneHost {
    OneHost(Spawned {
        name: "verbs".into(),
        daemon_args: verbs_args(device),
        transports: [VHOST_USER; 2],
        objection,
    })
}

impl Rig for OneHost {
    fn name(&self) -> String {
        self.0.name()
    }

    fn cases(&self) -> Vec<Case> {
        let own = cases::of_topic("host_device", host_device::CASES);
        cases::all().chain(own).collect()
    }

    fn objection(&self, case: &Case) -> Option<String> {
        self.0.objection(case)
    }

    fn endpoints(&self, case: &Case) -> Result<[Box<dyn Endpoint>; 2]> {
        self.0.endpoints(case)
    }
}

/// The rig that takes the place of all others, if the environment asks for one.
pub fn variant(device: &str) -> Option<Arc<dyn Rig>> {
    if std::env::var_os("CONFORMANCE_AUTO").is_some() {
        let apart = Spawned {
            daemon_args: vec![format!("--ib-device={device}")],
            objection: objection_by_default,
            ..on_one_host(device).0
        };
        return Some(Arc::new(Apart("auto", apart)));
    }
    // The layer is preloaded into every program.
    let objection: fn(&Case) -> _ = match std::env::var("ADAPTER").ok()?.as_str() {
        "bnxt_re" => |case| match case.needs.contains(&Need::FastRegistration) {
            true => Some("it has no fast registration"),
            false => objection(case).or_else(|| listed(case, AS_BNXT_RE)),
        },
        "irdma" => |case| objection(case).or_else(|| listed(case, AS_IRDMA)),
        _ => |case| objection(case).or_else(|| listed(case, AS_MLX5)),
    };
    Some(Arc::new(OneHost(Spawned {
        objection,
        ..on_one_host(device).0
    })))
}

fn objection_by_default(case: &Case) -> Option<&'static str> {
    // These take no adapter, and the rest of the newer verbs are not offered.
    let topics = ["resizing::", "unreliable::", "multicast::"];
    let is_offered = topics.iter().any(|topic| case.name.starts_with(topic));
    (objection(case).filter(|_| !is_offered)).or_else(|| listed(case, BETWEEN_ADAPTERS))
}

pub fn selftest(device: &str) -> Result<(), Failed> {
    let mut command = Command::new(pvrdma_testkit::binary());
    let output = command.arg("selftest").args(verbs_args(device)).output()?;
    let report = String::from_utf8_lossy(&output.stdout);
    let parts = ["firmware", "every byte arrived", "times the bandwidth"];
    match output.status.success() && parts.iter().all(|part| report.contains(part)) {
        true => Ok(()),
        false => Err(format!("{report}{}", String::from_utf8_lossy(&output.stderr)).into()),
    }
}

/// Why the verbs backend cannot run `case`.
pub fn objection(case: &Case) -> Option<&'static str> {
    objection_of_the_host(case).or_else(|| listed(case, OF_THE_BACKEND))
}

fn objection_of_the_host(case: &Case) -> Option<&'static str> {
    let unmet = case.needs.iter().find_map(|need| match need {
        Need::LocalOrdering => Some("only the local backend promises this order"),
        Need::AllVerbs => Some("the verbs backend offers none of these verbs"),
        Need::Freeze => Some("host QPs cannot be frozen"),
        _ => None,
    });
    unmet.or_else(|| on_rxe(case, THROUGH_THE_DAEMON))
}

/// Cases or topics in which a device is unlike most, and how. `docs/verbs-backend.md` has rxe's.
type Deviations = &'static [(&'static str, &'static str)];

/// Those of the backend itself, on any device. `docs/verbs-backend.md` has them too.
#[rustfmt::skip]
const OF_THE_BACKEND: Deviations = &[
    ("solicited_only_ignores_other_messages", "the host does not say which were solicited"),
    ("region_of_one_gibibyte", "its scattered pages are more than the usual vm.max_map_count"),
    ("largest_region_may_start_anywhere", "its scattered pages are more than the usual vm.max_map_count"),
    ("misaligned_atomic", "the daemon refuses it, so the responder notices nothing"),
];

/// Those of rxe that guests see too.
#[rustfmt::skip]
const THROUGH_THE_DAEMON: Deviations = &[
    ("rtr_receives_and_reports_establishment", "rxe does not report establishment"),
    ("keys_are_checked_in_the_pd_of_the_srq", "rxe checks an SRQ's keys in the PD of the QP"),
];

#[rustfmt::skip]
const BETWEEN_ADAPTERS: Deviations = &[
    ("peer_qp_is_connected_elsewhere", "RoCE does not say which QP of a host has sent a packet"),
];

const SHALLOW: &str = "its queues are not so deep";
const FEW_SGES: &str = "it takes fewer SGEs";
const LITTLE_INLINE: &str = "it takes less inline data";
const OPEN_QPS: &str = "its QPs always allow reads and writes";
const NO_SRQS: &str = "it has no SRQs";
const NO_RESET: &str = "its QPs cannot be used again after RESET";

const AS_MLX5: Deviations = &[
    ("device_describes_itself", SHALLOW),
    ("queues_16384_deep", SHALLOW),
    ("qp1_loses_none_of_a_burst", SHALLOW),
];

const AS_BNXT_RE: Deviations = &[
    ("device_describes_itself", FEW_SGES),
    ("sixteen_sges", FEW_SGES),
    ("inline_data", LITTLE_INLINE),
    ("qp_lacks_the_right", OPEN_QPS),
];

const AS_IRDMA: Deviations = &[
    ("device_describes_itself", FEW_SGES),
    ("sixteen_sges", FEW_SGES),
    ("inline_data", LITTLE_INLINE),
    ("qp_lacks_the_right", OPEN_QPS),
    ("shared_receives", NO_SRQS),
    ("older_driver_meets_the_device_that_it_knows", NO_SRQS),
    ("bad_queues_change_nothing", NO_SRQS),
    ("processes_cannot_share_objects", NO_SRQS),
    ("destroying_a_context_takes_its_objects_along", NO_SRQS),
    ("srq_keeps_its_depth_as_qps_come_and_go", NO_SRQS),
    ("reset_discards_work_in_silence", NO_RESET),
    ("qp_is_reusable_after_an_error", NO_RESET),
    ("every_state_leads_to_error_and_reset", NO_RESET),
    ("old_connection_does_not_reach_a_new_one", NO_RESET),
];

/// Those of rxe that the daemon makes up for.
#[rustfmt::skip]
const ON_THE_BARE_DEVICE: Deviations = &[
    ("bad_local_key_or_range", "rxe can report the failed request as flushed"),
    ("misaligned_atomic", "rxe's provider refuses to post it"),
    ("posts_in_error_are_flushed", "rxe does not flush a receive that is posted in ERR"),
    ("drained_queue_holds_sends_but_receives", "rxe does not resume sending after SQD"),
    ("solicited_only_wakes_on_an_error", "rxe does not count an error as solicited"),
    ("privileged_qkey_stands_for_the_senders_own", "rxe sends such a Q_Key as it is"),
    ("failed_send_stops_only_the_send_queue", "rxe can report the failed send as flushed"),
    ("datagram_that_is_too_long_costs_only_its_receive", "rxe does not complete such a receive"),
    ("longer_than_the_mtu", "rxe drops the datagram and reports success"),
];

fn on_rxe(case: &Case, deviations: Deviations) -> Option<&'static str> {
    listed(case, deviations).filter(|_| host::has_rxe())
}

fn listed(case: &Case, deviations: Deviations) -> Option<&'static str> {
    let (topic, name) = case.name.split_once("::")?;
    let found = (deviations.iter()).find(|(listed, _)| [topic, name].contains(listed));
    found.map(|&(_, how)| how)
}

/// No daemon: a check of the suite itself.
pub struct Bare(pub String);

impl Rig for Bare {
    fn name(&self) -> String {
        "bare".into()
    }

    fn objection(&self, case: &Case) -> Option<String> {
        bare_objection(case).map(String::from)
    }

    fn endpoints(&self, _: &Case) -> Result<[Box<dyn Endpoint>; 2]> {
        let open = || NativeEndpoint::open(&self.0);
        Ok([Box::new(open()?), Box::new(open()?)])
    }
}

/// Why `case` cannot run with an end directly on the host's device.
pub fn bare_objection(case: &Case) -> Option<&'static str> {
    let needs_device = case.needs.contains(&Need::Device);
    let objection_to_bare = needs_device.then_some("it needs guests of our device");
    objection_to_bare
        .or_else(|| objection_of_the_host(case))
        .or_else(|| on_rxe(case, ON_THE_BARE_DEVICE))
}
