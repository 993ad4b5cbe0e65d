//! Choosing the host's device, port and address, and what guests may have of it.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use pvrdma_device::Limits;
use pvrdma_ring::abi::extension::Features;
use pvrdma_ring::abi::{Gid, VERSION_QP_HANDLE};

use super::host::{self, Channel, Context, Cq, DeviceLimits, GidEntry, Pd, Qp};
use super::removal::NodeWatch;

pub const VENDOR_OF_RXE: u32 = 0xff_ffff;

/// Which port of which host device to use. What is left out must be beyond doubt.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AdapterChoice {
    pub device: Option<String>,
    pub port: Option<u8>,
    pub gid_index: Option<u8>,
}

/// Why the backend cannot start.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("libibverbs.so.1 cannot be loaded; install libibverbs1 and ibverbs-providers")]
    NoLibrary,
    #[error(
        "this host has no RDMA device; load its driver and install ibverbs-providers, or add \
         one with `rdma link add rxe0 type rxe netdev NIC`"
    )]
    NoDevice,
    #[error("this host has several RDMA devices; choose one of {0:?} with --ib-device")]
    SeveralDevices(Vec<String>),
    #[error("there is no RDMA device {0:?}; choose one of {1:?} with --ib-device")]
    UnknownDevice(String, Vec<String>),
    #[error("{0} has {1} port(s); choose one with --ib-port, counting from 1")]
    WhichPort(String, u8),
    #[error("{0} is not an Ethernet port; choose a RoCE device with --ib-device")]
    NotRoce(String),
    #[error("the provider of {0} would follow guests' addresses; choose another with --ib-device")]
    FollowsAddresses(String),
    #[error(
        "{0} is Soft-RoCE, which is slower than TCP and guards keys badly; --ib-device takes it"
    )]
    SoftwareOnly(String),
    #[error("{0} is down; bring its network interface up, or choose another with --ib-device")]
    PortDown(String),
    #[error("{0} has no RoCE v2 GID; give its network interface an IP address")]
    NoGid(String),
    #[error(
        "{0} has only link-local GIDs; give its network interface an IP address, or choose one of \
         them with --ib-gid-index"
    )]
    OnlyLinkLocal(String),
    #[error("{0} has no RoCE v2 GID at index {1}; `ibv_devinfo -v` lists those for --ib-gid-index")]
    BadGidIndex(String, u8),
    #[error(
        "{0} has no GID {1}; add that address to its network interface and restart the daemon, \
         or change host-gid="
    )]
    NoSuchGid(String, Gid),
    #[error("cannot use {0}; check access to /dev/infiniband, and RLIMIT_MEMLOCK")]
    Unusable(String, #[source] io::Error),
}

impl OpenError {
    /// Whether it is usual for a while at boot, until the network is set up.
    pub fn may_pass(&self) -> bool {
        matches!(
            self,
            Self::PortDown(_) | Self::NoGid(_) | Self::OnlyLinkLocal(_)
        )
    }
}

pub(super) struct Adapter {
    pub device: String,
    pub port: u8,
    /// The address that guests share.
    pub gid: Gid,
    /// All of the port's addresses, as they were at the start.
    pub gids: Vec<Gid>,
    pub limits: Limits,
    /// The most entries in one host CQ.
    pub cq_depth: u32,
    pub vendor: u32,
    pub watch: NodeWatch,
}

impl Adapter {
    #[inline]
    pub fn is_rxe(&self) -> bool {
        self.vendor == VENDOR_OF_RXE
    }

    pub fn open(choice: &AdapterChoice) -> Result<Self, OpenError> {
        let device = choose_device(choice.device.as_deref(), host::device_names())?;
        let unusable = |error| OpenError::Unusable(device.clone(), error);
        let context = Context::open(&device).map_err(unusable)?;
        let found = context.limits().map_err(unusable)?;
        if found.puts_payload_in_cqes {
            return Err(OpenError::FollowsAddresses(device));
        }
        let port = match (choice.port, found.ports) {
            (None, 1) => 1,
            (Some(port), ports) if (1..=ports).contains(&port) => port,
            (_, ports) => return Err(OpenError::WhichPort(device, ports)),
        };
        let name = format!("{device} port {port}");
        let status = context.port(port).map_err(unusable)?;
        if !status.is_ethernet {
            return Err(OpenError::NotRoce(name));
        } else if !status.is_active {
            return Err(OpenError::PortDown(name));
        }
        let entries = context.gids(port).map_err(unusable)?;
        let gid = choose_gid(&entries, choice.gid_index, name)?;
        let limits = probe(&context, limits(&found, status.message_bytes)).map_err(unusable)?;
        Ok(Self {
            port,
            gid,
            gids: entries.iter().map(|entry| entry.gid).collect(),
            limits: Limits {
                mtu: status.mtu,
                ..limits
            },
            cq_depth: found.cq_depth,
            vendor: found.vendor,
            watch: NodeWatch::new(&context.node()).map_err(unusable)?,
            device,
        })
    }
}

