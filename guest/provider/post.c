// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Posting lists of work. A list costs one lock and one fence, and rarely a doorbell. */

#include "send.h"

static inline int fill_datagram(struct pvrdmad_send_wqe *wqe,
				const struct ibv_send_wr *wr)
{
	if (pvrdmad_rarely(!pv_is_plain_send(wr->opcode)))
		return EINVAL;
	return pv_set_destination(wqe, wr->wr.ud.ah, wr->wr.ud.remote_qpn,
				  wr->wr.ud.remote_qkey);
}

static inline int fill_connected(struct pvrdmad_send_wqe *wqe,
				 const struct ibv_send_wr *wr)
{
	switch (wr->opcode) {
	case IBV_WR_SEND:
	case IBV_WR_SEND_WITH_IMM:
		return 0;
	case IBV_WR_SEND_WITH_INV:
		wqe->opcode = PVRDMAD_WR_SEND_INVALIDATE;
		return 0;
	case IBV_WR_RDMA_READ:
	case IBV_WR_RDMA_WRITE:
	case IBV_WR_RDMA_WRITE_WITH_IMM:
		wqe->rdma = (struct pvrdmad_rdma_operands){
			.remote_addr = wr->wr.rdma.remote_addr,
			.rkey = wr->wr.rdma.rkey,
		};
		return 0;
	case IBV_WR_ATOMIC_CMP_AND_SWP:
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		wqe->atomic = (struct pvrdmad_atomic_operands){
			.remote_addr = wr->wr.atomic.remote_addr,
			.compare_add = wr->wr.atomic.compare_add,
			.swap = wr->wr.atomic.swap,
			.rkey = wr->wr.atomic.rkey,
		};
		return 0;
	case IBV_WR_LOCAL_INV:
		wqe->opcode = PVRDMAD_WR_LOCAL_INVALIDATE;
		return 0;
	case IBV_WR_BIND_MW:
		if (!wr->bind_mw.mw || wr->bind_mw.mw->type != IBV_MW_TYPE_2)
			return EINVAL;
		wqe->opcode = PVRDMAD_WR_BIND_WINDOW;
		pv_set_binding(wqe, wr->bind_mw.mw, wr->bind_mw.rkey, &wr->bind_mw.bind_info);
		return 0;
	default:
		return EINVAL;
	}
}

static inline int fill_data(const struct pv_qp *qp, struct pvrdmad_send_wqe *wqe,
			    const struct ibv_send_wr *wr)
{
	int err = 0;

	/* Programs leave the list of such a request unset. */
	if (pvrdmad_rarely(wr->opcode == IBV_WR_LOCAL_INV || wr->opcode == IBV_WR_BIND_MW))
		return 0;
	if (!(wr->send_flags & IBV_SEND_INLINE) || !pv_may_be_inline(wqe->opcode))
		return pv_set_sges(qp, wqe, wr->sg_list, wr->num_sge);

	for (int i = 0; i < wr->num_sge && !err; i++)
		err = pv_append_inline(qp, wqe, (void *)(uintptr_t)wr->sg_list[i].addr,
				       wr->sg_list[i].length);
	return err;
}

static inline int post_one_send(struct pv_qp *qp, const struct ibv_send_wr *wr)
{
	struct pvrdmad_send_wqe *wqe = pvrdmad_wq_reserve(&qp->send.queue);
	int err;

	if (pvrdmad_rarely(!wqe))
		return ENOMEM;
	pv_set_header(wqe, wr->wr_id, wr->opcode, wr->send_flags, wr->invalidate_rkey);
	err = pv_is_datagram(qp) ? fill_datagram(wqe, wr) : fill_connected(wqe, wr);
	if (!err)
		err = fill_data(qp, wqe, wr);
	if (!err)
		pvrdmad_wq_publish(&qp->send.queue, &wqe->header);
	return err;
}

static int post_send(struct ibv_qp *verbs, struct ibv_send_wr *wr,
		     struct ibv_send_wr **bad_wr)
{
	struct pv_qp *qp = to_qp(verbs);
	int err = 0;

	if (pvrdmad_rarely(!pv_may_send(qp))) {
		*bad_wr = wr;
		return EINVAL;
	}

	pthread_spin_lock(&qp->send.lock);
	while (wr && !(err = post_one_send(qp, wr)))
		wr = wr->next;
	pv_end_sends_and_unlock(qp);

	if (pvrdmad_rarely(err))
		*bad_wr = wr;
	return err;
}

/* For a window of type 1, whose next key is ours to choose */
static int bind_mw(struct ibv_qp *verbs, struct ibv_mw *mw, struct ibv_mw_bind *bind)
{
	uint32_t rkey = ibv_inc_rkey(mw->rkey);
	struct pv_qp *qp = to_qp(verbs);
	struct pvrdmad_send_wqe *wqe;

	if (!pv_may_send(qp) || pv_is_datagram(qp) ||
	    bind->bind_info.mw_access_flags & IBV_ACCESS_ZERO_BASED)
		return EINVAL;

	pthread_spin_lock(&qp->send.lock);
	wqe = pvrdmad_wq_reserve(&qp->send.queue);
	if (wqe) {
		pv_set_header(wqe, bind->wr_id, PVRDMAD_WR_BIND_WINDOW, bind->send_flags, 0);
		pv_set_binding(wqe, mw, rkey, &bind->bind_info);
		pvrdmad_wq_publish(&qp->send.queue, &wqe->header);
		mw->rkey = rkey;
	}
	pv_end_sends_and_unlock(qp);
	return wqe ? 0 : ENOMEM;
}

/* Sets *ring if the device wants the queue's doorbell. */
static inline int post_receives(struct pv_wq *wq, struct ibv_recv_wr *wr,
				struct ibv_recv_wr **bad_wr, bool *ring)
{
	int err = 0;

	pthread_spin_lock(&wq->lock);
	while (wr && !(err = pvrdmad_wq_post_recv(&wq->queue, wr->wr_id,
						  wr->sg_list, wr->num_sge)))
		wr = wr->next;
	*ring = pvrdmad_wq_end_posts(&wq->queue);
	pthread_spin_unlock(&wq->lock);

	if (pvrdmad_rarely(err))
		*bad_wr = wr;
	return err;
}

static int post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *wr,
		     struct ibv_recv_wr **bad_wr)
{
	struct ibv_recv_wr *unused;
	bool ring;
	int err;

	if (pvrdmad_rarely(verbs->state == IBV_QPS_RESET || verbs->srq)) {
		*bad_wr = wr;
		return EINVAL;
	}
	err = post_receives(&to_qp(verbs)->recv, wr, bad_wr, &ring);
	if (pvrdmad_rarely(ring))
		pv_ring_doorbell(ibv_cmd_post_recv(verbs, NULL, &unused));
	return err;
}

static int post_srq_recv(struct ibv_srq *verbs, struct ibv_recv_wr *wr,
			 struct ibv_recv_wr **bad_wr)
{
	struct ibv_recv_wr *unused;
	bool ring;
	int err;

	err = post_receives(&to_srq(verbs)->recv, wr, bad_wr, &ring);
	if (pvrdmad_rarely(ring))
		pv_ring_doorbell(ibv_cmd_post_srq_recv(verbs, NULL, &unused));
	return err;
}

const struct verbs_context_ops pv_post_ops = {
	.post_send = post_send,
	.bind_mw = bind_mw,
	.post_recv = post_recv,
	.post_srq_recv = post_srq_recv,
};
