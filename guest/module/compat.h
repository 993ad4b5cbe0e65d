/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* What differs between kernels. Kbuild finds out which this one has. */
#ifndef VPR_COMPAT_H
#define VPR_COMPAT_H

#include <linux/mm.h>
#include <linux/virtio_config.h>
#include <rdma/ib_umem.h>
#include <rdma/ib_verbs.h>

#ifndef HAVE_VM_FLAGS_CLEAR
#define vm_flags_clear(vma, flags) ((vma)->vm_flags &= ~(flags))
#endif

#ifndef HAVE_REGISTERED_EVENT_HANDLER
#define registered_event_handler event_handler
#endif

#ifndef HAVE_UMEM_GET_VA
#define ib_umem_get_va ib_umem_get
#endif

/* The last parameter of create_cq */
#ifdef HAVE_CREATE_CQ_BUNDLE
#define vpr_cq_caller uverbs_attr_bundle
#define vpr_cq_udata(caller) ((caller) ? &(caller)->driver_udata : NULL)
#else
#define vpr_cq_caller ib_udata
#define vpr_cq_udata(caller) (caller)
#endif

#ifndef HAVE_VIRTQUEUE_INFO
struct virtqueue_info {
	const char *name;
	vq_callback_t *callback;
};

static inline int vpr_find_vqs(struct virtio_device *vdev, unsigned int count,
			       struct virtqueue **vqs, struct virtqueue_info *info,
			       struct irq_affinity *affinity)
{
	vq_callback_t *callbacks[PVRDMAD_QUEUE_COUNT];
	const char *names[PVRDMAD_QUEUE_COUNT];

	for (unsigned int i = 0; i < count; i++) {
		callbacks[i] = info[i].callback;
		names[i] = info[i].name;
	}
	return virtio_find_vqs(vdev, count, vqs, callbacks, names, affinity);
}
#define virtio_find_vqs vpr_find_vqs
#endif

#endif
