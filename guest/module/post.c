// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Posting to the kernel's queues. A process writes its own rings, so its posts
 * arrive here empty, as doorbells.
 */

#include "driver.h"

static_assert(sizeof(struct ib_sge) == sizeof(struct pvrdmad_sge));
static_assert(offsetof(struct ib_sge, lkey) == offsetof(struct pvrdmad_sge, lkey));
vpr_same_value(PVRDMAD_SEND_FENCE, IB_SEND_FENCE);
vpr_same_value(PVRDMAD_SEND_SIGNALED, IB_SEND_SIGNALED);
vpr_same_value(PVRDMAD_SEND_SOLICITED, IB_SEND_SOLICITED);
vpr_same_value(PVRDMAD_WR_WRITE, IB_WR_RDMA_WRITE);
vpr_same_value(PVRDMAD_WR_WRITE_IMM, IB_WR_RDMA_WRITE_WITH_IMM);
vpr_same_value(PVRDMAD_WR_SEND, IB_WR_SEND);
vpr_same_value(PVRDMAD_WR_SEND_IMM, IB_WR_SEND_WITH_IMM);
vpr_same_value(PVRDMAD_WR_READ, IB_WR_RDMA_READ);
vpr_same_value(PVRDMAD_WR_COMPARE_SWAP, IB_WR_ATOMIC_CMP_AND_SWP);
vpr_same_value(PVRDMAD_WR_FETCH_ADD, IB_WR_ATOMIC_FETCH_AND_ADD);

/* cq is where the queue's work completes, or NULL for an SRQ. */
static void ring(struct ib_device *ib, struct vpr_wq *wq, struct ib_cq *cq)
{
	struct vpr_dev *dev = to_dev(ib);

	if (!pvrdmad_gone(dev->status))
		vpr_bell_ring(dev, &wq->bell);
	else if (cq)
		vpr_announce_flushes(dev, cq);
}

static int fill_datagram(struct pvrdmad_send_wqe *wqe, const struct ib_send_wr *wr)
{
	if ((wr->opcode != IB_WR_SEND && wr->opcode != IB_WR_SEND_WITH_IMM) ||
	    !ud_wr(wr)->ah)
		return -EINVAL;
	wqe->ud.remote_qpn = ud_wr(wr)->remote_qpn;
	wqe->ud.remote_qkey = ud_wr(wr)->remote_qkey;
	wqe->ud.av = to_ah(ud_wr(wr)->ah)->av;
	return 0;
}

static void fill_fast_register(struct pvrdmad_send_wqe *wqe, const struct ib_reg_wr *wr)
{
	const struct vpr_mr *mr = to_mr(wr->mr);

	wqe->opcode = PVRDMAD_WR_FAST_REGISTER;
	wqe->header.num_sge = 0;
	wqe->fast_register = (struct pvrdmad_fast_register_operands){
		.iova_start = mr->ib.iova,
		.length = mr->ib.length,
		.pdir_dma = vpr_directory_address(&mr->directory),
		.page_list_len = mr->directory.count,
		.page_shift = PAGE_SHIFT,
		.access_flags = wr->access & VPR_ACCESS_FLAGS,
		.rkey = wr->key,
	};
}

static int fill_connected(struct pvrdmad_send_wqe *wqe, const struct ib_send_wr *wr)
{
	switch (wr->opcode) {
	case IB_WR_SEND:
	case IB_WR_SEND_WITH_IMM:
		return 0;
	case IB_WR_SEND_WITH_INV:
		wqe->opcode = PVRDMAD_WR_SEND_INVALIDATE;
		return 0;
	case IB_WR_RDMA_WRITE:
	case IB_WR_RDMA_WRITE_WITH_IMM:
	case IB_WR_RDMA_READ:
		wqe->rdma = (struct pvrdmad_rdma_operands){
			.remote_addr = rdma_wr(wr)->remote_addr,
			.rkey = rdma_wr(wr)->rkey,
		};
		return 0;
	case IB_WR_ATOMIC_CMP_AND_SWP:
	case IB_WR_ATOMIC_FETCH_AND_ADD:
		wqe->atomic = (struct pvrdmad_atomic_operands){
			.remote_addr = atomic_wr(wr)->remote_addr,
			.compare_add = atomic_wr(wr)->compare_add,
			.swap = atomic_wr(wr)->swap,
			.rkey = atomic_wr(wr)->rkey,
		};
		return 0;
	case IB_WR_LOCAL_INV:
		wqe->opcode = PVRDMAD_WR_LOCAL_INVALIDATE;
		wqe->header.num_sge = 0;
		return 0;
	case IB_WR_REG_MR:
		fill_fast_register(wqe, reg_wr(wr));
		return 0;
	default:
		return -EINVAL;
	}
}

