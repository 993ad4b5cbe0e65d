// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Noticing that the daemon is gone, and failing everything that waits for it. */

#include <linux/moduleparam.h>
#include <linux/virtio_config.h>

#include "driver.h"

#define HEARTBEAT_SECONDS 2

static unsigned int heartbeat_timeout = 12;
module_param(heartbeat_timeout, uint, 0644);
MODULE_PARM_DESC(heartbeat_timeout,
		 "Seconds without an answer before the device counts as dead (0: never)");

/*
 * Silence is measured in ticks that ran, not by the clock: a paused or starved
 * VM runs none, so it does not blame the daemon for the lost time.
 */
static void heartbeat_tick(struct work_struct *work)
{
	struct vpr_dev *dev = container_of(work, struct vpr_dev,
					   health.heartbeat.work);
	struct vpr_health *health = &dev->health;
	unsigned int timeout = READ_ONCE(heartbeat_timeout);
	int err = vpr_send_heartbeat(dev);
	unsigned int answered = READ_ONCE(dev->commands.answered);

	health->missed = answered == health->last_answered ? health->missed + 1 : 0;
	health->last_answered = answered;
	if (!err && timeout && health->missed * HEARTBEAT_SECONDS >= timeout)
		err = -ETIMEDOUT;

	if (err) {
		dev_err(&dev->vdev->dev, "pvrdmad fails the heartbeat: %pe\n",
			ERR_PTR(err));
		health->timed_out = err == -ETIMEDOUT;
		vpr_task_queue(&health->give_up);
	} else if (!pvrdmad_gone(dev->status)) {
		schedule_delayed_work(&health->heartbeat, HEARTBEAT_SECONDS * HZ);
	}
}

/* Fires a CQ as the device would. A process can only mislead itself here. */
static void fire_if_armed(struct vpr_cq *cq)
{
	void *page0 = vpr_ring_page0(&cq->ring);
	u32 *fired = pvrdmad_word(page0, PVRDMAD_CQ_FIRED);
	u32 arm = pvrdmad_load(pvrdmad_word(page0, PVRDMAD_CQ_ARM));

	if (arm == pvrdmad_load(fired))
		return;
	pvrdmad_store(fired, arm);
	if (cq->ib.comp_handler)
		cq->ib.comp_handler(&cq->ib, cq->ib.cq_context);
}

static void fire_cqs(struct vpr_dev *dev, bool all)
{
	struct vpr_cq *cq;

	/* Either a poll after arming sees the flushes, or we see the arm. */
	pvrdmad_fence();
	for (unsigned long handle = 0;; handle++) {
		guard(spinlock_irqsave)(&dev->cqs.xa_lock);
		cq = xa_find(&dev->cqs, &handle, ULONG_MAX, XA_PRESENT);
		if (!cq)
			return;
		if (atomic_xchg(&cq->has_flushes, 0) || all)
			fire_if_armed(cq);
	}
}

static void notify_flushes(struct work_struct *work)
{
	fire_cqs(container_of(work, struct vpr_dev, health.notify.work), false);
}

/* For work posted to a dead device. The poster may hold the handler's locks. */
void vpr_announce_flushes(struct vpr_dev *dev, struct ib_cq *cq)
{
	atomic_set(&to_cq(cq)->has_flushes, 1);
	vpr_task_queue(&dev->health.notify);
}

static void fail_all_work(struct vpr_dev *dev)
{
	/*
	 * A daemon that was only slow must not write to pages that are about to
	 * be freed, so the reset comes before anybody is released.
	 */
	vpr_commands_close(dev);
	vpr_doorbells_close(dev);
	virtio_reset_device(dev->vdev);

	pvrdmad_store(&dev->status->alive, 0);
	wake_up(&dev->commands.wait);
	fire_cqs(dev, true);
	vpr_device_event(dev, IB_EVENT_DEVICE_FATAL);
	vpr_task_queue(&dev->port.refresh);
}

static void give_up(struct work_struct *work)
{
	struct vpr_dev *dev = container_of(work, struct vpr_dev, health.give_up.work);

	if (pvrdmad_gone(dev->status))
		return;
	dev_err(&dev->vdev->dev, "the device is dead; flushing all work\n");
	fail_all_work(dev);
	vpr_binding_recover(dev->vdev->priv);
}

void vpr_health_init(struct vpr_dev *dev)
{
	INIT_DELAYED_WORK(&dev->health.heartbeat, heartbeat_tick);
	vpr_task_init(&dev->health.give_up, give_up);
	vpr_task_init(&dev->health.notify, notify_flushes);
	vpr_task_start(&dev->health.give_up);
	vpr_task_start(&dev->health.notify);
}

void vpr_health_start(struct vpr_dev *dev)
{
	schedule_delayed_work(&dev->health.heartbeat, HEARTBEAT_SECONDS * HZ);
}

/* Leaves the device dead. Work that is posted later is still flushed. */
void vpr_health_stop(struct vpr_dev *dev)
{
	cancel_delayed_work_sync(&dev->health.heartbeat);
	vpr_task_stop(&dev->health.give_up);
	if (!pvrdmad_gone(dev->status))
		fail_all_work(dev);
}
