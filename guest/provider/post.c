// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Posting work. A list costs one lock and one fence, and rarely a doorbell. */

#include "provider.h"

static_assert(sizeof(struct ibv_sge) == sizeof(struct pvrdmad_sge) &&
	      offsetof(struct ibv_sge, lkey) == offsetof(struct pvrdmad_sge, lkey),
	      "SGEs are copied whole");
pv_same_value(PVRDMAD_SEND_FENCE, IBV_SEND_FENCE);
pv_same_value(PVRDMAD_SEND_SIGNALED, IBV_SEND_SIGNALED);
pv_same_value(PVRDMAD_SEND_SOLICITED, IBV_SEND_SOLICITED);
pv_same_value(PVRDMAD_SEND_INLINE, IBV_SEND_INLINE);
pv_same_value(PVRDMAD_WR_WRITE, IBV_WR_RDMA_WRITE);
pv_same_value(PVRDMAD_WR_WRITE_IMM, IBV_WR_RDMA_WRITE_WITH_IMM);
pv_same_value(PVRDMAD_WR_SEND, IBV_WR_SEND);
pv_same_value(PVRDMAD_WR_SEND_IMM, IBV_WR_SEND_WITH_IMM);
pv_same_value(PVRDMAD_WR_READ, IBV_WR_RDMA_READ);
pv_same_value(PVRDMAD_WR_COMPARE_SWAP, IBV_WR_ATOMIC_CMP_AND_SWP);
pv_same_value(PVRDMAD_WR_FETCH_ADD, IBV_WR_ATOMIC_FETCH_AND_ADD);

#define SEND_FLAGS (IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED | \
		    IBV_SEND_INLINE)

static inline int fill_datagram(struct pvrdmad_send_wqe *wqe,
				const struct ibv_send_wr *wr)
{
	if ((wr->opcode != IBV_WR_SEND && wr->opcode != IBV_WR_SEND_WITH_IMM) ||
	    !wr->wr.ud.ah)
		return EINVAL;
	wqe->ud.remote_qpn = wr->wr.ud.remote_qpn;
	wqe->ud.remote_qkey = wr->wr.ud.remote_qkey;
	wqe->ud.av = to_ah(wr->wr.ud.ah)->av;
	return 0;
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
		wqe->send_flags &= ~PVRDMAD_SEND_INLINE;
		/* fall through */
	case IBV_WR_RDMA_WRITE:
	case IBV_WR_RDMA_WRITE_WITH_IMM:
		wqe->rdma = (struct pvrdmad_rdma_operands){
			.remote_addr = wr->wr.rdma.remote_addr,
			.rkey = wr->wr.rdma.rkey,
		};
		return 0;
	case IBV_WR_ATOMIC_CMP_AND_SWP:
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		wqe->send_flags &= ~PVRDMAD_SEND_INLINE;
		wqe->atomic = (struct pvrdmad_atomic_operands){
			.remote_addr = wr->wr.atomic.remote_addr,
			.compare_add = wr->wr.atomic.compare_add,
			.swap = wr->wr.atomic.swap,
			.rkey = wr->wr.atomic.rkey,
		};
		return 0;
	default:
		return EINVAL;
	}
}

static inline int fill_inline(struct pvrdmad_send_wqe *wqe,
			      const struct ibv_send_wr *wr, uint32_t room)
{
	char *bytes = (char *)(wqe + 1);
	uint32_t length = 0;

	for (int i = 0; i < wr->num_sge; i++) {
		const struct ibv_sge *sge = &wr->sg_list[i];

		if (pvrdmad_rarely(sge->length > room - length))
			return EINVAL;
		memcpy(bytes + length, (void *)(uintptr_t)sge->addr, sge->length);
		length += sge->length;
	}
	wqe->header.num_sge = length;
	return 0;
}

static inline int post_one_send(struct pv_qp *qp, const struct ibv_send_wr *wr)
{
	struct pvrdmad_wq *queue = &qp->send.queue;
	struct pvrdmad_send_wqe *wqe;
	int err;

	if (pvrdmad_rarely((uint32_t)wr->num_sge > queue->max_sge))
		return EINVAL;
	wqe = pvrdmad_wq_reserve(queue);
	if (pvrdmad_rarely(!wqe))
		return ENOMEM;

	wqe->header.wr_id = wr->wr_id;
	wqe->opcode = wr->opcode;
	wqe->send_flags = wr->send_flags & SEND_FLAGS;
	wqe->imm_or_rkey = wr->invalidate_rkey;
	err = qp->verbs.qp_type == IBV_QPT_RC ? fill_connected(wqe, wr) :
						fill_datagram(wqe, wr);
	if (pvrdmad_rarely(err))
		return err;

	if (wqe->send_flags & PVRDMAD_SEND_INLINE) {
		err = fill_inline(wqe, wr, qp->max_inline_data);
		if (pvrdmad_rarely(err))
			return err;
	} else {
		wqe->header.num_sge = wr->num_sge;
		pvrdmad_copy_sges(wqe + 1, wr->sg_list, wr->num_sge);
	}
	pvrdmad_wq_publish(queue, &wqe->header);
	return 0;
}

static int post_send(struct ibv_qp *verbs, struct ibv_send_wr *wr,
		     struct ibv_send_wr **bad_wr)
{
	struct pv_qp *qp = to_qp(verbs);
	struct ibv_send_wr *unused;
	int err = 0;
	bool ring;

	if (pvrdmad_rarely(verbs->state < IBV_QPS_RTS)) {
		*bad_wr = wr;
		return EINVAL;
	}

	pthread_spin_lock(&qp->send.lock);
	while (wr && !(err = post_one_send(qp, wr)))
		wr = wr->next;
	ring = pvrdmad_wq_end_posts(&qp->send.queue);
	pthread_spin_unlock(&qp->send.lock);

	if (pvrdmad_rarely(ring))
		pv_ring_doorbell(ibv_cmd_post_send(verbs, NULL, &unused));
	if (pvrdmad_rarely(err))
		*bad_wr = wr;
	return err;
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
	.post_recv = post_recv,
	.post_srq_recv = post_srq_recv,
};
