// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Polling and arming CQs, by ibv_poll_cq() and by ibv_start_poll(). */

#include "provider.h"

/* IBV_WC_FLUSH and IBV_WC_ATOMIC_WRITE, which older headers lack */
enum { WC_FLUSH = 8, WC_ATOMIC_WRITE = 9 };

pv_same_value(PVRDMAD_WC_SEND, IBV_WC_SEND);
pv_same_value(PVRDMAD_WC_WRITE, IBV_WC_RDMA_WRITE);
pv_same_value(PVRDMAD_WC_READ, IBV_WC_RDMA_READ);
pv_same_value(PVRDMAD_WC_COMPARE_SWAP, IBV_WC_COMP_SWAP);
pv_same_value(PVRDMAD_WC_FETCH_ADD, IBV_WC_FETCH_ADD);
pv_same_value(PVRDMAD_WC_BIND_WINDOW, IBV_WC_BIND_MW);
pv_same_value(PVRDMAD_WC_RECV, IBV_WC_RECV);
pv_same_value(PVRDMAD_WC_RECV_WRITE_IMM, IBV_WC_RECV_RDMA_WITH_IMM);
pv_same_value(PVRDMAD_WC_GRH, IBV_WC_GRH);
pv_same_value(PVRDMAD_WC_WITH_IMM, IBV_WC_WITH_IMM);
pv_same_value(PVRDMAD_STATUS_FLUSHED, IBV_WC_WR_FLUSH_ERR);

static inline uint32_t wc_opcode(uint32_t opcode)
{
	switch (opcode) {
	case PVRDMAD_WC_LOCAL_INVALIDATE:
		return IBV_WC_LOCAL_INV;
	case PVRDMAD_WC_FLUSH:
		return WC_FLUSH;
	case PVRDMAD_WC_ATOMIC_WRITE:
		return WC_ATOMIC_WRITE;
	default:
		return opcode;
	}
}

static inline unsigned int wc_flags(uint32_t flags)
{
	return (flags & (PVRDMAD_WC_GRH | PVRDMAD_WC_WITH_IMM)) |
	       (flags & PVRDMAD_WC_WITH_INVALIDATE ? IBV_WC_WITH_INV : 0);
}

static inline void fill_wc(struct ibv_wc *wc, const struct pvrdmad_cqe *cqe)
{
	wc->wr_id = cqe->wr_id;
	wc->status = cqe->status;
	wc->opcode = wc_opcode(cqe->opcode);
	wc->vendor_err = cqe->vendor_err;
	wc->byte_len = cqe->byte_len;
	wc->invalidated_rkey = cqe->imm_or_rkey;
	wc->qp_num = pvrdmad_qp_number(cqe->qp);
	wc->src_qp = cqe->src_qp;
	wc->wc_flags = wc_flags(cqe->wc_flags);
	wc->pkey_index = cqe->pkey_index;
	wc->slid = cqe->slid;
	wc->sl = cqe->sl;
	wc->dlid_path_bits = cqe->dlid_path_bits;
}

static inline void end_and_unlock(struct pv_cq *cq, bool empty)
{
	bool ring = pvrdmad_cq_end_poll(&cq->queue, empty);

	pthread_spin_unlock(&cq->lock);
	if (pvrdmad_rarely(ring))
		pv_ring_doorbell(ibv_cmd_req_notify_cq(&cq->verbs.cq, 0));
}

static int poll_cq(struct ibv_cq *verbs, int wanted, struct ibv_wc *wc)
{
	struct pv_cq *cq = to_cq(verbs);
	const struct pvrdmad_cqe *cqe;
	int count = 0;

	pthread_spin_lock(&cq->lock);
	while (count < wanted && (cqe = pvrdmad_cq_take(&cq->queue)))
		fill_wc(&wc[count++], cqe);
	end_and_unlock(cq, !count);
	return count;
}

static int req_notify_cq(struct ibv_cq *verbs, int solicited_only)
{
	struct pv_cq *cq = to_cq(verbs);

	pthread_spin_lock(&cq->lock);
	pvrdmad_cq_arm(&cq->queue, solicited_only);
	pthread_spin_unlock(&cq->lock);
	return 0;
}

const struct verbs_context_ops pv_poll_ops = {
	.poll_cq = poll_cq,
	.req_notify_cq = req_notify_cq,
};

#define from_ex(p) container_of(p, struct pv_cq, verbs.cq_ex)

static inline int advance(struct pv_cq *cq)
{
	cq->current = pvrdmad_cq_take(&cq->queue);
	if (!cq->current)
		return ENOENT;
	cq->verbs.cq_ex.wr_id = cq->current->wr_id;
	cq->verbs.cq_ex.status = cq->current->status;
	return 0;
}

static int start_poll(struct ibv_cq_ex *ex, struct ibv_poll_cq_attr *attr)
{
	struct pv_cq *cq = from_ex(ex);
	int err;

	if (pvrdmad_rarely(attr->comp_mask))
		return EINVAL;
	pthread_spin_lock(&cq->lock);
	err = advance(cq);
	if (err)
		end_and_unlock(cq, true);
	return err;
}

static int next_poll(struct ibv_cq_ex *ex)
{
	struct pv_cq *cq = from_ex(ex);

	/* Free the last slot now: the caller may keep posting as it goes. */
	pvrdmad_cq_end_poll(&cq->queue, false);
	return advance(cq);
}

static void end_poll(struct ibv_cq_ex *ex)
{
	end_and_unlock(from_ex(ex), false);
}

#define DEFINE_READER(type, name, value)				\
	static type read_##name(struct ibv_cq_ex *ex)			\
	{								\
		const struct pvrdmad_cqe *cqe = from_ex(ex)->current;	\
		return value;						\
	}

DEFINE_READER(enum ibv_wc_opcode, opcode, wc_opcode(cqe->opcode))
DEFINE_READER(uint32_t, vendor_err, cqe->vendor_err)
DEFINE_READER(uint32_t, byte_len, cqe->byte_len)
DEFINE_READER(__be32, imm_data, cqe->imm_or_rkey)
DEFINE_READER(uint32_t, qp_num, pvrdmad_qp_number(cqe->qp))
DEFINE_READER(uint32_t, src_qp, cqe->src_qp)
DEFINE_READER(unsigned int, wc_flags, wc_flags(cqe->wc_flags))
DEFINE_READER(uint32_t, slid, cqe->slid)
DEFINE_READER(uint8_t, sl, cqe->sl)
DEFINE_READER(uint8_t, dlid_path_bits, cqe->dlid_path_bits)

void pv_enable_extended_polling(struct pv_cq *cq)
{
	struct ibv_cq_ex *ex = &cq->verbs.cq_ex;

	ex->start_poll = start_poll;
	ex->next_poll = next_poll;
	ex->end_poll = end_poll;
	ex->read_opcode = read_opcode;
	ex->read_vendor_err = read_vendor_err;
	ex->read_byte_len = read_byte_len;
	ex->read_imm_data = read_imm_data;
	ex->read_qp_num = read_qp_num;
	ex->read_src_qp = read_src_qp;
	ex->read_wc_flags = read_wc_flags;
	ex->read_slid = read_slid;
	ex->read_sl = read_sl;
	ex->read_dlid_path_bits = read_dlid_path_bits;
}
