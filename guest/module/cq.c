// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Completion queues, and polling and arming those of the kernel. */

#include "driver.h"

vpr_same_value(PVRDMAD_STATUS_FLUSHED, IB_WC_WR_FLUSH_ERR);
vpr_same_value(PVRDMAD_WC_SEND, IB_WC_SEND);
vpr_same_value(PVRDMAD_WC_WRITE, IB_WC_RDMA_WRITE);
vpr_same_value(PVRDMAD_WC_READ, IB_WC_RDMA_READ);
vpr_same_value(PVRDMAD_WC_COMPARE_SWAP, IB_WC_COMP_SWAP);
vpr_same_value(PVRDMAD_WC_FETCH_ADD, IB_WC_FETCH_ADD);
vpr_same_value(PVRDMAD_WC_RECV, IB_WC_RECV);
vpr_same_value(PVRDMAD_WC_RECV_WRITE_IMM, IB_WC_RECV_RDMA_WITH_IMM);
vpr_same_value(PVRDMAD_WC_GRH, IB_WC_GRH);
vpr_same_value(PVRDMAD_WC_WITH_IMM, IB_WC_WITH_IMM);
vpr_same_value(PVRDMAD_WC_WITH_INVALIDATE, IB_WC_WITH_INVALIDATE);
vpr_same_value(PVRDMAD_WC_WITH_VLAN, IB_WC_WITH_VLAN);

static int create_cq(struct ib_cq *ib, const struct ib_cq_init_attr *attr,
		     struct vpr_cq_caller *caller)
{
	struct ib_udata *udata = vpr_cq_udata(caller);
	struct pvrdmad_create_cq_response response;
	struct vpr_dev *dev = to_dev(ib->device);
	struct pvrdmad_create_cq request;
	struct vpr_cq *cq = to_cq(ib);
	struct pvrdmad_array array;
	int err;

	if (attr->flags)
		return -EOPNOTSUPP;
	if (!pvrdmad_lay_out_cq(&array, &dev->limits, attr->cqe))
		return -EINVAL;
	err = vpr_ring_get(&cq->ring, dev, udata, pvrdmad_pages_through(&array));
	if (err)
		return err;

	request = (struct pvrdmad_create_cq){
		.pdir_dma = vpr_directory_address(&cq->ring.directory),
		.nchunks = cq->ring.directory.count,
		.ctx_handle = vpr_context_handle(udata),
		.cqe = array.entries,
	};
	err = vpr_ask(dev, PVRDMAD_CMD_CREATE_CQ, &request, &response);
	if (err)
		goto put_ring;
	vpr_directory_was_read(dev, &cq->ring.directory);

	ib->cqe = array.entries;
	cq->handle = response.cq_handle;
	spin_lock_init(&cq->lock);
	vpr_bell_init(&cq->bell, PVRDMAD_DOORBELL_CQ, cq->handle);
	if (cq->ring.kernel)
		pvrdmad_cq_init(&cq->queue, cq->ring.kernel, &array, dev->status);
	err = xa_insert_irq(&dev->cqs, cq->handle, cq, GFP_KERNEL);
	if (!err)
		return 0;

	vpr_destroy(dev, PVRDMAD_CMD_DESTROY_CQ, cq->handle);
put_ring:
	vpr_ring_put(&cq->ring);
	return err;
}

static int destroy_cq(struct ib_cq *ib, struct ib_udata *udata)
{
	struct vpr_dev *dev = to_dev(ib->device);
	struct vpr_cq *cq = to_cq(ib);

	/* Before the command, after which the device may reuse the handle. */
	xa_erase_irq(&dev->cqs, cq->handle);
	vpr_bell_cancel(dev, &cq->bell);
	vpr_destroy(dev, PVRDMAD_CMD_DESTROY_CQ, cq->handle);
	vpr_ring_put(&cq->ring);
	return 0;
}

static enum ib_wc_opcode wc_opcode(u32 opcode)
{
	switch (opcode) {
	case PVRDMAD_WC_LOCAL_INVALIDATE:
		return IB_WC_LOCAL_INV;
	case PVRDMAD_WC_FAST_REGISTER:
		return IB_WC_REG_MR;
	default:
		return opcode;
	}
}

static void fill_wc(struct ib_wc *wc, const struct pvrdmad_cqe *cqe,
		    struct vpr_qp *qp)
{
	*wc = (struct ib_wc){
		.wr_id = cqe->wr_id,
		.qp = &qp->ib,
		.status = cqe->status,
		.opcode = wc_opcode(cqe->opcode),
		.vendor_err = cqe->vendor_err,
		.byte_len = cqe->byte_len,
		.ex.invalidate_rkey = cqe->imm_or_rkey,
		.src_qp = cqe->src_qp,
		.wc_flags = cqe->wc_flags & (PVRDMAD_WC_GRH | PVRDMAD_WC_WITH_IMM |
					     PVRDMAD_WC_WITH_INVALIDATE | PVRDMAD_WC_WITH_VLAN),
		.vlan_id = cqe->vlan_id,
		.pkey_index = cqe->pkey_index,
		.sl = cqe->sl,
		.port_num = VPR_PORT,
	};
}

static int poll_cq(struct ib_cq *ib, int wanted, struct ib_wc *wc)
{
	struct vpr_dev *dev = to_dev(ib->device);
	struct vpr_cq *cq = to_cq(ib);
	const struct pvrdmad_cqe *cqe;
	bool ring = false;
	int count = 0;

	if (!cq->ring.kernel)
		return -EOPNOTSUPP;

	scoped_guard(spinlock_irqsave, &cq->lock) {
		while (count < wanted && (cqe = pvrdmad_cq_take(&cq->queue))) {
			/* Destroying a QP takes our lock after erasing it. */
			struct vpr_qp *qp = xa_load(&dev->qps,
						    pvrdmad_qp_handle(cqe->qp));

			if (qp)
				fill_wc(&wc[count++], cqe, qp);
		}
		ring = wanted > 0 && pvrdmad_cq_end_poll(&cq->queue, !count);
	}
	if (ring)
		vpr_bell_ring(dev, &cq->bell);
	return count;
}

static int req_notify_cq(struct ib_cq *ib, enum ib_cq_notify_flags flags)
{
	struct vpr_cq *cq = to_cq(ib);

	/* A process arms in its own memory; from it, this is the doorbell. */
	if (!cq->ring.kernel) {
		vpr_bell_ring(to_dev(ib->device), &cq->bell);
		return 0;
	}

	guard(spinlock_irqsave)(&cq->lock);
	pvrdmad_cq_arm(&cq->queue, (flags & IB_CQ_SOLICITED_MASK) == IB_CQ_SOLICITED);
	return (flags & IB_CQ_REPORT_MISSED_EVENTS) && pvrdmad_cq_pending(&cq->queue);
}

const struct ib_device_ops vpr_cq_ops = {
	.create_cq = create_cq,
	.destroy_cq = destroy_cq,
	.poll_cq = poll_cq,
	.req_notify_cq = req_notify_cq,

	INIT_RDMA_OBJ_SIZE(ib_cq, vpr_cq, ib),
};
