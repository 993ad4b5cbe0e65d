//! An open host device: what it can do, its addresses and its async events.

use std::ffi::CStr;
use std::io;
use std::mem::{MaybeUninit, zeroed};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use pvrdma_ring::abi::{EventType, Gid, Mtu};
use rdma_mummy_sys as sys;

use super::{AhAttributes, Raw, check, note_destroyed};

const LINK_LAYER_ETHERNET: u8 = 2;
const GID_TYPE_ROCE_V2: u32 = 2;
/// Types 2A and 2B, among a device's capabilities.
const TYPE_2_WINDOWS: u32 = 1 << 23 | 1 << 24;

/// Huawei, whose provider has no way to turn off what [`keep_payload_out_of_cqes`] describes.
const VENDOR_WITH_PAYLOAD_IN_CQES: u32 = 0x19e5;
const SCATTER_TO_CQE: &str = "MLX5_SCATTER_TO_CQE";

/// Some adapters put a small message into its CQE, and their provider then copies it to the
/// buffer's address as if that were a pointer. Here it is an address that a guest chose.
///
/// No QP can be created before this has been called.
///
/// # Safety
///
/// The process must have no other thread, because this changes its environment.
pub unsafe fn keep_payload_out_of_cqes() {
    // SAFETY: no other thread can be reading the environment.
    unsafe { std::env::set_var(SCATTER_TO_CQE, "0") };
}

pub(super) fn is_payload_kept_out_of_cqes() -> bool {
    std::env::var_os(SCATTER_TO_CQE).is_some_and(|value| value == "0")
}

struct DeviceList(Raw<*mut sys::ibv_device>, usize);

impl DeviceList {
    fn new() -> io::Result<Self> {
        let mut count = 0;
        // SAFETY: the call only writes the count.
        let list = Raw::new(unsafe { sys::ibv_get_device_list(&raw mut count) })?;
        Ok(Self(list, count as usize))
    }

    fn iter(&self) -> impl Iterator<Item = (String, *mut sys::ibv_device)> {
        // SAFETY: the list holds so many devices, each with a name, until it is freed.
        (0..self.1).map(|index| unsafe {
            let device = *self.0.get().add(index);
            let name = CStr::from_ptr(sys::ibv_get_device_name(device));
            (name.to_string_lossy().into_owned(), device)
        })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the list is ours, and devices that were opened outlive it.
        unsafe { sys::ibv_free_device_list(self.0.get()) }
    }
}

/// Fails with `EOPNOTSUPP` where the library is missing.
pub fn device_names() -> io::Result<Vec<String>> {
    Ok(DeviceList::new()?.iter().map(|(name, _)| name).collect())
}

