//! Which lab runs which suites of `tests/guest`. A boot is slow, so each serves many checks.

use std::time::Duration;

use anyhow::Result;

use super::{Selection, Tally, checks};
use crate::lab::Transport::{self, VfioUser, VhostUser};
use crate::lab::{self, Backend, Lab, Rxe, Vmm};

/// One boot.
struct Plan {
    name: &'static str,
    vmm: Vmm,
    guests: u8,
    hosts: u8,
    transports: &'static [Transport],
    backend: Backend,
    rxe: Rxe,
    suites: &'static [&'static str],
    slow: bool,
    /// What a slow lab's guests have, on the local backend under QEMU.
    packages: &'static [&'static str],
    memory: &'static str,
    /// When a check is taken to hang.
    check_seconds: u32,
    /// Whether guests that are nested under emulation would miss their kernel's own deadlines.
    needs_speed: bool,
}

const fn quick(
    name: &'static str,
    transports: &'static [Transport],
    suites: &'static [&'static str],
) -> Plan {
    Plan {
        name,
        vmm: Vmm::Qemu,
        guests: 2,
        hosts: 1,
        transports,
        backend: Backend::Local,
        rxe: Rxe::Off,
        suites,
        slow: false,
        packages: SLOW_PACKAGES,
        memory: "2G",
        check_seconds: 180,
        needs_speed: false,
    }
}

const PLANS: &[Plan] = &[
    quick(
        "vhost-user",
        &[VhostUser],
        &[
            "pingpong",
            "perftest",
            "cm",
            "addresses",
            "attributes",
            "watchdog",
            "features",
            "lifecycle",
            "provider",
        ],
    ),
    quick(
        "vfio-user",
        &[VfioUser],
        &[
            "pingpong",
            "perftest",
            "cm",
            "addresses",
            "attributes",
            "watchdog",
            "restart/stopped",
            "lifecycle",
        ],
    ),
    quick(
        "mixed",
        &[VhostUser, VfioUser],
        &["pingpong", "perftest", "cm"],
    ),
    Plan {
        guests: 3,
        ..quick("vhost-user", &[VhostUser], &["failover"])
    },
    Plan {
        guests: 3,
        ..quick("vfio-user", &[VfioUser], &["failover"])
    },
    Plan {
        slow: true,
        ..quick("vhost-user", &[VhostUser], &["nvme", "hpc"])
    },
    Plan {
        slow: true,
        ..quick("vfio-user", &[VfioUser], &["nvme", "hpc"])
    },
    Plan {
        slow: true,
        check_seconds: 900,
        ..quick("vhost-user", &[VhostUser], &["scale"])
    },
    Plan {
        slow: true,
        packages: SERVER_PACKAGES,
        check_seconds: 600,
        ..quick(
            "vhost-user",
            &[VhostUser],
            &["storage", "sockets", "clusters"],
        )
    },
    Plan {
        slow: true,
        memory: "5G",
        check_seconds: 600,
        ..quick("vhost-user", &[VhostUser], &["large-memory"])
    },
    Plan {
        slow: true,
        rxe: Rxe::Beside,
        check_seconds: 1200,
        ..quick("mixed", &[VhostUser, VfioUser], &["rdma-core"])
    },
    Plan {
        slow: true,
        backend: Backend::Verbs,
        ..quick("verbs", &[VhostUser], &["verbs"])
    },
    Plan {
        slow: true,
        backend: Backend::Verbs,
        check_seconds: 900,
        needs_speed: true,
        ..quick("verbs", &[VhostUser], &["scale"])
    },
    Plan {
        slow: true,
        vmm: Vmm::CloudHypervisor,
        check_seconds: 600,
        ..quick(
            "cloud-hypervisor",
            &[VhostUser],
            &[
                "pingpong/rc-polling",
                "pingpong/rc-events",
                "cm/rping-ipv4",
                "lifecycle/pause",
                "lifecycle/unload",
            ],
        )
    },
    Plan {
        hosts: 2,
        ..quick(
            "tcp-mixed",
            &[VhostUser, VfioUser],
            &["pingpong/rc-events", "pingpong/ud-events", "cm/rping-ipv4"],
        )
    },
    apart("tcp-vhost-user", &[VhostUser]),
    apart("tcp-vfio-user", &[VfioUser]),
    Plan {
        slow: true,
        hosts: 2,
        ..quick("tcp-mixed", &[VhostUser, VfioUser], &["restart/stopped"])
    },
    Plan {
        slow: true,
        hosts: 2,
        ..quick("tcp-vhost-user", &[VhostUser], &["features"])
    },
    libvirt("libvirt-vhost-user", &[VhostUser]),
    libvirt("libvirt-vfio-user", &[VfioUser]),
];

/// Each guest on a host of its own.
const fn apart(name: &'static str, transports: &'static [Transport]) -> Plan {
    Plan {
        slow: true,
        hosts: 2,
        ..quick(
            name,
            transports,
            &["pingpong", "perftest", "cm", "nvme", "hpc"],
        )
    }
}

/// One guest, and the checks that need no other.
const fn libvirt(name: &'static str, transports: &'static [Transport]) -> Plan {
    let checks = &[
        "pingpong/devinfo",
        "pingpong/two-processes",
        "cm/own-address",
    ];
    Plan {
        slow: true,
        vmm: Vmm::Libvirt,
        guests: 1,
        ..quick(name, transports, checks)
    }
}

/// An idle host needs about 22 minutes, and a busy one up to three times as long.
const CRAWLING_LAB_TIME: Duration = Duration::from_secs(80 * 60);

pub const SLOW_PACKAGES: &[&str] = &[
    "fio",
    "libfabric-bin",
    "libopenmpi-dev",
    "nvme-cli",
    "openmpi-bin",
    "ucx-utils",
];

const SERVER_PACKAGES: &[&str] = &[
    "ceph-mon",
    "ceph-osd",
    "g++",
    "libgloo-dev",
    "nfs-kernel-server",
    "open-iscsi",
];

pub fn run(selection: &Selection, base: &Lab, tally: &mut Tally) -> Result<()> {
    for plan in PLANS.iter().filter(|plan| selection.slow || !plan.slow) {
        let lab = || Ok(plan.lab(base));
        checks::run(
            plan.name,
            plan.suites,
            plan.check_seconds,
            lab,
            selection,
            tally,
        )?;
    }
    Ok(())
}

impl Plan {
    fn lab(&self, base: &Lab) -> Lab {
        let lab_seconds = if self.slow { 2400 } else { 900 };
        let mut lab = Lab {
            vmm: self.vmm,
            guests: self.guests,
            hosts: self.hosts,
            transports: self.transports.into(),
            backend: self.backend,
            rxe: self.rxe,
            timeout: Some(Duration::from_secs(lab_seconds)),
            ..base.clone()
        };
        if self.needs_speed && lab::nested::is_under_emulation(&lab) {
            lab.slow_clock = true;
            lab.timeout = Some(CRAWLING_LAB_TIME);
            lab.environment.push(("CRAWLING".into(), "1".into()));
        }
        if self.slow && self.backend == Backend::Local && self.vmm == Vmm::Qemu {
            lab.packages = self.packages.iter().map(|&name| name.into()).collect();
            lab.memory = self.memory.into();
        }
        lab
    }
}
