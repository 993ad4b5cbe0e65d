// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Binding to the virtio device, and letting go of it. */

#include <linux/dma-mapping.h>
#include <linux/module.h>
#include <linux/virtio_config.h>

#include "driver.h"

static_assert(PAGE_SIZE == PVRDMAD_PAGE_SIZE, "only 4 KiB pages are supported");

/* A call and a heartbeat, of two buffers each */
#define MIN_COMMAND_QUEUE_SIZE 4

static bool is_ours(struct virtio_device *vdev)
{
	if (!vdev->config->get) {
		dev_notice(&vdev->dev,
			   "no config space; if this is pvrdmad, give QEMU config_size=16\n");
		return false;
	}
	return virtio_cread32(vdev, offsetof(struct pvrdmad_config, magic)) ==
	       PVRDMAD_MAGIC;
}

/*
 * The daemon reads guest-physical addresses, while the RDMA core hands us what
 * the DMA API returns. An IOMMU or bounce buffers would make the two differ.
 */
static int check_dma_is_physical(struct device *dma_device, void *page)
{
	dma_addr_t address = dma_map_single(dma_device, page, PAGE_SIZE,
					    DMA_TO_DEVICE);

	if (dma_mapping_error(dma_device, address))
		return -ENOMEM;
	dma_unmap_single(dma_device, address, PAGE_SIZE, DMA_TO_DEVICE);
	if (address == virt_to_phys(page))
		return 0;
	return dev_err_probe(dma_device, -EOPNOTSUPP,
			     "DMA is translated; boot with iommu=pt and without swiotlb=force\n");
}

static int open_queues(struct vpr_dev *dev)
{
	struct virtqueue_info info[PVRDMAD_QUEUE_COUNT] = {
		[PVRDMAD_QUEUE_COMMANDS] = { "commands", vpr_commands_interrupt },
		[PVRDMAD_QUEUE_EVENTS] = { "events", vpr_events_interrupt },
		[PVRDMAD_QUEUE_WAKE] = { "wake", vpr_doorbells_interrupt },
	};
	struct virtqueue *vqs[PVRDMAD_QUEUE_COUNT];
	struct virtio_device *vdev = dev->vdev;
	int err = virtio_find_vqs(vdev, PVRDMAD_QUEUE_COUNT, vqs, info, NULL);

	if (err)
		return dev_err_probe(&vdev->dev, err, "needs %d virtqueues\n",
				     PVRDMAD_QUEUE_COUNT);

	vpr_commands_init(dev, vqs[PVRDMAD_QUEUE_COMMANDS]);
	if (virtqueue_get_vring_size(dev->commands.vq) < MIN_COMMAND_QUEUE_SIZE)
		err = dev_err_probe(&vdev->dev, -EINVAL,
				    "needs virtqueues of %d entries or more\n",
				    MIN_COMMAND_QUEUE_SIZE);
	err = err ?: vpr_doorbells_init(dev, vqs[PVRDMAD_QUEUE_WAKE]);
	err = err ?: vpr_events_init(dev, vqs[PVRDMAD_QUEUE_EVENTS]);
	if (err) {
		vdev->config->del_vqs(vdev);
		return err;
	}

	virtio_device_ready(vdev);
	virtqueue_notify(dev->events.vq);
	vpr_health_start(dev);
	return 0;
}

static void close_queues(struct vpr_dev *dev)
{
	/* First, as only the heartbeat ends a command that nobody answers. */
	vpr_command(dev, PVRDMAD_CMD_GOODBYE, NULL, 0, NULL, 0);
	vpr_health_stop(dev);
	virtio_reset_device(dev->vdev);
	dev->vdev->config->del_vqs(dev->vdev);
}

/* Rings round up, so a limit that is no power of two could not be reached. */
static u32 ring_limit(u32 entries)
{
	return entries ? rounddown_pow_of_two(entries) : 0;
}

static int say_hello(struct vpr_dev *dev)
{
	struct pvrdmad_hello request = { .features = PVRDMAD_FEATURES };
	struct pvrdmad_hello_response response;
	int err = vpr_ask(dev, PVRDMAD_CMD_HELLO, &request, &response);

	if (err)
		return dev_err_probe(&dev->vdev->dev, err, "HELLO failed\n");
	if (!(response.features & PVRDMAD_FEATURE_FAST_RINGS) ||
	    !(response.caps.gid_types & PVRDMAD_GID_TYPE_ROCE_V2))
		return dev_err_probe(&dev->vdev->dev, -EOPNOTSUPP,
				     "needs fast rings and RoCE v2\n");

	dev->features = response.features;
	dev->caps = response.caps;
	dev->limits = (struct pvrdmad_limits){
		.max_qp_wr = ring_limit(dev->caps.max_qp_wr),
		.max_sge = dev->caps.max_sge,
		.max_inline_data = response.max_inline_data,
		.max_cqe = ring_limit(dev->caps.max_cqe),
		.max_srq_wr = ring_limit(dev->caps.max_srq_wr),
		.max_srq_sge = dev->caps.max_srq_sge,
	};
	return 0;
}

