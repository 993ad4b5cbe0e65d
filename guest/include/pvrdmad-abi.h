/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * What a guest and the device exchange: the pvrdma ABI, version 20, and its
 * extension for vhost-user. docs/guest-abi.md gives the rules, and
 * ring/tests/c_header.rs checks this file against the daemon's own layouts.
 */
#ifndef PVRDMAD_ABI_H
#define PVRDMAD_ABI_H

#include <linux/types.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "fields are used without byte swapping, so the guest must be little-endian"
#endif

/* The virtio device */

#define PVRDMAD_VIRTIO_ID 42
#define PVRDMAD_VIRTIO_ID_QEMU 39
#define PVRDMAD_MAGIC 0x44525650
#define PVRDMAD_CONFIG_VERSION 1
/* On a virtio block device: its block size, and where our config starts */
#define PVRDMAD_CARRIER_BLOCK_SIZE 513
#define PVRDMAD_CARRIER_CONFIG_OFFSET 36

struct pvrdmad_config {
	__u32 magic;
	__u32 version;
	__u8 mac[6];
	__u8 reserved[2];
};

enum {
	PVRDMAD_QUEUE_COMMANDS = 0,
	PVRDMAD_QUEUE_EVENTS = 1,
	PVRDMAD_QUEUE_WAKE = 2,
	PVRDMAD_QUEUE_COUNT = 3,
};

enum {
	PVRDMAD_DOORBELL_SEND = 0,
	PVRDMAD_DOORBELL_RECV = 1,
	PVRDMAD_DOORBELL_SRQ = 2,
	PVRDMAD_DOORBELL_CQ = 3,
};

struct pvrdmad_doorbell {
	__u32 kind;
	__u32 handle;
};

enum {
	PVRDMAD_EVENT_CQ_ERROR = 0,
	PVRDMAD_EVENT_QP_FATAL = 1,
	PVRDMAD_EVENT_QP_REQUEST_ERROR = 2,
	PVRDMAD_EVENT_QP_ACCESS_ERROR = 3,
	PVRDMAD_EVENT_COMM_ESTABLISHED = 4,
	PVRDMAD_EVENT_SQ_DRAINED = 5,
	PVRDMAD_EVENT_DEVICE_FATAL = 8,
	PVRDMAD_EVENT_PORT_ACTIVE = 9,
	PVRDMAD_EVENT_PORT_ERROR = 10,
	PVRDMAD_EVENT_SRQ_ERROR = 14,
	PVRDMAD_EVENT_SRQ_LIMIT_REACHED = 15,
	PVRDMAD_EVENT_QP_LAST_WQE_REACHED = 16,
	PVRDMAD_EVENT_CQ_FIRED = 0x100,
};

struct pvrdmad_event {
	__u32 type;
	__u32 info;
};

/* Pages: a directory lists tables, and a table lists pages. */

#define PVRDMAD_PAGE_SIZE 4096
#define PVRDMAD_TABLE_ENTRIES 512
/* 1 GiB that starts anywhere in a page. Its directory runs into a second page. */
#define PVRDMAD_MAX_PAGES (PVRDMAD_TABLE_ENTRIES * PVRDMAD_TABLE_ENTRIES + 1)

/*
 * A large MR's directory has one more level: it lists chunks of a table's worth
 * of pages. With this bit a chunk's entry is its first page, not its table.
 */
#define PVRDMAD_CONTIGUOUS_CHUNK 1

/* Byte offsets of the shared words in page 0 of a ring */
enum {
	PVRDMAD_SEND_HEAD = 128,
	PVRDMAD_SEND_WAKE = 256,
	PVRDMAD_RECV_HEAD = 384,
	PVRDMAD_RECV_WAKE = 512,

	PVRDMAD_CQ_HEAD = 128,
	PVRDMAD_CQ_EMPTY_POLLS = 132,
	PVRDMAD_CQ_ARM = 256,
	PVRDMAD_CQ_FIRED = 384,
	PVRDMAD_CQ_POLL_WAKE = 512,
	PVRDMAD_CQ_POLL_THRESHOLD = 516,

