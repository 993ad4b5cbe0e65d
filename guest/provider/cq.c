// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Creating and destroying completion queues. */

#include "provider.h"

static int check_init_attr(const struct ibv_cq_init_attr_ex *init)
{
	if (init->wc_flags & ~IBV_WC_STANDARD_FLAGS ||
	    init->comp_mask & ~IBV_CQ_INIT_ATTR_MASK_FLAGS)
		return EOPNOTSUPP;
	/* Being single-threaded is a promise that we are free to ignore. */
	if (init->comp_mask && init->flags & ~IBV_CREATE_CQ_ATTR_SINGLE_THREADED)
		return EOPNOTSUPP;
	return 0;
}

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *verbs,
				      struct ibv_cq_init_attr_ex *init)
{
	struct pv_context *context = to_context(verbs);
	struct ib_uverbs_create_cq_resp response;
	struct {
		struct ibv_create_cq core;
		struct pvrdmad_create_ring_in in;
	} command;
	int err = check_init_attr(init);
	struct pvrdmad_array array;
	struct pv_cq *cq;

	if (err)
		return pv_fail(NULL, err);
	if (!pvrdmad_lay_out_cq(&array, &context->limits, init->cqe))
		return pv_fail(NULL, EINVAL);
	cq = calloc(1, sizeof(*cq));
	if (!cq)
		return NULL;
	err = pv_ring_alloc(&cq->ring, pvrdmad_pages_through(&array));
	if (err)
		return pv_fail(cq, err);

	command.in.address = (uintptr_t)cq->ring.page0;
	err = ibv_cmd_create_cq(verbs, array.entries, init->channel,
				init->comp_vector, &cq->verbs.cq, &command.core,
				sizeof(command), &response, sizeof(response));
	if (err) {
		pv_ring_free(&cq->ring);
		return pv_fail(cq, err);
	}
	pthread_spin_init(&cq->lock, PTHREAD_PROCESS_PRIVATE);
	pvrdmad_cq_init(&cq->queue, cq->ring.page0, &array, context->status);
	pv_enable_extended_polling(cq);
	return &cq->verbs.cq_ex;
}

static struct ibv_cq *create_cq(struct ibv_context *verbs, int entries,
				struct ibv_comp_channel *channel, int vector)
{
	struct ibv_cq_init_attr_ex init = {
		.cqe = entries,
		.channel = channel,
		.comp_vector = vector,
	};

	return ibv_cq_ex_to_cq(create_cq_ex(verbs, &init));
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

const struct verbs_context_ops pv_cq_ops = {
	.create_cq = create_cq,
	.create_cq_ex = create_cq_ex,
	.resize_cq = pv_resize_cq,
	.destroy_cq = destroy_cq,
};
