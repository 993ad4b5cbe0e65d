// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* One RDMA device, from its virtqueues and its HELLO to its end. */

#include <linux/dma-mapping.h>
#include <linux/rcupdate.h>
#include <linux/sizes.h>
#include <linux/slab.h>
#include <linux/virtio_config.h>

#include "driver.h"

static_assert(PAGE_SIZE == PVRDMAD_PAGE_SIZE, "only 4 KiB pages are supported");

/* A call and a heartbeat, of two buffers each */
#define MIN_COMMAND_QUEUE_SIZE 4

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

/* Undoes what another driver, or an earlier RDMA device, has left behind. */
static int renegotiate(struct virtio_device *vdev)
{
	int err;

	virtio_reset_device(vdev);
	virtio_add_status(vdev, VIRTIO_CONFIG_S_ACKNOWLEDGE);
	virtio_add_status(vdev, VIRTIO_CONFIG_S_DRIVER);
	err = vdev->config->finalize_features(vdev);
	if (!err)
		virtio_add_status(vdev, VIRTIO_CONFIG_S_FEATURES_OK);
	return err;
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
	return 0;
}

/* Leaves the device dead, and the virtqueues to its successor. */
void vpr_dev_close(struct vpr_dev *dev)
{
	/* First, as only the heartbeat ends a command that nobody answers. */
	if (dev->greeted)
		vpr_command(dev, PVRDMAD_CMD_GOODBYE, NULL, 0, NULL, 0);
	vpr_health_stop(dev);
	/* Whoever added a buffer just before may still be notifying. */
	synchronize_rcu();
	dev->vdev->config->del_vqs(dev->vdev);
}

/* Rings round up, so a limit that is no power of two could not be reached. */
static u32 ring_limit(u32 entries)
{
	return entries ? rounddown_pow_of_two(entries) : 0;
}

/* Returns -EINPROGRESS if the daemon has not answered within `timeout` jiffies. */
int vpr_dev_await_hello(struct vpr_dev *dev, long timeout)
{
	struct pvrdmad_hello_response response;
	int err = vpr_command_await(dev, timeout, &response, sizeof(response));

	if (err == -EINPROGRESS)
		return err;
	if (err)
		return dev_err_probe(&dev->vdev->dev, err, "HELLO failed\n");
	dev->greeted = true;
	vpr_health_start(dev);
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
	return dev->features & PVRDMAD_FEATURE_SAVED_STATE ? vpr_give_pages(dev) : 0;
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
	/* The provider recognises us by this. */
	strscpy(ib->node_desc, "pvrdmad", sizeof(ib->node_desc));
	ib->phys_port_cnt = 1;
	ib->num_comp_vectors = 1;
	/* Tools look here for a PCI address and a NUMA node. */
	ib->dev.parent = dev->vdev->dev.parent;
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
	if (dev->features & PVRDMAD_FEATURE_COUNTERS)
		ib_set_device_ops(ib, &vpr_counter_ops);
	if (dev->features & PVRDMAD_FEATURE_REREGISTRATION)
		ib_set_device_ops(ib, &vpr_reregister_ops);
	if (dev->features & PVRDMAD_FEATURE_WINDOWS)
		ib_set_device_ops(ib, &vpr_window_ops);
	if (dev->features & PVRDMAD_FEATURE_RESIZING)
		ib_set_device_ops(ib, &vpr_resize_ops);
	if (dev->features & PVRDMAD_FEATURE_MULTICAST)
		ib_set_device_ops(ib, &vpr_multicast_ops);
	if (dev->caps.max_srq)
		ib_set_device_ops(ib, &vpr_srq_ops);
	if ((dev->caps.bmme_flags & PVRDMAD_BMME_FAST_REGISTER) ==
	    PVRDMAD_BMME_FAST_REGISTER)
		ib_set_device_ops(ib, &vpr_fast_mr_ops);
}

static void unregister(struct vpr_dev *dev)
{
	set_registered(dev, false);
	ib_unregister_device(&dev->ib);
}

void vpr_dev_withdraw(struct vpr_dev *dev)
{
	vpr_port_stop(dev);
	unregister(dev);
}

/* Registers the device, as `name` unless that is empty or taken. */
int vpr_dev_publish(struct vpr_dev *dev, const char *name)
{
	struct device *dma_device = dev->vdev->dev.parent;
	int err = -ENFILE;

	/* Otherwise the core would cut a huge page into 32 pieces. */
	dma_set_max_seg_size(dma_device, SZ_2G);
	describe(dev);
	if (*name)
		err = ib_register_device(&dev->ib, name, dma_device);
	if (err == -ENFILE)
		err = ib_register_device(&dev->ib, PVRDMAD_DRIVER_NAME "%d",
					 dma_device);
	if (err)
		return err;
	set_registered(dev, true);

	err = vpr_port_start(dev);
	if (err)
		unregister(dev);
	return err;
}

void vpr_dev_free(struct vpr_dev *dev)
{
	vpr_task_stop(&dev->health.notify);
	vpr_saved_free(dev);
	kfree(dev->events.buffers);
	kfree(dev->doorbells.buffers);
	kfree(dev->doorbells.spare);
	free_page((unsigned long)dev->status);
	ib_dealloc_device(&dev->ib);
}

struct vpr_dev *vpr_dev_alloc(struct vpr_binding *binding)
{
	struct vpr_dev *dev = ib_alloc_device(vpr_dev, ib);

	if (!dev)
		return NULL;
	dev->status = (void *)get_zeroed_page(GFP_KERNEL);
	if (!dev->status) {
		ib_dealloc_device(&dev->ib);
		return NULL;
	}
	dev->status->alive = 1;
	dev->vdev = binding->vdev;
	xa_init_flags(&dev->cqs, XA_FLAGS_LOCK_IRQ);
	xa_init_flags(&dev->qps, XA_FLAGS_LOCK_IRQ);
	xa_init_flags(&dev->srqs, XA_FLAGS_LOCK_IRQ);
	mutex_init(&dev->qp_handle_mutex);
	mutex_init(&dev->resize_mutex);
	mutex_init(&dev->registered_mutex);
	vpr_health_init(dev);
	vpr_port_init(dev);
	memcpy(dev->port.mac, binding->mac, sizeof(dev->port.mac));
	return dev;
}

/* Sets the virtqueues up and sends HELLO, which waits there for a daemon. */
int vpr_dev_open(struct vpr_dev *dev)
{
	struct pvrdmad_hello hello = { .features = PVRDMAD_FEATURES };
	int err = check_dma_is_physical(dev->vdev->dev.parent, dev->status) ?:
		  renegotiate(dev->vdev) ?: open_queues(dev);

	if (err)
		return err;
	err = vpr_command_send(dev, PVRDMAD_CMD_HELLO, &hello, sizeof(hello));
	if (err)
		vpr_dev_close(dev);
	return err;
}