fn choose_device(
    wanted: Option<&str>,
    names: io::Result<Vec<String>>,
) -> Result<String, OpenError> {
    let mut names = match names {
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
            return Err(OpenError::NoLibrary);
        }
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => Vec::new(),
        names => names.map_err(|error| OpenError::Unusable("RDMA devices".into(), error))?,
    };
    match (wanted, names.len()) {
        (_, 0) => Err(OpenError::NoDevice),
        (None, 1) => Ok(names.remove(0)),
        (None, _) => Err(OpenError::SeveralDevices(names)),
        (Some(name), _) if names.iter().any(|other| other == name) => Ok(name.into()),
        (Some(name), _) => Err(OpenError::UnknownDevice(name.into(), names)),
    }
}

/// The first IPv4 address, or else the first that can be routed. A link-local one is there
/// before the others, so it serves only if it is asked for.
fn choose_gid(entries: &[GidEntry], index: Option<u8>, port: String) -> Result<Gid, OpenError> {
    let rank = |entry: &&GidEntry| match entry.gid.ip() {
        IpAddr::V4(_) => 0,
        IpAddr::V6(address) => 1 + u8::from(address.is_unicast_link_local()),
    };
    match index {
        Some(index) => (entries.iter().find(|entry| entry.index == index))
            .ok_or(OpenError::BadGidIndex(port, index)),
        None => match entries.iter().min_by_key(rank) {
            Some(entry) if rank(&entry) == 2 => Err(OpenError::OnlyLinkLocal(port)),
            best => best.ok_or(OpenError::NoGid(port)),
        },
    }
    .map(|entry| entry.gid)
}

/// Lowers `limits` to what the host will create. Verbs has no query for the most inline data, and
/// the depth that an adapter reports may hold only for the smallest WQEs.
fn probe(context: &Arc<Context>, limits: Limits) -> io::Result<Limits> {
    let (pd, cq) = (Pd::new(context)?, Cq::new(&Channel::new(context)?, 2)?);
    let attempt = |depth, sges, inline| Qp::of_shape(&pd, &cq, (depth, sges, inline));
    // What fills each size of WQE, and what bnxt_re and irdma can take.
    let mut sizes = [limits.inline_bytes, 176, 96, 48].into_iter();
    let inline_bytes = sizes.find(|&bytes| attempt(1, 1, bytes).is_ok());
    let mut queue_depth = limits.queue_depth;
    while let Err(error) = attempt(queue_depth, limits.sges, 0) {
        if queue_depth <= 1 {
            return Err(error);
        }
        queue_depth /= 2;
    }
    Ok(Limits {
        inline_bytes: inline_bytes.unwrap_or(0),
        queue_depth,
        ..limits
    })
}

fn limits(host: &DeviceLimits, message_bytes: u32) -> Limits {
    let ours = Limits::DEVICE;
    let depth = |most: u32| most.checked_ilog2().map_or(0, |log| 1 << log);
    // A QP's two queues share a host CQ, and its receives can do with one entry less.
    let half_a_cq = host.cq_depth.div_ceil(2);
    Limits {
        pds: ours.pds.min(host.pds),
        mrs: ours.mrs.min(host.mrs),
        srqs: ours.srqs.min(host.srqs),
        qps: ours.qps.min(host.qps).min(host.cqs),
        queue_depth: depth(ours.queue_depth.min(host.queue_depth).min(half_a_cq)),
        srq_depth: depth(ours.srq_depth.min(host.srq_depth).min(host.cq_depth)),
        sges: ours.sges.min(host.sges),
        outstanding_reads: host.outstanding_reads.min(ours.outstanding_reads.into()) as u8,
        message_bytes: ours.message_bytes.min(message_bytes),
        atomics: host.atomics,
        fast_pages: if host.has_windows { ours.fast_pages } else { 0 },
        oldest_abi: VERSION_QP_HANDLE,
        features: ours.features - Features::VERBS,
        ..ours
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_chosen_only_beyond_doubt() {
        let choose = |wanted, names: &[&str]| {
            let names = names.iter().map(ToString::to_string).collect();
            choose_device(wanted, Ok(names)).unwrap_or_else(|error| error.to_string())
        };
        assert_eq!(choose(None, &["a"]), "a");
        assert_eq!(choose(Some("b"), &["a", "b"]), "b");
        assert!(choose(None, &["a", "b"]).contains(r#"one of ["a", "b"] with --ib-device"#));
        assert!(choose(Some("c"), &["a"]).contains(r#"no RDMA device "c""#));
        assert!(choose(Some("c"), &[]).contains("rdma link add"));
        let missing = choose_device(None, Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP)));
        assert!(matches!(missing, Err(OpenError::NoLibrary)));
    }

    #[test]
    fn the_address_that_reaches_furthest_is_preferred() {
        let addresses = ["fe80::1", "2001:db8::1", "192.0.2.1", "192.0.2.2"];
        let entries: Vec<_> = (0..)
            .zip(addresses)
            .map(|(index, text)| GidEntry {
                index,
                gid: text.parse::<IpAddr>().unwrap().into(),
            })
            .collect();
        let choose = |count, index| choose_gid(&entries[..count], index, String::new()).ok();
        assert_eq!(choose(4, None), Some(entries[2].gid));
        assert_eq!(choose(2, None), Some(entries[1].gid));
        assert_eq!(choose(1, None), None);
        assert_eq!(choose(4, Some(0)), Some(entries[0].gid));
        assert_eq!((choose(4, Some(4)), choose(0, None)), (None, None));
    }
}