static int post_one_send(struct vpr_qp *qp, const struct ib_send_wr *wr)
{
	struct pvrdmad_wq *queue = &qp->send.queue;
	struct pvrdmad_send_wqe *wqe = pvrdmad_wq_reserve(queue);
	int err;

	if (!wqe)
		return -ENOMEM;
	wqe->header.wr_id = wr->wr_id;
	wqe->header.num_sge = wr->num_sge;
	wqe->opcode = wr->opcode;
	wqe->send_flags = wr->send_flags &
			  (IB_SEND_FENCE | IB_SEND_SIGNALED | IB_SEND_SOLICITED);
	wqe->imm_or_rkey = wr->ex.invalidate_rkey;
	err = qp->ib.qp_type == IB_QPT_RC || qp->ib.qp_type == IB_QPT_UC ?
	      fill_connected(wqe, wr) : fill_datagram(wqe, wr);
	if (err)
		return err;
	if (wqe->header.num_sge > queue->max_sge)
		return -EINVAL;
	pvrdmad_copy_sges(wqe + 1, wr->sg_list, wqe->header.num_sge);
	pvrdmad_wq_publish(queue, &wqe->header);
	return 0;
}

static int post_send(struct ib_qp *ib, const struct ib_send_wr *wr,
		     const struct ib_send_wr **bad_wr)
{
	struct vpr_qp *qp = to_qp(ib);
	bool wanted = true;
	int err = 0;

	if (wr) {
		if (!qp->ring.kernel || READ_ONCE(qp->state) < IB_QPS_RTS) {
			*bad_wr = wr;
			return -EINVAL;
		}
		guard(spinlock_irqsave)(&qp->send.lock);
		for (; wr && !err; wr = wr->next) {
			err = post_one_send(qp, wr);
			if (err)
				*bad_wr = wr;
		}
		wanted = pvrdmad_wq_end_posts(&qp->send.queue);
	}
	if (wanted)
		ring(ib->device, &qp->send, ib->send_cq);
	return err;
}

static int post_receives(struct ib_device *ib, struct vpr_wq *wq, struct ib_cq *cq,
			 const struct ib_recv_wr *wr, const struct ib_recv_wr **bad_wr)
{
	bool wanted = true;
	int err = 0;

	if (wr) {
		/* A process's queue, or that of a QP on an SRQ */
		if (!wq->queue.slots) {
			*bad_wr = wr;
			return -EINVAL;
		}
		guard(spinlock_irqsave)(&wq->lock);
		for (; wr && !err; wr = wr->next) {
			err = -pvrdmad_wq_post_recv(&wq->queue, wr->wr_id,
						    wr->sg_list, wr->num_sge);
			if (err)
				*bad_wr = wr;
		}
		wanted = pvrdmad_wq_end_posts(&wq->queue);
	}
	if (wanted)
		ring(ib, wq, cq);
	return err;
}

static int post_recv(struct ib_qp *ib, const struct ib_recv_wr *wr,
		     const struct ib_recv_wr **bad_wr)
{
	struct vpr_qp *qp = to_qp(ib);

	if (wr && READ_ONCE(qp->state) == IB_QPS_RESET) {
		*bad_wr = wr;
		return -EINVAL;
	}
	return post_receives(ib->device, &qp->recv, ib->recv_cq, wr, bad_wr);
}

static int post_srq_recv(struct ib_srq *ib, const struct ib_recv_wr *wr,
			 const struct ib_recv_wr **bad_wr)
{
	return post_receives(ib->device, &to_srq(ib)->recv, NULL, wr, bad_wr);
}

const struct ib_device_ops vpr_post_ops = {
	.post_send = post_send,
	.post_recv = post_recv,
	.post_srq_recv = post_srq_recv,
};