	/* And in a send bitmap */
	PVRDMAD_BITMAP_WAKE = 0,
	PVRDMAD_BITMAP_SUMMARY = 128,
	PVRDMAD_BITMAP_LEAVES = 2048,
};

#define PVRDMAD_SEND_BITMAP_BITS 16384

#define PVRDMAD_ARM_SOLICITED 1

/* Work requests */

enum {
	PVRDMAD_WR_WRITE = 0,
	PVRDMAD_WR_WRITE_IMM = 1,
	PVRDMAD_WR_SEND = 2,
	PVRDMAD_WR_SEND_IMM = 3,
	PVRDMAD_WR_READ = 4,
	PVRDMAD_WR_COMPARE_SWAP = 5,
	PVRDMAD_WR_FETCH_ADD = 6,
	PVRDMAD_WR_SEND_INVALIDATE = 8,
	PVRDMAD_WR_LOCAL_INVALIDATE = 10,
	PVRDMAD_WR_FAST_REGISTER = 11,
	PVRDMAD_WR_BIND_WINDOW = 14,
	PVRDMAD_WR_FLUSH = 0x20,
	PVRDMAD_WR_ATOMIC_WRITE = 0x21,
};

enum {
	PVRDMAD_SEND_FENCE = 1,
	PVRDMAD_SEND_SIGNALED = 2,
	PVRDMAD_SEND_SOLICITED = 4,
	PVRDMAD_SEND_INLINE = 8,
};

enum {
	PVRDMAD_ACCESS_LOCAL_WRITE = 1,
	PVRDMAD_ACCESS_REMOTE_WRITE = 2,
	PVRDMAD_ACCESS_REMOTE_READ = 4,
	PVRDMAD_ACCESS_REMOTE_ATOMIC = 8,
	PVRDMAD_ACCESS_MW_BIND = 16,
	PVRDMAD_ACCESS_ZERO_BASED = 32,
	PVRDMAD_ACCESS_FLUSH_GLOBAL = 256,
};

enum {
	PVRDMAD_FLUSH_GLOBAL = 1,
	PVRDMAD_FLUSH_PERSISTENT = 2,
	PVRDMAD_FLUSH_WHOLE_MR = 4,
};

struct pvrdmad_sge {
	__u64 addr;
	__u32 length;
	__u32 lkey;
};

/* The start of every WQE. In a receive WQE the SGEs follow it. */
struct pvrdmad_wqe {
	__u64 wr_id;
	__u32 num_sge;
	__u32 stamp;
};

struct pvrdmad_address_vector {
	__u32 port_pd;		/* port << 24 | PD handle */
	__u32 class_flow;	/* traffic class << 20 | flow label */
	__u8 dgid[16];
	__u8 src_path_bits;
	__u8 gid_index;
	__u8 stat_rate;
	__u8 hop_limit;
	__u8 dmac[6];
	__u8 reserved[6];
};

struct pvrdmad_rdma_operands {
	__u64 remote_addr;
	__u32 rkey;
	__u32 reserved;
};

struct pvrdmad_atomic_operands {
	__u64 remote_addr;
	__u64 compare_add;
	__u64 swap;
	__u32 rkey;
	__u32 reserved;
};

struct pvrdmad_fast_register_operands {
	__u64 iova_start;
	__u64 pdir_dma;
	__u32 page_shift;
	__u32 page_list_len;
	__u32 length;
	__u32 access_flags;
	__u32 rkey;
	__u32 reserved;
};

struct pvrdmad_bind_operands {
	__u64 address;
	__u64 length;
	__u32 rkey;
	__u32 mr_key;
	__u32 access_flags;
	__u32 reserved;
};

struct pvrdmad_flush_operands {
	__u64 remote_addr;
	__u32 rkey;
	__u32 length;
	__u32 flags;
	__u32 reserved;
};

