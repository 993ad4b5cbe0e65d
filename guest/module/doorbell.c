// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The wake virtqueue. Ringing never sleeps and never fails: a bell that finds
 * the queue full waits in a backlog. Only then are interrupts wanted.
 */

#include <linux/rcupdate.h>
#include <linux/scatterlist.h>
#include <linux/slab.h>

#include "driver.h"

int vpr_doorbells_init(struct vpr_dev *dev, struct virtqueue *vq)
{
	struct vpr_doorbells *doorbells = &dev->doorbells;
	unsigned int count = virtqueue_get_vring_size(vq);

	doorbells->vq = vq;
	spin_lock_init(&doorbells->lock);
	INIT_LIST_HEAD(&doorbells->backlog);
	doorbells->buffers = kcalloc(count, sizeof(*doorbells->buffers), GFP_KERNEL);
	doorbells->spare = kcalloc(count, sizeof(*doorbells->spare), GFP_KERNEL);
	if (!doorbells->buffers || !doorbells->spare)
		return -ENOMEM;

	for (unsigned int i = 0; i < count; i++)
		doorbells->spare[i] = &doorbells->buffers[i];
	doorbells->spare_count = count;
	virtqueue_disable_cb(vq);
	return 0;
}

/* Leaves the virtqueue alone from now on, so that the device can be reset. */
void vpr_doorbells_close(struct vpr_dev *dev)
{
	guard(spinlock_irqsave)(&dev->doorbells.lock);
	dev->doorbells.closed = true;
}

static void reclaim(struct vpr_doorbells *doorbells)
{
	struct pvrdmad_doorbell *buffer;
	unsigned int length;

	while ((buffer = virtqueue_get_buf(doorbells->vq, &length)))
		doorbells->spare[doorbells->spare_count++] = buffer;
}

static bool enqueue(struct vpr_doorbells *doorbells, const struct vpr_bell *bell)
{
	struct pvrdmad_doorbell *buffer;
	struct scatterlist part;

	if (!doorbells->spare_count)
		return false;
	buffer = doorbells->spare[doorbells->spare_count - 1];
	*buffer = bell->message;
	sg_init_one(&part, buffer, sizeof(*buffer));
	if (virtqueue_add_outbuf(doorbells->vq, &part, 1, buffer, GFP_ATOMIC))
		return false;
	doorbells->spare_count--;
	return true;
}

/* Moves the backlog to the virtqueue, and says whether to notify the device. */
static bool drain_backlog(struct vpr_doorbells *doorbells)
{
	struct vpr_bell *bell, *next;
	bool added = false;

	do {
		virtqueue_disable_cb(doorbells->vq);
		reclaim(doorbells);
		list_for_each_entry_safe(bell, next, &doorbells->backlog, backlog) {
			if (!enqueue(doorbells, bell))
				break;
			list_del_init(&bell->backlog);
			added = true;
		}
	} while (!list_empty(&doorbells->backlog) &&
		 !virtqueue_enable_cb(doorbells->vq));
	return added && virtqueue_kick_prepare(doorbells->vq);
}

static void deliver(struct vpr_doorbells *doorbells, struct vpr_bell *bell)
{
	bool notify = false;

	/* Keeps vpr_dev_close() from deleting the virtqueue. */
	rcu_read_lock();
	scoped_guard(spinlock_irqsave, &doorbells->lock) {
		if (!doorbells->closed) {
			if (bell && list_empty(&bell->backlog))
				list_add_tail(&bell->backlog, &doorbells->backlog);
			notify = drain_backlog(doorbells);
		}
	}
	/* This leaves the VM, so it happens outside the lock. */
	if (notify)
		virtqueue_notify(doorbells->vq);
	rcu_read_unlock();
}

void vpr_doorbells_interrupt(struct virtqueue *vq)
{
	deliver(&vpr_queue_owner(vq)->doorbells, NULL);
}

void vpr_bell_init(struct vpr_bell *bell, u32 kind, u32 handle)
{
	bell->message.kind = kind;
	bell->message.handle = handle;
	INIT_LIST_HEAD(&bell->backlog);
}

void vpr_bell_ring(struct vpr_dev *dev, struct vpr_bell *bell)
{
	deliver(&dev->doorbells, bell);
}

void vpr_bell_cancel(struct vpr_dev *dev, struct vpr_bell *bell)
{
	guard(spinlock_irqsave)(&dev->doorbells.lock);
	list_del_init(&bell->backlog);
}