#[derive(Clone, Copy, Debug)]
pub struct DeviceLimits {
    pub ports: u8,
    pub pds: u32,
    pub mrs: u32,
    pub cqs: u32,
    pub qps: u32,
    pub srqs: u32,
    pub queue_depth: u32,
    pub srq_depth: u32,
    pub cq_depth: u32,
    pub sges: u32,
    pub outstanding_reads: u32,
    pub atomics: bool,
    /// Those of type 2, which work requests bind and invalidate.
    pub has_windows: bool,
    pub vendor: u32,
    pub puts_payload_in_cqes: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Port {
    pub is_active: bool,
    pub is_ethernet: bool,
    pub mtu: Mtu,
    pub message_bytes: u32,
    gid_table_size: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    pub index: u8,
    pub gid: Gid,
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    Qp { kind: EventType, number: u32 },
    Cq { token: usize },
    Srq { token: usize },
    Port { kind: EventType, port: u8 },
    DeviceFatal,
    Other,
}

pub struct Context(pub(super) Raw<sys::ibv_context>);

impl Context {
    pub fn open(name: &str) -> io::Result<Arc<Self>> {
        let list = DeviceList::new()?;
        let found = list.iter().find(|(other, _)| other == name);
        let (_, device) = found.ok_or(io::Error::from_raw_os_error(libc::ENODEV))?;
        // SAFETY: the device is of a list that is still alive.
        let context = Self(Raw::new(unsafe { sys::ibv_open_device(device) })?);
        fcntl(context.event_fd(), FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(Arc::new(context))
    }

    /// The device node that this context was opened from.
    pub fn node(&self) -> PathBuf {
        // SAFETY: the context holds its device, whose name ends in a zero.
        let name = unsafe { CStr::from_ptr((*(*self.0.get()).device).dev_name.as_ptr()) };
        Path::new("/dev/infiniband").join(&*name.to_string_lossy())
    }

    fn query(&self) -> io::Result<sys::ibv_device_attr> {
        // SAFETY: the structure holds only integers, and the call fills it in.
        unsafe {
            let mut found = zeroed();
            check(sys::ibv_query_device(self.0.get(), &raw mut found)).map(|()| found)
        }
    }

    /// Its maker, its part number and its firmware.
    pub fn model(&self) -> io::Result<String> {
        let found = self.query()?;
        let text = found.fw_ver.iter().take_while(|&&letter| letter != 0);
        let firmware = String::from_iter(text.map(|&letter| char::from(letter as u8)));
        let (vendor, part) = (found.vendor_id, found.vendor_part_id);
        Ok(format!(
            "vendor {vendor:#x}, part {part}, firmware {firmware}"
        ))
    }

    pub fn limits(&self) -> io::Result<DeviceLimits> {
        let found = self.query()?;
        let count = |value: i32| u32::try_from(value).unwrap_or(0);
        let srq_sges = Some(found.max_srq_sge).filter(|_| found.max_srq > 0);
        Ok(DeviceLimits {
            ports: found.phys_port_cnt,
            pds: count(found.max_pd),
            mrs: count(found.max_mr),
            cqs: count(found.max_cq),
            qps: count(found.max_qp),
            srqs: count(found.max_srq),
            queue_depth: count(found.max_qp_wr),
            srq_depth: count(found.max_srq_wr),
            cq_depth: count(found.max_cqe),
            sges: count(srq_sges.unwrap_or(i32::MAX).min(found.max_sge))
                .min(count(found.max_sge_rd)),
            outstanding_reads: count(found.max_qp_rd_atom.min(found.max_qp_init_rd_atom)),
            atomics: found.atomic_cap != sys::ibv_atomic_cap::IBV_ATOMIC_NONE,
            has_windows: found.device_cap_flags & TYPE_2_WINDOWS != 0,
            vendor: found.vendor_id,
            puts_payload_in_cqes: found.vendor_id == VENDOR_WITH_PAYLOAD_IN_CQES,
        })
    }

    pub fn port(&self, port: u8) -> io::Result<Port> {
        // SAFETY: the structure holds only integers, and the call fills it in.
        let found = unsafe {
            let mut found = zeroed();
            check(sys::ibv_query_port(self.0.get(), port, &raw mut found))?;
            found
        };
        Ok(Port {
            is_active: found.state == sys::ibv_port_state::IBV_PORT_ACTIVE,
            is_ethernet: found.link_layer == LINK_LAYER_ETHERNET,
            mtu: Mtu(found.active_mtu),
            message_bytes: found.max_msg_sz,
            gid_table_size: found.gid_tbl_len as u32,
        })
    }

    pub fn is_active(&self, port: u8) -> bool {
        self.port(port).is_ok_and(|port| port.is_active)
    }

    /// The port's RoCE v2 addresses, as far as a path can name them.
    pub fn gids(&self, port: u8) -> io::Result<Vec<GidEntry>> {
        let indices = (0..=u8::MAX).take(self.port(port)?.gid_table_size as usize);
        Ok(indices.filter_map(|index| self.gid(port, index)).collect())
    }

    /// The host renumbers its GIDs as addresses come and go, so `source` is looked up each time.
    pub fn route(&self, port: u8, source: Gid, destination: Gid) -> io::Result<AhAttributes> {
        let mut entries = (0..=u8::MAX).filter_map(|index| self.gid(port, index));
        let source = entries.find(|entry| entry.gid == source);
        Ok(AhAttributes {
            port,
            source_index: source.ok_or(io::ErrorKind::AddrNotAvailable)?.index,
            destination,
            traffic_class: 0,
            flow_label: 0,
        })
    }

    /// The entry at `index`, if it holds a RoCE v2 address.
    pub fn gid(&self, port: u8, index: u8) -> Option<GidEntry> {
        // SAFETY: the structure holds only integers, and the call fills it in.
        unsafe {
            let mut entry = zeroed();
            let code =
                sys::ibv_query_gid_ex(self.0.get(), port.into(), index.into(), &raw mut entry, 0);
            let gid = Gid(entry.gid.raw);
            (code == 0 && entry.gid_type == GID_TYPE_ROCE_V2).then_some(GidEntry { index, gid })
        }
    }

    /// Readable while [`Self::next_event`] has one.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context keeps the descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.0.get()).async_fd) }
    }

    pub fn next_event(&self) -> Option<Event> {
        let mut event = MaybeUninit::<sys::ibv_async_event>::zeroed();
        let event = event.as_mut_ptr();
        // SAFETY: the object that an event names cannot be destroyed until the event is
        // acknowledged. The type is read as a number, since the library may know more of them.
        unsafe {
            check(sys::ibv_get_async_event(self.0.get(), event)).ok()?;
            let kind = EventType((&raw const (*event).event_type).cast::<u32>().read());
            let element = &(*event).element;
            let copy = match kind {
                EventType::QP_FATAL
                | EventType::QP_REQUEST_ERROR
                | EventType::QP_ACCESS_ERROR
                | EventType::COMMUNICATION_ESTABLISHED
                | EventType::LAST_WQE_REACHED => Event::Qp {
                    kind,
                    number: (*element.qp).qp_num,
                },
                EventType::CQ_ERROR => Event::Cq {
                    token: (*element.cq).cq_context.addr(),
                },
                EventType::SRQ_ERROR => Event::Srq {
                    token: (*element.srq).srq_context.addr(),
                },
                EventType::PORT_ACTIVE | EventType::PORT_ERROR => Event::Port {
                    kind,
                    port: element.port_num as u8,
                },
                EventType::DEVICE_FATAL => Event::DeviceFatal,
                _ => Event::Other,
            };
            sys::ibv_ack_async_event(event);
            Some(copy)
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: all that was made in it holds it, and so is gone.
        note_destroyed("context", unsafe { sys::ibv_close_device(self.0.get()) });
    }
}
