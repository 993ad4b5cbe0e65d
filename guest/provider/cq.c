// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Completion queues: creating, polling and arming them. */

#include "provider.h"

/* The opcodes that differ belong to work that only the kernel may post. */
pv_same_value(PVRDMAD_WC_SEND, IBV_WC_SEND);
pv_same_value(PVRDMAD_WC_WRITE, IBV_WC_RDMA_WRITE);
pv_same_value(PVRDMAD_WC_READ, IBV_WC_RDMA_READ);
pv_same_value(PVRDMAD_WC_COMPARE_SWAP, IBV_WC_COMP_SWAP);
pv_same_value(PVRDMAD_WC_FETCH_ADD, IBV_WC_FETCH_ADD);
pv_same_value(PVRDMAD_WC_RECV, IBV_WC_RECV);
pv_same_value(PVRDMAD_WC_RECV_WRITE_IMM, IBV_WC_RECV_RDMA_WITH_IMM);
pv_same_value(PVRDMAD_WC_GRH, IBV_WC_GRH);
pv_same_value(PVRDMAD_WC_WITH_IMM, IBV_WC_WITH_IMM);
pv_same_value(PVRDMAD_STATUS_FLUSHED, IBV_WC_WR_FLUSH_ERR);

static struct ibv_cq *create_cq(struct ibv_context *verbs, int entries,
				struct ibv_comp_channel *channel, int vector)
{
	struct pv_context *context = to_context(verbs);
	struct ib_uverbs_create_cq_resp response;
	struct {
		struct ibv_create_cq core;
		struct pvrdmad_create_ring_in in;
	} command;
	struct pvrdmad_array array;
	struct pv_cq *cq;
	int err;

	if (!pvrdmad_lay_out_cq(&array, &context->limits, entries))
		return pv_fail(NULL, EINVAL);
	cq = calloc(1, sizeof(*cq));
	if (!cq)
		return NULL;
	err = pv_ring_alloc(&cq->ring, pvrdmad_pages_through(&array));
	if (err)
		return pv_fail(cq, err);

	command.in.address = (uintptr_t)cq->ring.page0;
	err = ibv_cmd_create_cq(verbs, array.entries, channel, vector, &cq->verbs,
				&command.core, sizeof(command), &response,
				sizeof(response));
	if (err) {
		pv_ring_free(&cq->ring);
		return pv_fail(cq, err);
	}
	pthread_spin_init(&cq->lock, PTHREAD_PROCESS_PRIVATE);
	pvrdmad_cq_init(&cq->queue, cq->ring.page0, &array, context->status);
	return &cq->verbs;
}

static int destroy_cq(struct ibv_cq *verbs)
{
	struct pv_cq *cq = to_cq(verbs);
	int err = ibv_cmd_destroy_cq(verbs);

	if (err)
		return err;
	pv_ring_free(&cq->ring);
	free(cq);
	return 0;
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
	wc->opcode = cqe->opcode;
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

static int poll_cq(struct ibv_cq *verbs, int wanted, struct ibv_wc *wc)
{
	struct pv_cq *cq = to_cq(verbs);
	const struct pvrdmad_cqe *cqe;
	int count = 0;
	bool ring;

	pthread_spin_lock(&cq->lock);
	while (count < wanted && (cqe = pvrdmad_cq_take(&cq->queue)))
		fill_wc(&wc[count++], cqe);
	ring = wanted > 0 && pvrdmad_cq_end_poll(&cq->queue, !count);
	pthread_spin_unlock(&cq->lock);

	if (pvrdmad_rarely(ring))
		pv_ring_doorbell(ibv_cmd_req_notify_cq(verbs, 0));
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

const struct verbs_context_ops pv_cq_ops = {
	.create_cq = create_cq,
	.destroy_cq = destroy_cq,
	.poll_cq = poll_cq,
	.req_notify_cq = req_notify_cq,
};
