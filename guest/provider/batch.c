// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The ibv_wr_*() way of posting sends. WQEs are built in place and stamped only
 * at the end, so a batch that fails or is aborted leaves nothing behind.
 */

#include "send.h"

#define UD_OPS (IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM)
#define WINDOW_OPS (IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV)
#define UC_OPS (UD_OPS | WINDOW_OPS | IBV_QP_EX_WITH_RDMA_WRITE | \
		IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM)
#define ATOMIC_OPS (IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD)
#define RC_OPS (UC_OPS | ATOMIC_OPS | IBV_QP_EX_WITH_SEND_WITH_INV | IBV_QP_EX_WITH_RDMA_READ)

/* The kernel's bits of device_cap_flags_ex, for which libibverbs has no names */
#define CAN_FLUSH_GLOBALLY (1ull << 38)
#define CAN_WRITE_ATOMICALLY (1ull << 40)

#define from_ex(p) container_of(p, struct pv_qp, verbs.qp_ex)

static void start(struct ibv_qp_ex *ex)
{
	struct pv_qp *qp = from_ex(ex);

	pthread_spin_lock(&qp->send.lock);
	qp->batch = (struct pv_batch){
		.first = qp->send.queue.tail,
		.error = pv_may_send(qp) ? 0 : EINVAL,
	};
}

static void abort_batch(struct ibv_qp_ex *ex)
{
	struct pv_qp *qp = from_ex(ex);

	qp->send.queue.tail = qp->batch.first;
	pthread_spin_unlock(&qp->send.lock);
}

static int complete(struct ibv_qp_ex *ex)
{
	struct pv_qp *qp = from_ex(ex);
	struct pvrdmad_wq *queue = &qp->send.queue;
	uint32_t end = queue->tail;
	int err = qp->batch.error;

	if (pvrdmad_rarely(err)) {
		abort_batch(ex);
		return err;
	}
	for (queue->tail = qp->batch.first; queue->tail != end;)
		pvrdmad_wq_publish(queue, pvrdmad_wq_slot(queue, queue->tail));
	pv_end_sends_and_unlock(qp);
	return 0;
}

static inline void note(struct pv_qp *qp, int err)
{
	if (pvrdmad_rarely(err)) {
		qp->batch.error = err;
		qp->batch.current = NULL;
	}
}

/* The next WQE, or NULL once the batch has failed */
static inline struct pvrdmad_send_wqe *begin(struct ibv_qp_ex *ex, uint32_t opcode,
					     uint32_t imm_or_rkey)
{
	struct pv_qp *qp = from_ex(ex);

	if (pvrdmad_rarely(qp->batch.error))
		return NULL;
	qp->batch.current = pvrdmad_wq_reserve(&qp->send.queue);
	if (!qp->batch.current) {
		note(qp, ENOMEM);
	} else if (pv_is_datagram(qp) && !pv_is_plain_send(opcode)) {
		note(qp, EINVAL);
	} else {
		pv_set_header(qp->batch.current, ex->wr_id, opcode, ex->wr_flags,
			      imm_or_rkey);
		qp->send.queue.tail++;
	}
	return qp->batch.current;
}

static inline void begin_rdma(struct ibv_qp_ex *ex, uint32_t opcode, uint32_t rkey,
			      uint64_t address, __be32 immediate)
{
	struct pvrdmad_send_wqe *wqe = begin(ex, opcode, immediate);

	if (wqe)
		wqe->rdma = (struct pvrdmad_rdma_operands){ address, rkey };
}

static inline void begin_atomic(struct ibv_qp_ex *ex, uint32_t opcode, uint32_t rkey,
				uint64_t address, uint64_t compare_add, uint64_t swap)
{
	struct pvrdmad_send_wqe *wqe = begin(ex, opcode, 0);

	if (wqe)
		wqe->atomic = (struct pvrdmad_atomic_operands){
			address, compare_add, swap, rkey
		};
}

static void send_plain(struct ibv_qp_ex *ex)
{
	begin(ex, PVRDMAD_WR_SEND, 0);
}

static void send_imm(struct ibv_qp_ex *ex, __be32 immediate)
{
	begin(ex, PVRDMAD_WR_SEND_IMM, immediate);
}

static void send_inv(struct ibv_qp_ex *ex, uint32_t rkey)
{
	begin(ex, PVRDMAD_WR_SEND_INVALIDATE, rkey);
}

static void rdma_write(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t address)
{
	begin_rdma(ex, PVRDMAD_WR_WRITE, rkey, address, 0);
}

static void rdma_write_imm(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t address,
			   __be32 immediate)
{
	begin_rdma(ex, PVRDMAD_WR_WRITE_IMM, rkey, address, immediate);
}

static void rdma_read(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t address)
{
	begin_rdma(ex, PVRDMAD_WR_READ, rkey, address, 0);
}

static void compare_swap(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t address,
			 uint64_t compare, uint64_t swap)
{
	begin_atomic(ex, PVRDMAD_WR_COMPARE_SWAP, rkey, address, compare, swap);
}

static void fetch_add(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t address,
		      uint64_t add)
{
	begin_atomic(ex, PVRDMAD_WR_FETCH_ADD, rkey, address, add, 0);
}

static void bind_mw(struct ibv_qp_ex *ex, struct ibv_mw *mw, uint32_t rkey,
		    const struct ibv_mw_bind_info *info)
{
	struct pvrdmad_send_wqe *wqe = begin(ex, PVRDMAD_WR_BIND_WINDOW, 0);

	if (wqe && mw->type == IBV_MW_TYPE_2)
		pv_set_binding(wqe, mw, rkey, info);
	else if (wqe)
		note(from_ex(ex), EINVAL);
}

