//! Compiles the guest's C header against the layouts and numbers of this crate.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::mem::offset_of;
use std::process::Command as Process;

use pvrdma_ring::abi::command::*;
use pvrdma_ring::abi::extension::*;
use pvrdma_ring::abi::*;

const HEADER: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../guest/include/pvrdmad-abi.h"
);

/// C assertions, and the names in the header that they cover.
#[derive(Default)]
struct Checks {
    source: String,
    covered: BTreeSet<String>,
}

impl Checks {
    fn equal(&mut self, expression: &str, value: u64) {
        let assertion = format!("{expression} == {value}ull");
        writeln!(self.source, "_Static_assert({assertion}, \"{assertion}\");").unwrap();
    }

    fn constant(&mut self, name: &str, value: impl TryInto<u64, Error: std::fmt::Debug>) {
        let name = format!("PVRDMAD_{name}");
        self.equal(&name, value.try_into().unwrap());
        self.covered.insert(name);
    }

    fn size(&mut self, name: &str, size: usize) {
        self.equal(&format!("sizeof(struct pvrdmad_{name})"), size as u64);
        self.covered.insert(format!("pvrdmad_{name}"));
    }

    fn field(&mut self, name: &str, field: &str, offset: usize, size: usize) {
        let name = format!("pvrdmad_{name}");
        self.equal(
            &format!("__builtin_offsetof(struct {name}, {field})"),
            offset as u64,
        );
        self.equal(
            &format!("sizeof(((struct {name} *)0)->{field})"),
            size as u64,
        );
        self.covered.insert(format!("{name}.{field}"));
    }
}

fn size_of_field<S, F>(_: fn(&S) -> &F) -> usize {
    size_of::<F>()
}

/// Takes `c_name: RustType { field, c_field = rust_field }`.
macro_rules! structs {
    ($checks:ident; $($name:ident: $type:ty { $($field:ident $(= $rust:ident)?),* })*) => {$(
        $checks.size(stringify!($name), size_of::<$type>());
        $(structs!(@field $checks, $name, $type, $field, $($rust)? $field);)*
    )*};
    (@field $checks:ident, $name:ident, $type:ty, $field:ident, $rust:ident $($unused:ident)?) => {
        $checks.field(
            stringify!($name),
            stringify!($field),
            offset_of!($type, $rust),
            size_of_field(|value: &$type| &value.$rust),
        )
    };
}

/// Takes `C_PREFIX: RustType { NAME, C_NAME = RUST_NAME }`.
macro_rules! numbers {
    ($checks:ident; $($prefix:ident: $type:ty { $($name:ident $(= $rust:ident)?),* })*) => {$($(
        numbers!(@one $checks, $prefix, $type, $name, $($rust)? $name);
    )*)*};
    (@one $checks:ident, $prefix:ident, $type:ty, $name:ident, $rust:ident $($unused:ident)?) => {
        $checks.constant(concat!(stringify!($prefix), "_", stringify!($name)), <$type>::$rust.0)
    };
}

