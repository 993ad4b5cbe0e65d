// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Keeping an RDMA device on a virtio device. One that has lost its daemon, or
 * slept, stays registered and dead until a daemon answers its successor.
 */

#include <linux/module.h>
#include <linux/slab.h>
#include <linux/suspend.h>

#include "driver.h"

/* How long a probe or a resume waits for the daemon before it goes on without */
#define HELLO_TIMEOUT (5 * HZ)
#define HELLO_POLL_INTERVAL (HZ / 2)
#define RETRY_INTERVAL (10 * HZ)

/* The queue is frozen while the machine goes to sleep and wakes up. */
static void recover_after(struct vpr_binding *binding, unsigned long delay)
{
	mod_delayed_work(system_freezable_wq, &binding->recovery, delay);
}

void vpr_binding_recover(struct vpr_binding *binding)
{
	recover_after(binding, 0);
}

static int open_owner(struct vpr_binding *binding)
{
	struct vpr_dev *dev = vpr_dev_alloc(binding);
	int err;

	if (!dev)
		return -ENOMEM;
	binding->owner = dev;
	binding->hello_due = jiffies + HELLO_TIMEOUT;
	err = vpr_dev_open(dev);
	if (err) {
		binding->owner = NULL;
		vpr_dev_free(dev);
	}
	return err;
}

static void close_owner(struct vpr_binding *binding)
{
	if (!binding->owner)
		return;
	vpr_dev_close(binding->owner);
	if (binding->owner != binding->published)
		vpr_dev_free(binding->owner);
	binding->owner = NULL;
}

static void withdraw(struct vpr_binding *binding)
{
	struct vpr_dev *dev = binding->published;

	if (!dev)
		return;
	strscpy(binding->name, dev_name(&dev->ib.dev), sizeof(binding->name));
	vpr_dev_withdraw(dev);
	if (dev != binding->owner)
		vpr_dev_free(dev);
	binding->published = NULL;
}

static int publish_owner(struct vpr_binding *binding)
{
	long left = binding->hello_due - jiffies;
	int err = vpr_dev_await_hello(binding->owner, max(left, 0L));

	if (err)
		return err;
	withdraw(binding);
	err = vpr_dev_publish(binding->owner, binding->name);
	if (!err)
		binding->published = binding->owner;
	return err;
}

/* Does what can be done now towards a working device, and plans the rest. */
static void advance(struct vpr_binding *binding)
{
	struct vpr_dev *owner = binding->owner;
	int err = 0;

	if (owner && pvrdmad_gone(owner->status)) {
		/* Other VMM devices do not survive a start without a daemon. */
		if (owner->health.timed_out && !vpr_carrier_reconnects(binding->vdev))
			return;
		close_owner(binding);
	}
	if (!binding->owner)
		err = open_owner(binding);
	if (!err && binding->owner != binding->published)
		err = publish_owner(binding);

	if (err == -EINPROGRESS) {
		recover_after(binding, HELLO_POLL_INTERVAL);
	} else if (err) {
		dev_err(&binding->vdev->dev, "no RDMA device yet: %pe\n", ERR_PTR(err));
		/* A dead one has queued the next attempt itself. */
		if (binding->owner && pvrdmad_gone(binding->owner->status))
			return;
		close_owner(binding);
		recover_after(binding, RETRY_INTERVAL);
	}
}

static void recover(struct work_struct *work)
{
	struct vpr_binding *binding =
		container_of(work, struct vpr_binding, recovery.work);

	guard(mutex)(&binding->mutex);
	/* A shutdown resets the device, which must stay so for a kexec. */
	if (!binding->removed && system_state <= SYSTEM_RUNNING)
		advance(binding);
}

/* Whoever put the machine to sleep finds the new device when that call returns. */
static int power_changed(struct notifier_block *notifier, unsigned long event,
			 void *unused)
{
	struct vpr_binding *binding =
		container_of(notifier, struct vpr_binding, pm_notifier);

	if (event == PM_POST_SUSPEND || event == PM_POST_HIBERNATION)
		flush_delayed_work(&binding->recovery);
	return NOTIFY_DONE;
}

static int vpr_probe(struct virtio_device *vdev)
{
	struct vpr_binding *binding =
		devm_kzalloc(&vdev->dev, sizeof(*binding), GFP_KERNEL);
	int err;

	if (!binding)
		return -ENOMEM;
	binding->vdev = vdev;
	vdev->priv = binding;
	mutex_init(&binding->mutex);
	INIT_DELAYED_WORK(&binding->recovery, recover);
	binding->pm_notifier.notifier_call = power_changed;

	scoped_guard(mutex, &binding->mutex) {
		err = vpr_carrier_identify(vdev, binding->mac) ?: open_owner(binding);
		if (!err)
			advance(binding);
	}
	if (!err)
		register_pm_notifier(&binding->pm_notifier);
	return err;
}

static void vpr_remove(struct virtio_device *vdev)
{
	struct vpr_binding *binding = vdev->priv;

	unregister_pm_notifier(&binding->pm_notifier);
	scoped_guard(mutex, &binding->mutex) {
		binding->removed = true;
		withdraw(binding);
		close_owner(binding);
	}
	cancel_delayed_work_sync(&binding->recovery);
	/* The virtio core sets DRIVER_OK even if no device owns the queues. */
	virtio_reset_device(vdev);
}

#ifdef CONFIG_PM_SLEEP
static int vpr_freeze(struct virtio_device *vdev)
{
	struct vpr_binding *binding = vdev->priv;

	guard(mutex)(&binding->mutex);
	close_owner(binding);
	return 0;
}

static int vpr_restore(struct virtio_device *vdev)
{
	struct vpr_binding *binding = vdev->priv;

	guard(mutex)(&binding->mutex);
	vpr_binding_recover(binding);
	return open_owner(binding);
}
#endif

/*
 * Without the block device's id: real disks would be offered to us, and the
 * core marks a device that a driver declines as failed. See carrier.c.
 */
static const struct virtio_device_id vpr_ids[] = {
	{ PVRDMAD_VIRTIO_ID, VIRTIO_DEV_ANY_ID },
	{ PVRDMAD_VIRTIO_ID_QEMU, VIRTIO_DEV_ANY_ID },
	{},
};
MODULE_DEVICE_TABLE(virtio, vpr_ids);

struct virtio_driver vpr_driver = {
	.driver.name = PVRDMAD_DRIVER_NAME,
	.id_table = vpr_ids,
	.probe = vpr_probe,
	.remove = vpr_remove,
#ifdef CONFIG_PM_SLEEP
	.freeze = vpr_freeze,
	.restore = vpr_restore,
#endif
};