struct pvrdmad_ud_operands {
	__u32 remote_qpn;
	__u32 remote_qkey;
	struct pvrdmad_address_vector av;
};

/* SGEs or inline bytes follow it. */
struct pvrdmad_send_wqe {
	struct pvrdmad_wqe header;
	__u32 opcode;
	__u32 send_flags;
	__u32 imm_or_rkey;	/* an immediate stays big-endian */
	__u32 reserved;
	union {
		struct pvrdmad_rdma_operands rdma;
		struct pvrdmad_atomic_operands atomic;
		struct pvrdmad_fast_register_operands fast_register;
		struct pvrdmad_bind_operands bind;
		struct pvrdmad_flush_operands flush;
		struct pvrdmad_ud_operands ud;
	};
};

/* Completions. Statuses have the numbers that verbs gives them. */

enum {
	PVRDMAD_WC_SEND = 0,
	PVRDMAD_WC_WRITE = 1,
	PVRDMAD_WC_READ = 2,
	PVRDMAD_WC_COMPARE_SWAP = 3,
	PVRDMAD_WC_FETCH_ADD = 4,
	PVRDMAD_WC_BIND_WINDOW = 5,
	PVRDMAD_WC_LOCAL_INVALIDATE = 7,
	PVRDMAD_WC_FAST_REGISTER = 8,
	PVRDMAD_WC_FLUSH = 0x20,
	PVRDMAD_WC_ATOMIC_WRITE = 0x21,
	PVRDMAD_WC_RECV = 128,
	PVRDMAD_WC_RECV_WRITE_IMM = 129,
};

enum {
	PVRDMAD_WC_GRH = 1,
	PVRDMAD_WC_WITH_IMM = 2,
	PVRDMAD_WC_WITH_INVALIDATE = 4,
	PVRDMAD_WC_WITH_VLAN = 32,
};

#define PVRDMAD_STATUS_FLUSHED 5

struct pvrdmad_cqe {
	__u64 wr_id;
	__u64 qp;		/* QP number << 32 | QP handle */
	__u32 opcode;
	__u32 status;
	__u32 byte_len;
	__u32 imm_or_rkey;
	__u32 src_qp;
	__u32 wc_flags;
	__u32 vendor_err;
	__u16 pkey_index;
	__u16 slid;
	__u8 sl;
	__u8 dlid_path_bits;
	__u8 port_num;
	__u8 smac[6];
	__u8 network_hdr_type;
	__u16 vlan_id;
	__u32 stamp;
};

/*
 * Commands. QP types, QP states, attribute masks, MTUs and port states have
 * the numbers that verbs gives them.
 */

enum {
	PVRDMAD_CMD_QUERY_PORT = 0,
	PVRDMAD_CMD_CREATE_PD = 2,
	PVRDMAD_CMD_DESTROY_PD = 3,
	PVRDMAD_CMD_CREATE_MR = 4,
	PVRDMAD_CMD_DESTROY_MR = 5,
	PVRDMAD_CMD_CREATE_CQ = 6,
	PVRDMAD_CMD_DESTROY_CQ = 8,
	PVRDMAD_CMD_CREATE_QP = 9,
	PVRDMAD_CMD_MODIFY_QP = 10,
	PVRDMAD_CMD_QUERY_QP = 11,
	PVRDMAD_CMD_DESTROY_QP = 12,
	PVRDMAD_CMD_CREATE_UC = 13,
	PVRDMAD_CMD_DESTROY_UC = 14,
	PVRDMAD_CMD_CREATE_BIND = 15,
	PVRDMAD_CMD_DESTROY_BIND = 16,
	PVRDMAD_CMD_CREATE_SRQ = 17,
	PVRDMAD_CMD_MODIFY_SRQ = 18,
	PVRDMAD_CMD_QUERY_SRQ = 19,
	PVRDMAD_CMD_DESTROY_SRQ = 20,
	PVRDMAD_CMD_HELLO = 0x100,
	PVRDMAD_CMD_GOODBYE = 0x101,
	PVRDMAD_CMD_HEARTBEAT = 0x102,
	PVRDMAD_CMD_SET_LINK = 0x103,
	PVRDMAD_CMD_QUERY_COUNTERS = 0x104,
	PVRDMAD_CMD_KEEP_STATE = 0x110,
	PVRDMAD_CMD_LOAD_MR = 0x120,
	PVRDMAD_CMD_REREGISTER_MR = 0x121,
	PVRDMAD_CMD_MOVE_CQ = 0x122,
	PVRDMAD_CMD_MOVE_SRQ = 0x123,
	PVRDMAD_CMD_ATTACH_TO_GROUP = 0x124,
	PVRDMAD_CMD_DETACH_FROM_GROUP = 0x125,
};

