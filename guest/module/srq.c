// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Shared receive queues. */

#include "driver.h"

static int create_srq(struct ib_srq *ib, struct ib_srq_init_attr *init,
		      struct ib_udata *udata)
{
	struct vpr_dev *dev = to_dev(ib->device);
	struct pvrdmad_create_srq request;
	struct vpr_srq *srq = to_srq(ib);
	struct pvrdmad_handle response;
	struct pvrdmad_array array;
	int err;

	if (init->srq_type != IB_SRQT_BASIC)
		return -EOPNOTSUPP;
	if (!pvrdmad_lay_out_srq(&array, &dev->limits, init->attr.max_wr,
				 init->attr.max_sge))
		return -EINVAL;
	err = vpr_ring_get(&srq->ring, dev, udata, pvrdmad_pages_through(&array));
	if (err)
		return err;

	/* The limit stays 0: in verbs, only modifying an SRQ arms it. */
	request = (struct pvrdmad_create_srq){
		.pdir_dma = vpr_directory_address(&srq->ring.directory),
		.nchunks = srq->ring.directory.count,
		.pd_handle = to_pd(ib->pd)->handle,
		.attr.max_wr = array.entries,
		.attr.max_sge = array.max_sge,
	};
	err = vpr_ask(dev, PVRDMAD_CMD_CREATE_SRQ, &request, &response);
	if (err)
		goto put_ring;
	vpr_directory_was_read(dev, &srq->ring.directory);

	init->attr.max_wr = array.entries;
	init->attr.max_sge = array.max_sge;
	srq->handle = response.handle;
	srq->max_sge = array.max_sge;
	spin_lock_init(&srq->recv.lock);
	vpr_bell_init(&srq->recv.bell, PVRDMAD_DOORBELL_SRQ, srq->handle);
	if (srq->ring.kernel)
		pvrdmad_wq_init(&srq->recv.queue, srq->ring.kernel, &array, false,
				dev->status);
	err = xa_insert_irq(&dev->srqs, srq->handle, srq, GFP_KERNEL);
	if (!err)
		return 0;

	vpr_destroy(dev, PVRDMAD_CMD_DESTROY_SRQ, srq->handle);
put_ring:
	vpr_ring_put(&srq->ring);
	return err;
}

static int destroy_srq(struct ib_srq *ib, struct ib_udata *udata)
{
	struct vpr_dev *dev = to_dev(ib->device);
	struct vpr_srq *srq = to_srq(ib);

	/* Before the command, after which the device may reuse the handle. */
	xa_erase_irq(&dev->srqs, srq->handle);
	vpr_bell_cancel(dev, &srq->recv.bell);
	vpr_destroy(dev, PVRDMAD_CMD_DESTROY_SRQ, srq->handle);
	vpr_ring_put(&srq->ring);
	return 0;
}

static int modify_srq(struct ib_srq *ib, struct ib_srq_attr *attr,
		      enum ib_srq_attr_mask mask, struct ib_udata *udata)
{
	struct pvrdmad_modify_srq request = {
		.srq_handle = to_srq(ib)->handle,
		.attr_mask = PVRDMAD_SRQ_LIMIT,
		.attr.srq_limit = attr->srq_limit,
	};
	int err = 0;

	if (mask & ~(IB_SRQ_LIMIT | IB_SRQ_MAX_WR))
		return -EINVAL;
	if (mask & IB_SRQ_MAX_WR) {
		/* A resize cannot be undone, so the limit must not fail after it. */
		if (mask & IB_SRQ_LIMIT && attr->srq_limit > attr->max_wr)
			return -EINVAL;
		err = vpr_resize_srq(to_srq(ib), attr->max_wr, udata);
	}
	if (!err && mask & IB_SRQ_LIMIT)
		err = vpr_tell(to_dev(ib->device), PVRDMAD_CMD_MODIFY_SRQ, &request);
	return err;
}

static int query_srq(struct ib_srq *ib, struct ib_srq_attr *attr)
{
	struct pvrdmad_handle request = { .handle = to_srq(ib)->handle };
	struct pvrdmad_srq_attr response;
	int err = vpr_ask(to_dev(ib->device), PVRDMAD_CMD_QUERY_SRQ, &request,
			  &response);

	if (err)
		return err;
	attr->max_wr = response.max_wr;
	attr->max_sge = response.max_sge;
	attr->srq_limit = response.srq_limit;
	return 0;
}

const struct ib_device_ops vpr_srq_ops = {
	.create_srq = create_srq,
	.destroy_srq = destroy_srq,
	.modify_srq = modify_srq,
	.query_srq = query_srq,

	INIT_RDMA_OBJ_SIZE(ib_srq, vpr_srq, ib),
};
