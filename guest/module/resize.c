// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Moving a process's CQ or SRQ to another ring. The process copies the entries. */

#include "driver.h"

/* `lock` is that under which others use `ring`. */
static int move_queue(struct vpr_dev *dev, u32 cmd, u32 handle, struct vpr_ring *ring,
		      spinlock_t *lock, const struct pvrdmad_array *array,
		      struct ib_udata *udata)
{
	struct pvrdmad_resize_queue request = { .handle = handle, .entries = array->entries };
	struct vpr_ring other = {};
	int err;

	if (ring->kernel || !(dev->features & PVRDMAD_FEATURE_RESIZING))
		return -EOPNOTSUPP;
	err = vpr_ring_get(&other, dev, udata, pvrdmad_pages_through(array));
	if (err)
		return err;
	request.pdir_dma = vpr_directory_address(&other.directory);
	request.nchunks = other.directory.count;

	guard(mutex)(&dev->resize_mutex);
	err = vpr_tell(dev, cmd, &request);
	if (!err) {
		guard(spinlock_irqsave)(lock);
		swap(*ring, other);
	}
	vpr_ring_put(&other);
	return err;
}

int vpr_resize_srq(struct vpr_srq *srq, u32 entries, struct ib_udata *udata)
{
	struct vpr_dev *dev = to_dev(srq->ib.device);
	struct pvrdmad_array array;

	if (!pvrdmad_lay_out_srq(&array, &dev->limits, entries, srq->max_sge))
		return -EINVAL;
	return move_queue(dev, PVRDMAD_CMD_MOVE_SRQ, srq->handle, &srq->ring,
			  &dev->srqs.xa_lock, &array, udata);
}

static int resize_cq(struct ib_cq *ib, vpr_cq_size entries, struct ib_udata *udata)
{
	struct vpr_dev *dev = to_dev(ib->device);
	struct vpr_cq *cq = to_cq(ib);
	struct pvrdmad_array array;
	int err;

	if (!pvrdmad_lay_out_cq(&array, &dev->limits, entries))
		return -EINVAL;
	err = move_queue(dev, PVRDMAD_CMD_MOVE_CQ, cq->handle, &cq->ring,
			 &dev->cqs.xa_lock, &array, udata);
	if (!err)
		ib->cqe = array.entries;
	return err;
}

const struct ib_device_ops vpr_resize_ops = {
	.resize_user_cq = resize_cq,
};