static void local_inv(struct ibv_qp_ex *ex, uint32_t rkey)
{
	begin(ex, PVRDMAD_WR_LOCAL_INVALIDATE, rkey);
}

#ifdef HAVE_WR_ATOMIC_WRITE
static void atomic_write(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t address,
			 const void *bytes)
{
	uint64_t value;

	memcpy(&value, bytes, sizeof(value));
	begin_atomic(ex, PVRDMAD_WR_ATOMIC_WRITE, rkey, address, 0, value);
}
#endif

#ifdef HAVE_WR_FLUSH
pv_same_value(PVRDMAD_FLUSH_GLOBAL, IBV_FLUSH_GLOBAL);
pv_same_value(PVRDMAD_FLUSH_PERSISTENT, IBV_FLUSH_PERSISTENT);

static void flush(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t address, size_t length,
		  uint8_t type, uint8_t level)
{
	struct pvrdmad_send_wqe *wqe = begin(ex, PVRDMAD_WR_FLUSH, 0);
	bool whole = level == IBV_FLUSH_MR;

	if (!wqe)
		return;
	if (type & ~(IBV_FLUSH_GLOBAL | IBV_FLUSH_PERSISTENT) ||
	    (!whole && (level != IBV_FLUSH_RANGE || length > UINT32_MAX)))
		note(from_ex(ex), EINVAL);
	wqe->flush = (struct pvrdmad_flush_operands){
		address, rkey, length, type | (whole ? PVRDMAD_FLUSH_WHOLE_MR : 0)
	};
}
#endif

static void set_ud_addr(struct ibv_qp_ex *ex, struct ibv_ah *ah, uint32_t qpn,
			uint32_t qkey)
{
	struct pv_qp *qp = from_ex(ex);

	if (qp->batch.current)
		note(qp, pv_is_datagram(qp) ?
			 pv_set_destination(qp->batch.current, ah, qpn, qkey) : EINVAL);
}

static void set_sge_list(struct ibv_qp_ex *ex, size_t count, const struct ibv_sge *sges)
{
	struct pv_qp *qp = from_ex(ex);

	if (qp->batch.current)
		note(qp, pv_set_sges(qp, qp->batch.current, sges, count));
}

static void set_sge(struct ibv_qp_ex *ex, uint32_t lkey, uint64_t address,
		    uint32_t length)
{
	set_sge_list(ex, 1, &(struct ibv_sge){ address, length, lkey });
}

static void set_inline_data(struct ibv_qp_ex *ex, void *bytes, size_t length)
{
	struct pv_qp *qp = from_ex(ex);
	struct pvrdmad_send_wqe *wqe = qp->batch.current;

	if (wqe)
		note(qp, pv_may_be_inline(wqe->opcode) ?
			 pv_append_inline(qp, wqe, bytes, length) : EINVAL);
}

static void set_inline_data_list(struct ibv_qp_ex *ex, size_t count,
				 const struct ibv_data_buf *pieces)
{
	for (size_t i = 0; i < count; i++)
		set_inline_data(ex, pieces[i].addr, pieces[i].length);
}

/* All that an RC QP of this device can do */
static uint64_t device_ops(const struct ibv_device_attr_ex *device)
{
	uint64_t ops = RC_OPS;

	if (device->orig_attr.atomic_cap == IBV_ATOMIC_NONE)
		ops &= ~ATOMIC_OPS;
	if (!(device->orig_attr.device_cap_flags & IBV_DEVICE_MEM_WINDOW))
		ops &= ~WINDOW_OPS;
#ifdef HAVE_WR_ATOMIC_WRITE
	if (device->device_cap_flags_ex & CAN_WRITE_ATOMICALLY)
		ops |= IBV_QP_EX_WITH_ATOMIC_WRITE;
#endif
#ifdef HAVE_WR_FLUSH
	if (device->device_cap_flags_ex & CAN_FLUSH_GLOBALLY)
		ops |= IBV_QP_EX_WITH_FLUSH;
#endif
	return ops;
}

int pv_check_batch_ops(const struct ibv_qp_init_attr_ex *init)
{
	struct ibv_device_attr_ex device;
	int err = ibv_query_device_ex(init->pd->context, NULL, &device);
	uint64_t offered;

	if (err)
		return err;
	offered = device_ops(&device);
	if (init->qp_type != IBV_QPT_RC)
		offered &= init->qp_type == IBV_QPT_UC ? UC_OPS : UD_OPS;
	return init->send_ops_flags & ~offered ? EOPNOTSUPP : 0;
}

void pv_enable_batches(struct pv_qp *qp)
{
	struct ibv_qp_ex *ex = &qp->verbs.qp_ex;

	qp->verbs.comp_mask |= VERBS_QP_EX;
	ex->wr_start = start;
	ex->wr_complete = complete;
	ex->wr_abort = abort_batch;
	ex->wr_send = send_plain;
	ex->wr_send_imm = send_imm;
	ex->wr_send_inv = send_inv;
	ex->wr_rdma_write = rdma_write;
	ex->wr_rdma_write_imm = rdma_write_imm;
	ex->wr_rdma_read = rdma_read;
	ex->wr_atomic_cmp_swp = compare_swap;
	ex->wr_atomic_fetch_add = fetch_add;
	ex->wr_bind_mw = bind_mw;
	ex->wr_local_inv = local_inv;
#ifdef HAVE_WR_ATOMIC_WRITE
	ex->wr_atomic_write = atomic_write;
#endif
#ifdef HAVE_WR_FLUSH
	ex->wr_flush = flush;
#endif
	ex->wr_set_ud_addr = set_ud_addr;
	ex->wr_set_sge = set_sge;
	ex->wr_set_sge_list = set_sge_list;
	ex->wr_set_inline_data = set_inline_data;
	ex->wr_set_inline_data_list = set_inline_data_list;
}
