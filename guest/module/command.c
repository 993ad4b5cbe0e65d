// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* The command virtqueue: one call at a time, and the heartbeat beside it. */

#include <linux/scatterlist.h>

#include "driver.h"

void vpr_commands_init(struct vpr_dev *dev, struct virtqueue *vq)
{
	struct vpr_commands *commands = &dev->commands;

	commands->vq = vq;
	spin_lock_init(&commands->lock);
	mutex_init(&commands->mutex);
	init_waitqueue_head(&commands->wait);
}

/* Leaves the virtqueue alone from now on, so that the device can be reset. */
void vpr_commands_close(struct vpr_dev *dev)
{
	guard(spinlock_irqsave)(&dev->commands.lock);
	dev->commands.closed = true;
}

void vpr_commands_interrupt(struct virtqueue *vq)
{
	struct vpr_dev *dev = vq->vdev->priv;
	struct vpr_commands *commands = &dev->commands;
	struct vpr_exchange *exchange;
	unsigned int length;

	guard(spinlock_irqsave)(&commands->lock);
	while (!commands->closed && (exchange = virtqueue_get_buf(vq, &length))) {
		/* Pairs with answered(). */
		smp_store_release(&exchange->in_flight, false);
		WRITE_ONCE(commands->answered, commands->answered + 1);
	}
	wake_up(&commands->wait);
}

static bool answered(const struct vpr_exchange *exchange)
{
	/* Pairs with vpr_commands_interrupt(). */
	return !smp_load_acquire(&exchange->in_flight);
}

/* On a closed queue the exchange stays in flight for good. */
static int submit(struct vpr_commands *commands, struct vpr_exchange *exchange,
		  u32 cmd, size_t body_size)
{
	struct scatterlist request, response, *parts[] = { &request, &response };
	int err;

	exchange->request.header.cmd = cmd;
	memset(&exchange->response, 0, sizeof(exchange->response));
	sg_init_one(&request, &exchange->request,
		    sizeof(exchange->request.header) + body_size);
	sg_init_one(&response, &exchange->response, sizeof(exchange->response));

	scoped_guard(spinlock_irqsave, &commands->lock) {
		exchange->in_flight = true;
		if (commands->closed)
			return 0;
		err = virtqueue_add_sgs(commands->vq, parts, 1, 1, exchange,
					GFP_ATOMIC);
		exchange->in_flight = !err;
	}
	if (!err)
		virtqueue_notify(commands->vq);
	return err;
}

static int outcome(const struct vpr_exchange *exchange)
{
	if (exchange->response.header.ack !=
	    PVRDMAD_ACK + exchange->request.header.cmd)
		return -EPROTO;
	return -exchange->response.header.err;
}

/*
 * No signal ends the wait: the device may be using pages that the caller would
 * then free. The heartbeat bounds it instead.
 */
int vpr_command(struct vpr_dev *dev, u32 cmd, const void *request,
		size_t request_size, void *response, size_t response_size)
{
	struct vpr_commands *commands = &dev->commands;
	struct vpr_exchange *call = &commands->call;
	int err;

	if (WARN_ON(request_size > sizeof(call->request.body) ||
		    response_size > sizeof(call->response.body)))
		return -EINVAL;

	guard(mutex)(&commands->mutex);
	if (request_size)
		memcpy(call->request.body, request, request_size);
	err = submit(commands, call, cmd, request_size);
	if (err)
		return err;
	wait_event(commands->wait, answered(call) || pvrdmad_gone(dev->status));
	if (!answered(call))
		return -EIO;

	err = outcome(call);
	if (!err && response_size)
		memcpy(response, call->response.body, response_size);
	return err;
}

/* It fails only where the device no longer has the object, which is as good. */
void vpr_destroy(struct vpr_dev *dev, u32 cmd, u32 handle)
{
	struct pvrdmad_handle request = { .handle = handle };

	vpr_tell(dev, cmd, &request);
}

/*
 * Sends a heartbeat unless one is in flight, and returns how the last one
 * ended. It also collects answers whose interrupt is late.
 */
int vpr_send_heartbeat(struct vpr_dev *dev)
{
	struct vpr_commands *commands = &dev->commands;
	struct vpr_exchange *heartbeat = &commands->heartbeat;
	bool sent_before = heartbeat->request.header.cmd == PVRDMAD_CMD_HEARTBEAT;

	vpr_commands_interrupt(commands->vq);
	if (!answered(heartbeat))
		return 0;
	if (sent_before && outcome(heartbeat))
		return outcome(heartbeat);
	return submit(commands, heartbeat, PVRDMAD_CMD_HEARTBEAT, 0);
}