#define PVRDMAD_ACK 0x80000000u
#define PVRDMAD_RESPONSE_SIZE 256

/* A command's own request or response follows its header. */
struct pvrdmad_request_header {
	__u64 response;
	__u32 cmd;
	__u32 reserved;
};

struct pvrdmad_response_header {
	__u64 response;
	__u32 ack;
	__u8 err;
	__u8 reserved[3];
};

/*
 * The request of CREATE_PD (a context), QUERY_SRQ, LOAD_MR and every DESTROY but
 * DESTROY_BIND; the response of CREATE_UC, CREATE_PD and CREATE_SRQ.
 */
struct pvrdmad_handle {
	__u32 handle;
	__u32 reserved;
};

#define PVRDMAD_FEATURE_FAST_RINGS 1
#define PVRDMAD_FEATURE_LINK_STATE 2
#define PVRDMAD_FEATURE_COUNTERS 4
#define PVRDMAD_FEATURE_SEND_BITMAP 8
#define PVRDMAD_FEATURE_SAVED_STATE 0x80
#define PVRDMAD_FEATURE_LARGE_MRS 0x100
#define PVRDMAD_FEATURE_REREGISTRATION 0x200
#define PVRDMAD_FEATURE_WINDOWS 0x400
#define PVRDMAD_FEATURE_RESIZING 0x800
#define PVRDMAD_FEATURE_UC 0x1000
#define PVRDMAD_FEATURE_MULTICAST 0x2000
#define PVRDMAD_FEATURE_FLUSH 0x4000
#define PVRDMAD_FEATURE_ATOMIC_WRITE 0x8000
#define PVRDMAD_FEATURE_VERBS 0xff00	/* those eight */
#define PVRDMAD_ATOMIC_OPS 3		/* compare-swap and fetch-add */
#define PVRDMAD_BMME_FAST_REGISTER 7	/* with both invalidations */
#define PVRDMAD_GID_TYPE_ROCE_V2 2

struct pvrdmad_caps {
	__u64 fw_ver;
	__be64 node_guid;
	__be64 sys_image_guid;
	__u64 max_mr_size;
	__u64 page_size_cap;
	__u8 reserved0[24];
	__u32 vendor_id;
	__u32 vendor_part_id;
	__u32 hw_ver;
	__u32 max_qp;
	__u32 max_qp_wr;
	__u32 device_cap_flags;
	__u32 max_sge;
	__u32 max_sge_rd;
	__u32 max_cq;
	__u32 max_cqe;
	__u32 max_mr;
	__u32 max_pd;
	__u32 max_qp_rd_atom;
	__u32 reserved1;
	__u32 max_res_rd_atom;
	__u32 max_qp_init_rd_atom;
	__u8 reserved2[12];
	__u32 max_mw;
	__u8 reserved4[8];
	__u32 max_mcast_grp;
	__u32 max_mcast_qp_attach;
	__u32 max_total_mcast_qp_attach;
	__u32 max_ah;
	__u8 reserved3[8];
	__u32 max_srq;
	__u32 max_srq_wr;
	__u32 max_srq_sge;
	__u32 max_uar;
	__u32 gid_tbl_len;
	__u16 max_pkeys;
	__u8 local_ca_ack_delay;
	__u8 phys_port_cnt;
	__u8 mode;
	__u8 atomic_ops;
	__u8 bmme_flags;
	__u8 gid_types;
	__u32 max_fast_reg_page_list_len;
};

