//! The local backend, with the stock driver's vfio-user at one end or both.

use pvrdma_conformance::cases::{Case, Need};

use super::spawned::{Spawned, Transport, VFIO_USER, VHOST_USER};

pub fn at_both_ends() -> Spawned {
    rig("vfio_user_local", [VFIO_USER; 2])
}

pub fn at_the_first_end() -> Spawned {
    rig("vfio_to_vhost_local", [VFIO_USER, VHOST_USER])
}

pub fn at_the_second_end() -> Spawned {
    rig("vhost_to_vfio_local", [VHOST_USER, VFIO_USER])
}

fn rig(name: &str, transports: [Transport; 2]) -> Spawned {
    Spawned {
        name: name.into(),
        daemon_args: Vec::new(),
        transports,
        objection,
    }
}

fn objection(case: &Case) -> Option<&'static str> {
    case.needs.iter().find_map(|need| match need {
        Need::Inline => Some("the stock ABI has no inline data"),
        Need::OwnDriver => Some("the stock driver tells the device of no link state, MAC or VLAN"),
        Need::AllVerbs => Some("the stock driver has none of these verbs"),
        Need::Freeze => Some("vfio-user does not tell the device of a pause"),
        _ => None,
    })
}
