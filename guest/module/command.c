// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* The command virtqueue: one call at a time, and the heartbeat beside it. */

#include <linux/rcupdate.h>
#include <linux/scatterlist.h>
#include <linux/timekeeping.h>

#include "driver.h"

#define POLL_NSEC (20 * NSEC_PER_USEC)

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
	struct vpr_dev *dev = vpr_queue_owner(vq);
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
	bool added = false;
	int err = 0;

	exchange->request.header.cmd = cmd;
	memset(&exchange->response, 0, sizeof(exchange->response));
	sg_init_one(&request, &exchange->request,
		    sizeof(exchange->request.header) + body_size);
	sg_init_one(&response, &exchange->response, sizeof(exchange->response));

	/* Keeps vpr_dev_close() from deleting the virtqueue. */
	rcu_read_lock();
	scoped_guard(spinlock_irqsave, &commands->lock) {
		/* By this a new daemon knows a command that its predecessor carried out. */
		exchange->request.header.response = ++commands->submitted;
		if (!commands->closed) {
			err = virtqueue_add_sgs(commands->vq, parts, 1, 1,
						exchange, GFP_ATOMIC);
			added = !err;
		}
		exchange->in_flight = !err;
	}
	if (added)
		virtqueue_notify(commands->vq);
	rcu_read_unlock();
	return err;
}

static int outcome(const struct vpr_exchange *exchange)
{
	if (exchange->response.header.ack !=
	    PVRDMAD_ACK + exchange->request.header.cmd)
		return -EPROTO;
	return -exchange->response.header.err;
}

/* The first half of a call. Whoever has no other users needs no mutex. */
int vpr_command_send(struct vpr_dev *dev, u32 cmd, const void *request,
		     size_t request_size)
{
	struct vpr_exchange *call = &dev->commands.call;

	if (WARN_ON(request_size > sizeof(call->request.body)))
		return -EINVAL;
	if (request_size)
		memcpy(call->request.body, request, request_size);
	return submit(&dev->commands, call, cmd, request_size);
}

static bool call_is_over(struct vpr_dev *dev)
{
	return answered(&dev->commands.call) || pvrdmad_gone(dev->status);
}

static int take_response(struct vpr_exchange *call, void *response,
			 size_t response_size)
{
	int err;

	if (WARN_ON(response_size > sizeof(call->response.body)))
		return -EINVAL;
	err = answered(call) ? outcome(call) : -EIO;
	if (!err && response_size)
		memcpy(response, call->response.body, response_size);
	return err;
}

/* The second half, or -EINPROGRESS after `timeout` jiffies. */
int vpr_command_await(struct vpr_dev *dev, long timeout, void *response,
		      size_t response_size)
{
	wait_event_idle_timeout(dev->commands.wait, call_is_over(dev), timeout);
	/* The answer's interrupt may be late. */
	vpr_commands_interrupt(dev->commands.vq);
	if (!call_is_over(dev))
		return -EINPROGRESS;
	return take_response(&dev->commands.call, response, response_size);
}

/* Most answers come sooner than this CPU could halt and wake again. */
static void poll_for_answer(struct vpr_dev *dev)
{
	u64 end = ktime_get_ns() + POLL_NSEC;

	while (!call_is_over(dev) && !need_resched() && ktime_get_ns() < end)
		cpu_relax();
}

/*
 * No signal ends the wait: the device may be using pages that the caller would
 * then free. The heartbeat bounds it instead.
 */
static int call(struct vpr_dev *dev, u32 cmd, const void *request,
		size_t request_size, void *response, size_t response_size)
{
	int err = vpr_command_send(dev, cmd, request, request_size);

	if (err)
		return err;
	poll_for_answer(dev);
	wait_event(dev->commands.wait, call_is_over(dev));
	return take_response(&dev->commands.call, response, response_size);
}

/* The caller has the mutex, or is the device's only user. */
int vpr_give_pages(struct vpr_dev *dev)
{
	struct pvrdmad_keep_state request;

	return vpr_saved_grow(dev, &request) ?:
	       call(dev, PVRDMAD_CMD_KEEP_STATE, &request, sizeof(request), NULL, 0);
}

int vpr_command(struct vpr_dev *dev, u32 cmd, const void *request,
		size_t request_size, void *response, size_t response_size)
{
	int err;

	guard(mutex)(&dev->commands.mutex);
	err = call(dev, cmd, request, request_size, response, response_size);
	if (err == -ENOBUFS && dev->saved.count)
		err = vpr_give_pages(dev) ?:
		      call(dev, cmd, request, request_size, response, response_size);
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
