// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Finding the virtio devices that carry ours. Under QEMU that is a block device
 * with no capacity and an impossible block size, which virtio_blk declines.
 */

#include <linux/module.h>
#include <linux/virtio_blk.h>
#include <linux/virtio_ids.h>

#include "driver.h"

#define read_block_config(vdev, field, offset) \
	virtio_cread32(vdev, offsetof(struct virtio_blk_config, field) + (offset))

static bool is_block_device(struct virtio_device *vdev)
{
	return vdev->id.device == VIRTIO_ID_BLOCK;
}

/* Whether the VMM lets the device wait for a daemon */
bool vpr_carrier_reconnects(struct virtio_device *vdev)
{
	return is_block_device(vdev);
}

static unsigned int config_start(struct virtio_device *vdev)
{
	return is_block_device(vdev) ? PVRDMAD_CARRIER_CONFIG_OFFSET : 0;
}

/* In this order, as a real disk's config space may end before our fields. */
static bool is_ours(struct virtio_device *vdev)
{
	if (is_block_device(vdev) &&
	    (read_block_config(vdev, capacity, 0) ||
	     read_block_config(vdev, capacity, 4) ||
	     read_block_config(vdev, blk_size, 0) != PVRDMAD_CARRIER_BLOCK_SIZE))
		return false;
	return virtio_cread32(vdev, config_start(vdev) +
			      offsetof(struct pvrdmad_config, magic)) == PVRDMAD_MAGIC;
}

/* Fails unless the device is ours. `mac` gets the address of the paired NIC. */
int vpr_carrier_identify(struct virtio_device *vdev, u8 *mac)
{
	if (!vdev->config->get) {
		dev_notice(&vdev->dev,
			   "no config space; if this is pvrdmad, give QEMU config_size=16\n");
		return -ENODEV;
	}
	if (!is_ours(vdev))
		return -ENODEV;
	virtio_cread_bytes(vdev, config_start(vdev) +
			   offsetof(struct pvrdmad_config, mac), mac, ETH_ALEN);
	return 0;
}

static int claim_if_ours(struct device *device, void *unused)
{
	struct virtio_device *vdev = dev_to_virtio(device);
	struct device *transport;
	int err = 0;

	if (!is_block_device(vdev) || !vdev->config->get)
		return 0;
	/* The transport adds and removes the device under its own lock. */
	transport = get_device(device->parent);
	device_lock(transport);
	if (device_is_registered(device) && device->driver != &vpr_driver.driver &&
	    is_ours(vdev)) {
		/* Early kernels' virtio_blk takes any block size up to a page. */
		device_release_driver(device);
		err = device_driver_attach(&vpr_driver.driver, device);
	}
	device_unlock(transport);
	put_device(transport);
	if (err)
		dev_err(device, "cannot bind: %pe\n", ERR_PTR(err));
	return 0;
}

static void claim_block_devices(struct work_struct *work)
{
	bus_for_each_dev(vpr_driver.driver.bus, NULL, NULL, claim_if_ours);
}
static DECLARE_WORK(claim_work, claim_block_devices);

static int bus_changed(struct notifier_block *notifier, unsigned long event,
		       void *device)
{
	if (event == BUS_NOTIFY_ADD_DEVICE &&
	    is_block_device(dev_to_virtio((struct device *)device)))
		queue_work(system_freezable_wq, &claim_work);
	return NOTIFY_DONE;
}
static struct notifier_block bus_notifier = { .notifier_call = bus_changed };

static int __init vpr_init(void)
{
	int err = register_virtio_driver(&vpr_driver);

	if (err)
		return err;
	err = bus_register_notifier(vpr_driver.driver.bus, &bus_notifier);
	if (err) {
		unregister_virtio_driver(&vpr_driver);
		return err;
	}
	claim_block_devices(NULL);
	return 0;
}
module_init(vpr_init);

static void __exit vpr_exit(void)
{
	bus_unregister_notifier(vpr_driver.driver.bus, &bus_notifier);
	cancel_work_sync(&claim_work);
	unregister_virtio_driver(&vpr_driver);
}
module_exit(vpr_exit);

/* Has udev load the module wherever there is a virtio block device. */
MODULE_ALIAS("virtio:d00000002v*");
MODULE_DESCRIPTION("Paravirtual RDMA over virtio, served by pvrdmad");
MODULE_LICENSE("Dual MIT/GPL");