struct pvrdmad_hello {
	__u64 features;
};

struct pvrdmad_hello_response {
	__u64 features;
	__u32 max_inline_data;
	__u32 reserved;
	struct pvrdmad_caps caps;
};

struct pvrdmad_query_port {
	__u8 port_num;
	__u8 reserved[7];
};

struct pvrdmad_port_attr {
	__u32 state;
	__u32 max_mtu;
	__u32 active_mtu;
	__u32 gid_tbl_len;
	__u32 port_cap_flags;
	__u32 max_msg_sz;
	__u32 bad_pkey_cntr;
	__u32 qkey_viol_cntr;
	__u16 pkey_tbl_len;
	__u16 lid;
	__u16 sm_lid;
	__u8 lmc;
	__u8 max_vl_num;
	__u8 sm_sl;
	__u8 subnet_timeout;
	__u8 init_type_reply;
	__u8 active_width;
	__u8 active_speed;
	__u8 phys_state;
	__u8 reserved[2];
};

struct pvrdmad_set_link {
	__u32 is_up;
	__u32 reserved;
};

/* The most pages for saved state, and the longest page list that is copied there */
#define PVRDMAD_MAX_SAVED_PAGES 69632
#define PVRDMAD_SAVED_PAGE_LIST 26

struct pvrdmad_keep_state {
	__u64 pdir_dma;
	__u32 nchunks;
	__u32 reserved;
};

/* The response of QUERY_COUNTERS: totals since HELLO */
struct pvrdmad_port_counters {
	__u64 messages_sent;
	__u64 bytes_sent;
	__u64 messages_received;
	__u64 bytes_received;
	__u64 dropped_datagrams;
	__u64 error_completions;
	__u64 doorbells;
};

struct pvrdmad_create_uc {
	__u64 pfn;
};

enum {
	PVRDMAD_MR_USER = 0,
	PVRDMAD_MR_DMA = 1,
	PVRDMAD_MR_FAST = 2,
	PVRDMAD_MR_CHUNKED = 0x10,
	PVRDMAD_MR_WINDOW_1 = 0x11,
	PVRDMAD_MR_WINDOW_2 = 0x12,
};

struct pvrdmad_create_mr {
	__u64 start;
	__u64 length;
	__u64 pdir_dma;
	__u32 pd_handle;
	__u32 access_flags;
	__u32 flags;
	__u32 nchunks;
};

struct pvrdmad_create_mr_response {
	__u32 mr_handle;
	__u32 lkey;
	__u32 rkey;
	__u32 reserved;
};

struct pvrdmad_destroy_mr {
	__u32 handle;
	__u32 unless_bound;
};

struct pvrdmad_load_mr_response {
	__u32 is_complete;
	__u32 reserved;
};

enum {
	PVRDMAD_REREGISTER_TRANSLATION = 1,
	PVRDMAD_REREGISTER_PD = 2,
	PVRDMAD_REREGISTER_ACCESS = 4,
};

struct pvrdmad_reregister_mr {
	__u32 mr_handle;
	__u32 changes;
	__u32 pd_handle;
	__u32 access_flags;
	__u32 donor_handle;
	__u32 reserved;
};

/* The request of MOVE_CQ and MOVE_SRQ */
struct pvrdmad_resize_queue {
	__u64 pdir_dma;
	__u32 handle;
	__u32 entries;
	__u32 nchunks;
	__u32 reserved;
};

struct pvrdmad_group_attachment {
	__u32 qp_handle;
	__u32 reserved;
	__u8 gid[16];
};

struct pvrdmad_create_cq {
	__u64 pdir_dma;
	__u32 ctx_handle;
	__u32 cqe;
	__u32 nchunks;
	__u32 reserved;
};

