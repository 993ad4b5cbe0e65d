// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Queue pairs: creating, modifying, querying and destroying them. */

#include "provider.h"

static void open_queue(struct pv_qp *qp, struct pv_wq *wq,
		       const struct pvrdmad_array *array, struct ibv_cq *verbs_cq)
{
	struct pv_cq *cq = to_cq(verbs_cq);

	pthread_spin_init(&wq->lock, PTHREAD_PROCESS_PRIVATE);
	pvrdmad_wq_init(&wq->queue, qp->ring.page0, array, wq == &qp->send,
			cq->queue.status);
	pthread_spin_lock(&cq->lock);
	pvrdmad_cq_attach(&cq->queue, &wq->queue, qp->id);
	pthread_spin_unlock(&cq->lock);
}

static int check_init_attr(const struct ibv_qp_init_attr_ex *init)
{
	if (init->qp_type != IBV_QPT_RC && init->qp_type != IBV_QPT_UC &&
	    init->qp_type != IBV_QPT_UD)
		return EOPNOTSUPP;
	if (init->comp_mask & ~(IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS |
				IBV_QP_INIT_ATTR_SEND_OPS_FLAGS))
		return EOPNOTSUPP;
	if (init->comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS && init->create_flags)
		return EOPNOTSUPP;
	if (!(init->comp_mask & IBV_QP_INIT_ATTR_PD) || !init->send_cq || !init->recv_cq)
		return EINVAL;
	return init->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS ?
	       pv_check_batch_ops(init) : 0;
}

static struct ibv_qp *create_qp_ex(struct ibv_context *context,
				   struct ibv_qp_init_attr_ex *init)
{
	struct {
		struct ibv_create_qp core;
		struct pvrdmad_create_ring_in in;
	} command;
	struct {
		struct ib_uverbs_create_qp_resp core;
		struct pvrdmad_create_qp_out out;
	} response;
	struct ibv_qp_init_attr_ex request = *init;
	int err = check_init_attr(init);
	struct pvrdmad_qp_layout layout;
	struct pvrdmad_qp_cap want;
	struct pv_qp *qp;

	if (err)
		return pv_fail(NULL, err);
	pvrdmad_copy_qp_cap(&want, &init->cap);
	if (!pvrdmad_lay_out_qp(&layout, &to_context(context)->limits, &want, init->srq))
		return pv_fail(NULL, EINVAL);
	qp = calloc(1, sizeof(*qp));
	if (!qp)
		return NULL;
	err = pv_ring_alloc(&qp->ring, pvrdmad_pages_through(&layout.recv));
	if (err)
		return pv_fail(qp, err);

	/* The command refuses even an empty set of flags. */
	request.comp_mask &= ~IBV_QP_INIT_ATTR_CREATE_FLAGS;
	command.in.address = (uintptr_t)qp->ring.page0;
	err = ibv_cmd_create_qp_ex(context, &qp->verbs, &request, &command.core,
				   sizeof(command), &response.core, sizeof(response));
	if (err) {
		pv_ring_free(&qp->ring);
		return pv_fail(qp, err);
	}

	init->cap = request.cap;
	qp->id = response.out.qp_id;
	qp->max_inline_data = layout.cap.max_inline_data;
	open_queue(qp, &qp->send, &layout.send, init->send_cq);
	if (to_context(context)->marks_posts)
		pvrdmad_wq_use_bitmap(&qp->send.queue, to_context(context)->send_bitmap.page0,
				      pvrdmad_qp_handle(qp->id));
	if (!init->srq)
		open_queue(qp, &qp->recv, &layout.recv, init->recv_cq);
	if (init->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)
		pv_enable_batches(qp);
	return &qp->verbs.qp;
}

static struct ibv_qp *create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
	struct ibv_qp_init_attr_ex extended = {
		.qp_context = init->qp_context,
		.send_cq = init->send_cq,
		.recv_cq = init->recv_cq,
		.srq = init->srq,
		.cap = init->cap,
		.qp_type = init->qp_type,
		.sq_sig_all = init->sq_sig_all,
		.comp_mask = IBV_QP_INIT_ATTR_PD,
		.pd = pd,
	};
	struct ibv_qp *qp = create_qp_ex(pd->context, &extended);

	if (qp)
		init->cap = extended.cap;
	return qp;
}

static void clean_cq(struct pv_qp *qp, struct pv_wq *wq, struct ibv_cq *verbs_cq,
		     bool detach)
{
	struct pv_cq *cq = to_cq(verbs_cq);

	pthread_spin_lock(&cq->lock);
	pvrdmad_cq_discard(&cq->queue, qp->id);
	if (detach)
		pvrdmad_cq_detach(&wq->queue);
	pthread_spin_unlock(&cq->lock);
}

static void clean_cqs(struct pv_qp *qp, bool detach)
{
	clean_cq(qp, &qp->send, qp->verbs.qp.send_cq, detach);
	clean_cq(qp, &qp->recv, qp->verbs.qp.recv_cq, detach);
}

static int destroy_qp(struct ibv_qp *verbs)
{
	struct pv_qp *qp = to_qp(verbs);
	int err = ibv_cmd_destroy_qp(verbs);

	if (err)
		return err;
	clean_cqs(qp, true);
	pv_ring_free(&qp->ring);
	free(qp);
	return 0;
}

static int modify_qp(struct ibv_qp *verbs, struct ibv_qp_attr *attr, int mask)
{
	struct ibv_modify_qp command = {};
	int err = ibv_cmd_modify_qp(verbs, attr, mask, &command, sizeof(command));

	if (!err && (mask & IBV_QP_STATE) && attr->qp_state == IBV_QPS_RESET)
		clean_cqs(to_qp(verbs), false);
	return err;
}

static int query_qp(struct ibv_qp *verbs, struct ibv_qp_attr *attr, int mask,
		    struct ibv_qp_init_attr *init)
{
	struct ibv_query_qp command;

	return ibv_cmd_query_qp(verbs, attr, mask, init, &command, sizeof(command));
}

const struct verbs_context_ops pv_qp_ops = {
	.create_qp = create_qp,
	.create_qp_ex = create_qp_ex,
	.destroy_qp = destroy_qp,
	.modify_qp = modify_qp,
	.query_qp = query_qp,
	.attach_mcast = ibv_cmd_attach_mcast,
	.detach_mcast = ibv_cmd_detach_mcast,
};