fn check_rings(checks: &mut Checks) {
    structs! { checks;
        sge: Sge { addr, length, lkey }
        wqe: RecvHeader { wr_id, num_sge, stamp }
        send_wqe: SendHeader { opcode, send_flags, imm_or_rkey = immediate }
        address_vector: AddressVector {
            port_pd, class_flow = class_and_flow, dgid, src_path_bits, gid_index, stat_rate,
            hop_limit, dmac
        }
        rdma_operands: RdmaOperands { remote_addr, rkey }
        atomic_operands: AtomicOperands { remote_addr, compare_add, swap, rkey }
        fast_register_operands: FastRegisterOperands {
            iova_start, pdir_dma = pl_pdir_dma, page_shift, page_list_len, length, access_flags, rkey
        }
        bind_operands: BindOperands { address, length, rkey, mr_key, access_flags }
        flush_operands: FlushOperands { remote_addr, rkey, length, flags }
        ud_operands: DatagramOperands { remote_qpn, remote_qkey, av = address }
        cqe: Cqe {
            wr_id, opcode, status, byte_len, imm_or_rkey = immediate, src_qp, wc_flags, vendor_err,
            pkey_index, slid, sl, dlid_path_bits, port_num, smac, network_hdr_type, vlan_id, stamp
        }
    }

    // C reads the handle and the number as one word, and the WQE's parts as nested structures.
    let handle = offset_of!(Cqe, qp_handle);
    assert_eq!(offset_of!(Cqe, qp_number), handle + 4);
    checks.field("cqe", "qp", handle, 8);
    checks.field("send_wqe", "header", 0, size_of::<RecvHeader>());
    assert_eq!(
        offset_of!(SendHeader, num_sge),
        offset_of!(RecvHeader, num_sge)
    );
    assert_eq!(offset_of!(SendHeader, stamp), offset_of!(RecvHeader, stamp));
    for (field, size) in [
        ("rdma", size_of::<RdmaOperands>()),
        ("atomic", size_of::<AtomicOperands>()),
        ("fast_register", size_of::<FastRegisterOperands>()),
        ("bind", size_of::<BindOperands>()),
        ("flush", size_of::<FlushOperands>()),
        ("ud", size_of::<DatagramOperands>()),
    ] {
        checks.field("send_wqe", field, offset_of!(SendHeader, operands), size);
    }

    numbers! { checks;
        WR: Opcode {
            WRITE, WRITE_IMM = WRITE_WITH_IMM, SEND, SEND_IMM = SEND_WITH_IMM, READ, COMPARE_SWAP,
            FETCH_ADD, SEND_INVALIDATE = SEND_WITH_INV, LOCAL_INVALIDATE = LOCAL_INV, FAST_REGISTER,
            BIND_WINDOW, FLUSH, ATOMIC_WRITE
        }
        SEND: SendFlags { FENCE, SIGNALED = SIGNALLED, SOLICITED, INLINE }
        ACCESS: Access {
            LOCAL_WRITE, REMOTE_WRITE, REMOTE_READ, REMOTE_ATOMIC, MW_BIND, ZERO_BASED, FLUSH_GLOBAL
        }
        FLUSH: FlushFlags { GLOBAL, PERSISTENT, WHOLE_MR }
        WC: CqeOpcode {
            SEND, WRITE, READ, COMPARE_SWAP, FETCH_ADD, LOCAL_INVALIDATE = LOCAL_INV, FAST_REGISTER,
            BIND_WINDOW, FLUSH, ATOMIC_WRITE, RECV, RECV_WRITE_IMM = RECV_WRITE_WITH_IMM
        }
        WC: CqeFlags { GRH, WITH_IMM = IMMEDIATE, WITH_INVALIDATE = INVALIDATE, WITH_VLAN = VLAN }
        STATUS: Status { FLUSHED }
    }
    for (name, value) in [
        ("PAGE_SIZE", PAGE_SIZE),
        ("TABLE_ENTRIES", ADDRESSES_PER_PAGE),
        ("MAX_PAGES", MAX_PAGES),
        ("MAX_SAVED_PAGES", MAX_SAVED_PAGES as u64),
        ("SAVED_PAGE_LIST", SAVED_PAGE_LIST as u64),
        ("CONTIGUOUS_CHUNK", CONTIGUOUS_CHUNK),
        ("SEND_HEAD", word::SEND_HEAD),
        ("SEND_WAKE", word::SEND_WAKE),
        ("RECV_HEAD", word::RECV_HEAD),
        ("RECV_WAKE", word::RECV_WAKE),
        ("CQ_HEAD", word::CQ_HEAD),
        ("CQ_EMPTY_POLLS", word::CQ_EMPTY_POLLS),
        ("CQ_ARM", word::CQ_ARM),
        ("CQ_FIRED", word::CQ_FIRED),
        ("CQ_POLL_WAKE", word::CQ_POLL_WAKE),
        ("CQ_POLL_THRESHOLD", word::CQ_POLL_THRESHOLD),
        ("BITMAP_WAKE", word::BITMAP_WAKE),
        ("BITMAP_SUMMARY", word::BITMAP_SUMMARY),
        ("BITMAP_LEAVES", word::BITMAP_LEAVES),
        ("SEND_BITMAP_BITS", extension::SEND_BITMAP_BITS.into()),
        ("ARM_SOLICITED", ARM_SOLICITED_ONLY.into()),
    ] {
        checks.constant(name, value);
    }
}

