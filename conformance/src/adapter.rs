//! Which cases cannot hold on a host's RDMA device, and why.

use crate::cases::{Case, Need};

/// How a device differs from what the cases expect.
#[derive(Clone, Copy, Debug)]
pub struct Adapter {
    pub queue_depth: u32,
    pub sges: u32,
    pub inline_bytes: u32,
    pub has_srqs: bool,
    pub has_windows: bool,
    /// Its QPs always allow remote reads and writes.
    pub has_open_qps: bool,
    /// A QP can be used again after RESET.
    pub reuses_qps: bool,
    pub is_rxe: bool,
}

impl Adapter {
    /// One that lacks nothing.
    pub const AMPLE: Self = Self {
        queue_depth: 16384,
        sges: 16,
        inline_bytes: 128,
        has_srqs: true,
        has_windows: true,
        has_open_qps: false,
        reuses_qps: true,
        is_rxe: false,
    };

    /// For two guests of the verbs backend.
    pub fn objection_through_the_daemon(&self, case: &Case) -> Option<&'static str> {
        (self.objection(case)).or_else(|| listed(case, OF_THE_BACKEND))
    }

    /// For an end that is directly on the device.
    pub fn objection_when_bare(&self, case: &Case) -> Option<&'static str> {
        let needs_device = case.needs.contains(&Need::Device);
        (needs_device.then_some("it needs guests of our device"))
            .or_else(|| self.objection(case))
            .or_else(|| listed(case, ON_THE_BARE_DEVICE).filter(|_| self.is_rxe))
    }

    fn objection(&self, case: &Case) -> Option<&'static str> {
        let unmet = case.needs.iter().find_map(|need| match need {
            Need::LocalOrdering => Some("only the local backend promises this order"),
            Need::AllVerbs => Some("the verbs backend offers none of these verbs"),
            Need::Freeze => Some("host QPs cannot be frozen"),
            Need::FastRegistration if !self.has_windows => Some("it has no fast registration"),
            _ => None,
        });
        let ample = Self::AMPLE;
        #[rustfmt::skip]
        let lacks: [(bool, &[&str], _); _] = [
            (self.queue_depth < ample.queue_depth, DEEP_QUEUES, "its queues are not so deep"),
            (self.sges < ample.sges, MANY_SGES, "it takes fewer SGEs"),
            (self.inline_bytes < ample.inline_bytes, &["inline_data"], "it takes less inline data"),
            (!self.has_srqs, SRQS, "it has no SRQs"),
            (self.has_open_qps, &["qp_lacks_the_right"], "its QPs always allow reads and writes"),
            (!self.reuses_qps, REUSED_QPS, "its QPs cannot be used again after RESET"),
        ];
        let lack = (lacks.iter()).find(|(is_lacking, names, _)| {
            *is_lacking && names.iter().any(|it| names_it(it, case))
        });
        (unmet.or(lack.map(|&(.., reason)| reason)))
            .or_else(|| listed(case, THROUGH_THE_DAEMON).filter(|_| self.is_rxe))
    }
}

fn names_it(topic_or_name: &str, case: &Case) -> bool {
    case.name.split("::").any(|part| part == topic_or_name)
}

fn listed(case: &Case, deviations: Deviations) -> Option<&'static str> {
    let found = deviations.iter().find(|(name, _)| names_it(name, case));
    found.map(|&(_, how)| how)
}

const DEEP_QUEUES: &[&str] = &[
    "device_describes_itself",
    "queues_16384_deep",
    "qp1_loses_none_of_a_burst",
];

const MANY_SGES: &[&str] = &["device_describes_itself", "sixteen_sges"];

const SRQS: &[&str] = &[
    "shared_receives",
    "older_driver_meets_the_device_that_it_knows",
    "bad_queues_change_nothing",
    "processes_cannot_share_objects",
    "destroying_a_context_takes_its_objects_along",
    "srq_keeps_its_depth_as_qps_come_and_go",
];

const REUSED_QPS: &[&str] = &[
    "reset_discards_work_in_silence",
    "qp_is_reusable_after_an_error",
    "every_state_leads_to_error_and_reset",
    "old_connection_does_not_reach_a_new_one",
];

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