static void set_registered(struct vpr_dev *dev, bool registered)
{
	guard(mutex)(&dev->registered_mutex);
	dev->registered = registered;
}

static void describe(struct vpr_dev *dev)
{
	struct ib_device *ib = &dev->ib;

	ib->node_type = RDMA_NODE_IB_CA;
	ib->node_guid = dev->caps.node_guid;
	strscpy(ib->node_desc, "pvrdmad", sizeof(ib->node_desc));
	ib->phys_port_cnt = 1;
	ib->num_comp_vectors = 1;
	/* The provider recognises us by this parent's driver. */
	ib->dev.parent = &dev->vdev->dev;
	/* The commands that serve as doorbells */
	ib->uverbs_cmd_mask |= BIT_ULL(IB_USER_VERBS_CMD_POST_SEND) |
			       BIT_ULL(IB_USER_VERBS_CMD_POST_RECV) |
			       BIT_ULL(IB_USER_VERBS_CMD_POST_SRQ_RECV) |
			       BIT_ULL(IB_USER_VERBS_CMD_REQ_NOTIFY_CQ);

	ib_set_device_ops(ib, &vpr_verbs_ops);
	ib_set_device_ops(ib, &vpr_port_ops);
	ib_set_device_ops(ib, &vpr_mr_ops);
	ib_set_device_ops(ib, &vpr_cq_ops);
	ib_set_device_ops(ib, &vpr_qp_ops);
	ib_set_device_ops(ib, &vpr_post_ops);
	if (dev->caps.max_srq)
		ib_set_device_ops(ib, &vpr_srq_ops);
	if ((dev->caps.bmme_flags & PVRDMAD_BMME_FAST_REGISTER) ==
	    PVRDMAD_BMME_FAST_REGISTER)
		ib_set_device_ops(ib, &vpr_fast_mr_ops);
}

static void withdraw(struct vpr_dev *dev)
{
	set_registered(dev, false);
	ib_unregister_device(&dev->ib);
}

static int publish(struct vpr_dev *dev)
{
	int err;

	describe(dev);
	err = ib_register_device(&dev->ib, PVRDMAD_DRIVER_NAME "%d",
				 dev->vdev->dev.parent);
	if (err)
		return err;
	set_registered(dev, true);

	err = vpr_port_start(dev);
	if (err)
		withdraw(dev);
	return err;
}

static void free_dev(struct vpr_dev *dev)
{
	free_page((unsigned long)dev->status);
	ib_dealloc_device(&dev->ib);
}

static struct vpr_dev *alloc_dev(struct virtio_device *vdev)
{
	struct vpr_dev *dev = ib_alloc_device(vpr_dev, ib);

	if (!dev)
		return NULL;
	dev->status = (void *)get_zeroed_page(GFP_KERNEL);
	if (!dev->status) {
		free_dev(dev);
		return NULL;
	}
	dev->status->alive = 1;
	dev->vdev = vdev;
	vdev->priv = dev;
	xa_init_flags(&dev->cqs, XA_FLAGS_LOCK_IRQ);
	xa_init_flags(&dev->qps, XA_FLAGS_LOCK_IRQ);
	xa_init_flags(&dev->srqs, XA_FLAGS_LOCK_IRQ);
	mutex_init(&dev->qp_handle_mutex);
	mutex_init(&dev->registered_mutex);
	vpr_health_init(dev);
	vpr_port_init(dev);
	virtio_cread_bytes(vdev, offsetof(struct pvrdmad_config, mac),
			   dev->port.mac, sizeof(dev->port.mac));
	return dev;
}

static int vpr_probe(struct virtio_device *vdev)
{
	struct vpr_dev *dev;
	int err;

	if (!is_ours(vdev))
		return -ENODEV;
	dev = alloc_dev(vdev);
	if (!dev)
		return -ENOMEM;

	err = check_dma_is_physical(vdev->dev.parent, dev->status) ?:
	      open_queues(dev);
	if (err)
		goto free;
	err = say_hello(dev) ?: publish(dev);
	if (err)
		goto close;
	return 0;

close:
	close_queues(dev);
free:
	free_dev(dev);
	return err;
}

static void vpr_remove(struct virtio_device *vdev)
{
	struct vpr_dev *dev = vdev->priv;

	vpr_port_stop(dev);
	withdraw(dev);
	close_queues(dev);
	free_dev(dev);
}

static const struct virtio_device_id vpr_ids[] = {
	{ PVRDMAD_VIRTIO_ID, VIRTIO_DEV_ANY_ID },
	{ PVRDMAD_VIRTIO_ID_QEMU, VIRTIO_DEV_ANY_ID },
	{},
};
MODULE_DEVICE_TABLE(virtio, vpr_ids);

static struct virtio_driver vpr_driver = {
	.driver.name = PVRDMAD_DRIVER_NAME,
	.id_table = vpr_ids,
	.probe = vpr_probe,
	.remove = vpr_remove,
};
module_virtio_driver(vpr_driver);

MODULE_DESCRIPTION("Paravirtual RDMA over virtio, served by pvrdmad");
MODULE_LICENSE("Dual MIT/GPL");