struct pvrdmad_create_cq_response {
	__u32 cq_handle;
	__u32 cqe;
};

struct pvrdmad_qp_cap {
	__u32 max_send_wr;
	__u32 max_recv_wr;
	__u32 max_send_sge;
	__u32 max_recv_sge;
	__u32 max_inline_data;
};

struct pvrdmad_create_qp {
	__u64 pdir_dma;
	__u32 pd_handle;
	__u32 send_cq_handle;
	__u32 recv_cq_handle;
	__u32 srq_handle;
	struct pvrdmad_qp_cap cap;
	__u32 lkey;
	__u32 access_flags;
	__u16 total_chunks;
	__u16 send_chunks;
	__u16 max_atomic_arg;
	__u8 sq_sig_all;
	__u8 qp_type;
	__u8 is_srq;
	__u8 reserved[3];
};

struct pvrdmad_create_qp_response {
	__u32 qpn;
	__u32 qp_handle;
	struct pvrdmad_qp_cap cap;
};

struct pvrdmad_path {
	__u8 dgid[16];
	__u32 flow_label;
	__u8 sgid_index;
	__u8 hop_limit;
	__u8 traffic_class;
	__u8 reserved0;
	__u16 dlid;
	__u16 vlan_id;
	__u8 sl;
	__u8 src_path_bits;
	__u8 static_rate;
	__u8 ah_flags;
	__u8 port_num;
	__u8 dmac[6];
	__u8 reserved1;
};

/* Also the response of QUERY_QP */
struct pvrdmad_qp_attr {
	__u32 qp_state;
	__u32 cur_qp_state;
	__u32 path_mtu;
	__u32 path_mig_state;
	__u32 qkey;
	__u32 rq_psn;
	__u32 sq_psn;
	__u32 dest_qp_num;
	__u32 qp_access_flags;
	__u16 pkey_index;
	__u16 alt_pkey_index;
	__u8 en_sqd_async_notify;
	__u8 sq_draining;
	__u8 max_rd_atomic;
	__u8 max_dest_rd_atomic;
	__u8 min_rnr_timer;
	__u8 port_num;
	__u8 timeout;
	__u8 retry_cnt;
	__u8 rnr_retry;
	__u8 alt_port_num;
	__u8 alt_timeout;
	__u8 reserved0[5];
	struct pvrdmad_qp_cap cap;
	__u32 reserved1;
	struct pvrdmad_path path;
	struct pvrdmad_path alt_path;
};

struct pvrdmad_modify_qp {
	__u32 qp_handle;
	__u32 attr_mask;
	struct pvrdmad_qp_attr attr;
};

struct pvrdmad_query_qp {
	__u32 qp_handle;
	__u32 attr_mask;
};

#define PVRDMAD_NO_VLAN 0xfff

struct pvrdmad_create_bind {
	__u32 mtu;
	__u32 vlan;
	__u32 index;
	__u8 gid[16];
	__u8 gid_type;
	__u8 reserved[3];
};

struct pvrdmad_create_bind_with_mac {
	struct pvrdmad_create_bind bind;
	__u8 mac[6];
	__u8 reserved[2];
};

struct pvrdmad_destroy_bind {
	__u32 index;
	__u8 gid[16];
};

/* Also the response of QUERY_SRQ */
struct pvrdmad_srq_attr {
	__u32 max_wr;
	__u32 max_sge;
	__u32 srq_limit;
	__u32 reserved;
};

struct pvrdmad_create_srq {
	__u64 pdir_dma;
	__u32 pd_handle;
	__u32 nchunks;
	struct pvrdmad_srq_attr attr;
	__u8 srq_type;
	__u8 reserved[7];
};

#define PVRDMAD_SRQ_LIMIT 2

struct pvrdmad_modify_srq {
	__u32 srq_handle;
	__u32 attr_mask;
	struct pvrdmad_srq_attr attr;
};

#endif
