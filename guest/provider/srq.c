// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Shared receive queues. */

#include "provider.h"

static struct ibv_srq *create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init)
{
	struct pv_context *context = to_context(pd->context);
	struct ib_uverbs_create_srq_resp response;
	struct {
		struct ibv_create_srq core;
		struct pvrdmad_create_ring_in in;
	} command;
	struct pvrdmad_array array;
	struct pv_srq *srq;
	int err;

	if (!pvrdmad_lay_out_srq(&array, &context->limits, init->attr.max_wr,
				 init->attr.max_sge))
		return pv_fail(NULL, EINVAL);
	srq = calloc(1, sizeof(*srq));
	if (!srq)
		return NULL;
	err = pv_ring_alloc(&srq->ring, pvrdmad_pages_through(&array));
	if (err)
		return pv_fail(srq, err);

	command.in.address = (uintptr_t)srq->ring.page0;
	err = ibv_cmd_create_srq(pd, &srq->verbs, init, &command.core,
				 sizeof(command), &response, sizeof(response));
	if (err) {
		pv_ring_free(&srq->ring);
		return pv_fail(srq, err);
	}
	pthread_spin_init(&srq->recv.lock, PTHREAD_PROCESS_PRIVATE);
	pvrdmad_wq_init(&srq->recv.queue, srq->ring.page0, &array, false,
			context->status);
	return &srq->verbs;
}

static int destroy_srq(struct ibv_srq *verbs)
{
	struct pv_srq *srq = to_srq(verbs);
	int err = ibv_cmd_destroy_srq(verbs);

	if (err)
		return err;
	pv_ring_free(&srq->ring);
	free(srq);
	return 0;
}

static int modify_srq(struct ibv_srq *verbs, struct ibv_srq_attr *attr, int mask)
{
	struct ibv_modify_srq command;

	if (mask & IBV_SRQ_MAX_WR)
		return pv_resize_srq(to_srq(verbs), attr, mask);
	return ibv_cmd_modify_srq(verbs, attr, mask, &command, sizeof(command));
}

static int query_srq(struct ibv_srq *verbs, struct ibv_srq_attr *attr)
{
	struct ibv_query_srq command;

	return ibv_cmd_query_srq(verbs, attr, &command, sizeof(command));
}

const struct verbs_context_ops pv_srq_ops = {
	.create_srq = create_srq,
	.destroy_srq = destroy_srq,
	.modify_srq = modify_srq,
	.query_srq = query_srq,
};
