/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Filling in send WQEs, for both ways of posting. Errors are errno values. */
#ifndef PV_SEND_H
#define PV_SEND_H

#include "provider.h"

static_assert(sizeof(struct ibv_sge) == sizeof(struct pvrdmad_sge) &&
	      offsetof(struct ibv_sge, lkey) == offsetof(struct pvrdmad_sge, lkey),
	      "SGEs are copied whole");
pv_same_value(PVRDMAD_SEND_FENCE, IBV_SEND_FENCE);
pv_same_value(PVRDMAD_SEND_SIGNALED, IBV_SEND_SIGNALED);
pv_same_value(PVRDMAD_SEND_SOLICITED, IBV_SEND_SOLICITED);
pv_same_value(PVRDMAD_WR_WRITE, IBV_WR_RDMA_WRITE);
pv_same_value(PVRDMAD_WR_WRITE_IMM, IBV_WR_RDMA_WRITE_WITH_IMM);
pv_same_value(PVRDMAD_WR_SEND, IBV_WR_SEND);
pv_same_value(PVRDMAD_WR_SEND_IMM, IBV_WR_SEND_WITH_IMM);
pv_same_value(PVRDMAD_WR_READ, IBV_WR_RDMA_READ);
pv_same_value(PVRDMAD_WR_COMPARE_SWAP, IBV_WR_ATOMIC_CMP_AND_SWP);
pv_same_value(PVRDMAD_WR_FETCH_ADD, IBV_WR_ATOMIC_FETCH_AND_ADD);
pv_same_value(PVRDMAD_ACCESS_ZERO_BASED, IBV_ACCESS_ZERO_BASED);

/* The device takes sends from RTS on, and flushes them in the error states. */
static inline bool pv_may_send(const struct pv_qp *qp)
{
	return qp->verbs.qp.state >= IBV_QPS_RTS;
}

static inline bool pv_is_datagram(const struct pv_qp *qp)
{
	return qp->verbs.qp.qp_type == IBV_QPT_UD;
}

static inline bool pv_is_plain_send(uint32_t opcode)
{
	return opcode == PVRDMAD_WR_SEND || opcode == PVRDMAD_WR_SEND_IMM;
}

static inline bool pv_may_be_inline(uint32_t opcode)
{
	return opcode < PVRDMAD_WR_READ || opcode == PVRDMAD_WR_SEND_INVALIDATE;
}

/* Starts a WQE that has no data. */
static inline void pv_set_header(struct pvrdmad_send_wqe *wqe, uint64_t wr_id,
				 uint32_t opcode, unsigned int flags,
				 uint32_t imm_or_rkey)
{
	wqe->header.wr_id = wr_id;
	wqe->header.num_sge = 0;
	wqe->opcode = opcode;
	wqe->send_flags = flags &
			  (IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED);
	wqe->imm_or_rkey = imm_or_rkey;
}

static inline int pv_set_destination(struct pvrdmad_send_wqe *wqe,
				     struct ibv_ah *ah, uint32_t qpn, uint32_t qkey)
{
	if (pvrdmad_rarely(!ah))
		return EINVAL;
	wqe->ud.remote_qpn = qpn;
	wqe->ud.remote_qkey = qkey;
	wqe->ud.av = to_ah(ah)->av;
	return 0;
}

/* Only the low byte of `rkey` counts, since the rest names the window. */
static inline void pv_set_binding(struct pvrdmad_send_wqe *wqe, const struct ibv_mw *mw,
				  uint32_t rkey, const struct ibv_mw_bind_info *info)
{
	wqe->bind = (struct pvrdmad_bind_operands){
		.address = info->addr,
		.length = info->length,
		.rkey = (mw->rkey & ~0xffu) | (rkey & 0xff),
		.mr_key = info->mr ? info->mr->lkey : 0,
		.access_flags = info->mw_access_flags,
	};
}

static inline int pv_set_sges(const struct pv_qp *qp, struct pvrdmad_send_wqe *wqe,
			      const struct ibv_sge *sges, size_t count)
{
	if (pvrdmad_rarely(count > qp->send.queue.max_sge))
		return EINVAL;
	wqe->header.num_sge = count;
	pvrdmad_copy_sges(wqe + 1, sges, count);
	return 0;
}

static inline int pv_append_inline(const struct pv_qp *qp, struct pvrdmad_send_wqe *wqe,
				   const void *bytes, size_t length)
{
	uint32_t used = wqe->header.num_sge;

	if (pvrdmad_rarely(length > qp->max_inline_data ||
			   used + length > qp->max_inline_data))
		return EINVAL;
	memcpy((char *)(wqe + 1) + used, bytes, length);
	wqe->header.num_sge = used + length;
	wqe->send_flags |= PVRDMAD_SEND_INLINE;
	return 0;
}

static inline void pv_end_sends_and_unlock(struct pv_qp *qp)
{
	bool ring = pvrdmad_wq_end_posts(&qp->send.queue);
	struct ibv_send_wr *unused;

	pthread_spin_unlock(&qp->send.lock);
	if (pvrdmad_rarely(ring))
		pv_ring_doorbell(ibv_cmd_post_send(&qp->verbs.qp, NULL, &unused));
}

#endif
