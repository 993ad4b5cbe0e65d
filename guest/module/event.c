// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* The event virtqueue: fired CQs and asynchronous events. */

#include <linux/scatterlist.h>
#include <linux/slab.h>

#include "driver.h"

#define EVENTS_PER_BUFFER 16

vpr_same_value(PVRDMAD_EVENT_QP_FATAL, IB_EVENT_QP_FATAL);
vpr_same_value(PVRDMAD_EVENT_QP_REQUEST_ERROR, IB_EVENT_QP_REQ_ERR);
vpr_same_value(PVRDMAD_EVENT_QP_ACCESS_ERROR, IB_EVENT_QP_ACCESS_ERR);
vpr_same_value(PVRDMAD_EVENT_COMM_ESTABLISHED, IB_EVENT_COMM_EST);
vpr_same_value(PVRDMAD_EVENT_SQ_DRAINED, IB_EVENT_SQ_DRAINED);
vpr_same_value(PVRDMAD_EVENT_QP_LAST_WQE_REACHED, IB_EVENT_QP_LAST_WQE_REACHED);
vpr_same_value(PVRDMAD_EVENT_SRQ_ERROR, IB_EVENT_SRQ_ERR);
vpr_same_value(PVRDMAD_EVENT_SRQ_LIMIT_REACHED, IB_EVENT_SRQ_LIMIT_REACHED);

static int offer(struct virtqueue *vq, struct pvrdmad_event *buffer)
{
	struct scatterlist part;

	sg_init_one(&part, buffer, EVENTS_PER_BUFFER * sizeof(*buffer));
	return virtqueue_add_inbuf(vq, &part, 1, buffer, GFP_ATOMIC);
}

/* From here on only the interrupt handler uses the queue, so it has no lock. */
int vpr_events_init(struct vpr_dev *dev, struct virtqueue *vq)
{
	unsigned int count = virtqueue_get_vring_size(vq);
	struct vpr_events *events = &dev->events;
	int err = 0;

	events->vq = vq;
	events->buffers = kcalloc(count * EVENTS_PER_BUFFER,
				  sizeof(*events->buffers), GFP_KERNEL);
	if (!events->buffers)
		return -ENOMEM;
	for (unsigned int i = 0; i < count && !err; i++)
		err = offer(vq, &events->buffers[i * EVENTS_PER_BUFFER]);
	return err;
}

static void cq_fired(struct vpr_dev *dev, u32 handle)
{
	struct vpr_cq *cq;

	guard(spinlock_irqsave)(&dev->cqs.xa_lock);
	cq = xa_load(&dev->cqs, handle);
	if (cq && cq->ib.comp_handler)
		cq->ib.comp_handler(&cq->ib, cq->ib.cq_context);
}

static void cq_error(struct vpr_dev *dev, u32 handle)
{
	struct ib_event event = { .device = &dev->ib, .event = IB_EVENT_CQ_ERR };
	struct vpr_cq *cq;

	guard(spinlock_irqsave)(&dev->cqs.xa_lock);
	cq = xa_load(&dev->cqs, handle);
	if (cq && cq->ib.event_handler) {
		event.element.cq = &cq->ib;
		cq->ib.event_handler(&event, cq->ib.cq_context);
	}
}

void vpr_qp_event(struct vpr_dev *dev, u32 handle, enum ib_event_type type)
{
	struct ib_event event = { .device = &dev->ib, .event = type };
	struct vpr_qp *qp;

	guard(spinlock_irqsave)(&dev->qps.xa_lock);
	qp = xa_load(&dev->qps, handle);
	if (qp && qp->ib.event_handler) {
		event.element.qp = &qp->ib;
		qp->ib.event_handler(&event, qp->ib.qp_context);
	}
}

static void srq_event(struct vpr_dev *dev, u32 handle, enum ib_event_type type)
{
	struct ib_event event = { .device = &dev->ib, .event = type };
	struct vpr_srq *srq;

	guard(spinlock_irqsave)(&dev->srqs.xa_lock);
	srq = xa_load(&dev->srqs, handle);
	if (srq && srq->ib.event_handler) {
		event.element.srq = &srq->ib;
		srq->ib.event_handler(&event, srq->ib.srq_context);
	}
}

/* An event about the port or the whole device. This may sleep. */
void vpr_device_event(struct vpr_dev *dev, enum ib_event_type type)
{
	struct ib_event event = {
		.device = &dev->ib,
		.element.port_num = VPR_PORT,
		.event = type,
	};

	guard(mutex)(&dev->registered_mutex);
	if (dev->registered)
		ib_dispatch_event(&event);
}

static void dispatch(struct vpr_dev *dev, struct pvrdmad_event event)
{
	switch (event.type) {
	case PVRDMAD_EVENT_CQ_FIRED:
		cq_fired(dev, event.info);
		break;
	case PVRDMAD_EVENT_CQ_ERROR:
		cq_error(dev, event.info);
		break;
	case PVRDMAD_EVENT_QP_FATAL ... PVRDMAD_EVENT_SQ_DRAINED:
	case PVRDMAD_EVENT_QP_LAST_WQE_REACHED:
		vpr_qp_event(dev, event.info, event.type);
		break;
	case PVRDMAD_EVENT_SRQ_ERROR:
	case PVRDMAD_EVENT_SRQ_LIMIT_REACHED:
		srq_event(dev, event.info, event.type);
		break;
	case PVRDMAD_EVENT_PORT_ACTIVE:
	case PVRDMAD_EVENT_PORT_ERROR:
		vpr_task_queue(&dev->port.refresh);
		break;
	case PVRDMAD_EVENT_DEVICE_FATAL:
		vpr_task_queue(&dev->health.give_up);
		break;
	}
}

void vpr_events_interrupt(struct virtqueue *vq)
{
	struct vpr_dev *dev = vpr_queue_owner(vq);
	struct pvrdmad_event *buffer;
	unsigned int length, count;

	while ((buffer = virtqueue_get_buf(vq, &length))) {
		count = min_t(size_t, length / sizeof(*buffer), EVENTS_PER_BUFFER);
		for (unsigned int i = 0; i < count; i++)
			dispatch(dev, buffer[i]);
		offer(vq, buffer);
	}
	virtqueue_kick(vq);
}