fn check_virtio_device(checks: &mut Checks) {
    structs! { checks;
        config: Config { magic, version, mac }
        doorbell: Doorbell { kind, handle }
        event: Event { type = kind, info }
        hello: Hello { features }
        hello_response: HelloResponse { features, max_inline_data, caps = capabilities }
    }
    numbers! { checks;
        DOORBELL: DoorbellKind { SEND, RECV, SRQ, CQ }
        FEATURE: Features { FAST_RINGS, LINK_STATE, COUNTERS, SEND_BITMAP, SAVED_STATE }
        FEATURE: Features {
            LARGE_MRS, REREGISTRATION, WINDOWS, RESIZING, UC, MULTICAST, FLUSH, ATOMIC_WRITE, VERBS
        }
        EVENT: EventType {
            CQ_ERROR, QP_FATAL, QP_REQUEST_ERROR, QP_ACCESS_ERROR,
            COMM_ESTABLISHED = COMMUNICATION_ESTABLISHED, SQ_DRAINED, DEVICE_FATAL, PORT_ACTIVE,
            PORT_ERROR, SRQ_ERROR, SRQ_LIMIT_REACHED, QP_LAST_WQE_REACHED = LAST_WQE_REACHED,
            CQ_FIRED = CQ_NOTIFICATION
        }
    }
    checks.constant("VIRTIO_ID", VIRTIO_ID);
    checks.constant("VIRTIO_ID_QEMU", BORROWED_VIRTIO_ID);
    checks.constant("MAGIC", CONFIG_MAGIC);
    checks.constant("CONFIG_VERSION", CONFIG_VERSION);
    checks.constant("CARRIER_BLOCK_SIZE", CARRIER_BLOCK_SIZE);
    checks.constant("CARRIER_CONFIG_OFFSET", CARRIER_CONFIG_OFFSET);
    checks.constant("QUEUE_COMMANDS", COMMAND_QUEUE);
    checks.constant("QUEUE_EVENTS", EVENT_QUEUE);
    checks.constant("QUEUE_WAKE", WAKE_QUEUE);
    checks.constant("QUEUE_COUNT", QUEUE_COUNT);
}

fn check_attributes(checks: &mut Checks) {
    structs! { checks;
        caps: Capabilities {
            fw_ver, node_guid, sys_image_guid, max_mr_size, page_size_cap, vendor_id,
            vendor_part_id, hw_ver, max_qp, max_qp_wr, device_cap_flags, max_sge, max_sge_rd,
            max_cq, max_cqe, max_mr, max_pd, max_qp_rd_atom, max_res_rd_atom, max_qp_init_rd_atom,
            max_ah, max_srq, max_srq_wr, max_srq_sge, max_uar, gid_tbl_len, max_pkeys, local_ca_ack_delay,
            phys_port_cnt, mode, atomic_ops, bmme_flags, gid_types, max_fast_reg_page_list_len,
            max_mw, max_mcast_grp, max_mcast_qp_attach, max_total_mcast_qp_attach
        }
        port_attr: PortAttributes {
            state, max_mtu, active_mtu, gid_tbl_len, port_cap_flags, max_msg_sz, bad_pkey_cntr,
            qkey_viol_cntr, pkey_tbl_len, lid, sm_lid, lmc, max_vl_num, sm_sl, subnet_timeout,
            init_type_reply, active_width, active_speed, phys_state
        }
        qp_cap: QpSizes { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
        path: Path {
            dgid, flow_label, sgid_index, hop_limit, traffic_class, dlid, vlan_id, sl,
            src_path_bits, static_rate, ah_flags, port_num, dmac
        }
        qp_attr: QpAttributes {
            qp_state, cur_qp_state, path_mtu, path_mig_state, qkey, rq_psn, sq_psn, dest_qp_num,
            qp_access_flags, pkey_index, alt_pkey_index, en_sqd_async_notify, sq_draining,
            max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt,
            rnr_retry, alt_port_num, alt_timeout, cap = sizes, path, alt_path
        }
        srq_attr: SrqAttributes { max_wr, max_sge, srq_limit }
    }
    numbers! { checks;
        GID_TYPE: GidType { ROCE_V2 }
        SRQ: SrqAttrMask { LIMIT }
    }
    checks.constant("ATOMIC_OPS", AtomicOps::all().0);
    checks.constant("BMME_FAST_REGISTER", MemoryExtensions::all().0);
}

fn check_commands(checks: &mut Checks) {
    structs! { checks;
        request_header: RequestHeader { response, cmd = command }
        response_header: ResponseHeader { response, ack, err }
        handle: Handle { handle }
        query_port: QueryPort { port_num }
        create_uc: CreateContext { pfn = uar_pfn }
        create_mr: CreateMr {
            start, length, pdir_dma, pd_handle, access_flags, flags = kind, nchunks
        }
        create_mr_response: CreateMrResponse { mr_handle, lkey, rkey }
        destroy_mr: DestroyMr { handle, unless_bound }
        load_mr_response: LoadMrResponse { is_complete }
        reregister_mr: ReregisterMr { mr_handle, changes, pd_handle, access_flags, donor_handle }
        resize_queue: ResizeQueue { pdir_dma, handle, entries, nchunks }
        group_attachment: GroupAttachment { qp_handle, gid }
        create_cq: CreateCq { pdir_dma, ctx_handle, cqe, nchunks }
        create_cq_response: CreateCqResponse { cq_handle, cqe }
        create_qp: CreateQp {
            pdir_dma, pd_handle, send_cq_handle, recv_cq_handle, srq_handle, cap = sizes, lkey,
            access_flags, total_chunks, send_chunks, max_atomic_arg, sq_sig_all, qp_type, is_srq
        }
        create_qp_response: CreateQpResponse { qpn, qp_handle, cap = sizes }
        modify_qp: ModifyQp { qp_handle, attr_mask, attr = attributes }
        query_qp: QueryQp { qp_handle, attr_mask }
        create_bind: CreateBind { mtu, vlan, index, gid, gid_type }
        create_bind_with_mac: CreateBindWithMac { bind, mac }
        set_link: SetLink { is_up }
        keep_state: KeepState { pdir_dma, nchunks }
        port_counters: PortCounters {
            messages_sent, bytes_sent, messages_received, bytes_received, dropped_datagrams,
            error_completions, doorbells
        }
        destroy_bind: DestroyBind { index, gid }
        create_srq: CreateSrq { pdir_dma, pd_handle, nchunks, attr = attributes, srq_type }
        modify_srq: ModifySrq { srq_handle, attr_mask, attr = attributes }
    }
    numbers! { checks;
        CMD: Command {
            QUERY_PORT, CREATE_PD, DESTROY_PD, CREATE_MR, DESTROY_MR, CREATE_CQ, DESTROY_CQ,
            CREATE_QP, MODIFY_QP, QUERY_QP, DESTROY_QP, CREATE_UC, DESTROY_UC, CREATE_BIND,
            DESTROY_BIND, CREATE_SRQ, MODIFY_SRQ, QUERY_SRQ, DESTROY_SRQ, HELLO, GOODBYE, HEARTBEAT,
            SET_LINK, QUERY_COUNTERS, KEEP_STATE
        }
        CMD: Command {
            LOAD_MR, REREGISTER_MR, MOVE_CQ, MOVE_SRQ, ATTACH_TO_GROUP, DETACH_FROM_GROUP
        }
        MR: MrKind { USER, DMA, FAST, CHUNKED, WINDOW_1, WINDOW_2 }
        REREGISTER: Reregister { TRANSLATION, PD, ACCESS }
    }
    checks.constant("NO_VLAN", NO_VLAN);
    checks.constant("ACK", Command(0).ack());
    checks.constant("RESPONSE_SIZE", MAX_RESPONSE_SIZE);
}

fn all_checks() -> Checks {
    let mut checks = Checks::default();
    check_rings(&mut checks);
    check_virtio_device(&mut checks);
    check_attributes(&mut checks);
    check_commands(&mut checks);
    checks
}

/// Every constant, structure and field in the header, but for reserved bytes.
fn declared_names() -> BTreeSet<String> {
    let header = std::fs::read_to_string(HEADER).unwrap();
    let mut names = BTreeSet::new();
    let mut structure = None;
    for line in header.lines() {
        let words: Vec<_> = line.split_whitespace().collect();
        match (structure, &words[..]) {
            (_, ["#define", name, _, ..] | [name, "=", ..]) => names.extend([name.to_string()]),
            (None, ["struct", name, "{"]) => {
                structure = Some(*name);
                names.insert(name.to_string());
            }
            (Some(_), _) if line == "};" => structure = None,
            (Some(structure), ["struct", _, field, ..] | [_, field, ..])
                if field.ends_with(';') =>
            {
                let field = field.split(['[', ';']).next().unwrap();
                if !field.starts_with("reserved") {
                    names.insert(format!("{structure}.{field}"));
                }
            }
            _ => {}
        }
    }
    names
}

#[test]
fn the_header_agrees_with_the_crate() {
    let source = tempfile::NamedTempFile::with_suffix(".c").unwrap();
    std::fs::write(&source, all_checks().source).unwrap();
    let output = Process::new("cc")
        .args(["-fsyntax-only", "-Wall", "-Wpadded", "-Werror"])
        .args(["-include", HEADER])
        .arg(source.path())
        .output()
        .expect("this test needs a C compiler named cc");
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

#[test]
fn everything_in_the_header_is_compared() {
    let covered = all_checks().covered;
    let declared = declared_names();
    let unmatched: Vec<_> = declared.symmetric_difference(&covered).collect();
    assert!(unmatched.is_empty(), "{unmatched:?}");
}
