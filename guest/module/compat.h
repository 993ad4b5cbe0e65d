/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* What differs between kernels. Kbuild finds out which this one has. */
#ifndef VPR_COMPAT_H
#define VPR_COMPAT_H

#include <linux/mm.h>
#include <linux/mutex.h>
#include <linux/spinlock.h>
#include <linux/version.h>
#include <linux/virtio_config.h>
#include <rdma/ib_umem.h>
#include <rdma/ib_verbs.h>

#if LINUX_VERSION_CODE < KERNEL_VERSION(5, 14, 0)
#error "virtio_pvrdma needs Linux 5.14 or later"
#endif

/* Locks that are held to the end of a scope, of the kinds that the driver uses */
#ifndef guard
struct vpr_held {
	void *lock;
	unsigned long flags;
};

static inline struct vpr_held vpr_hold_mutex(struct mutex *lock)
{
	mutex_lock(lock);
	return (struct vpr_held){ .lock = lock };
}

static inline void vpr_release_mutex(struct vpr_held *held)
{
	mutex_unlock(held->lock);
}

static inline struct vpr_held vpr_hold_spinlock_irqsave(spinlock_t *lock)
{
	struct vpr_held held = { .lock = lock };

	spin_lock_irqsave(lock, held.flags);
	return held;
}

static inline void vpr_release_spinlock_irqsave(struct vpr_held *held)
{
	spin_unlock_irqrestore(held->lock, held->flags);
}

#define vpr_named_guard(kind, name) \
	struct vpr_held name __attribute__((cleanup(vpr_release_##kind), unused)) = \
		vpr_hold_##kind
#define guard(kind) vpr_named_guard(kind, __UNIQUE_ID(held))
#define scoped_guard(kind, lock) \
	for (vpr_named_guard(kind, held)(lock), *pending = &held; pending; pending = NULL)
#endif

#ifndef HAVE_VIRTIO_RESET_DEVICE
#define virtio_reset_device(vdev) ((vdev)->config->reset(vdev))
#endif

#ifndef HAVE_VM_FLAGS_CLEAR
#define vm_flags_clear(vma, flags) ((vma)->vm_flags &= ~(flags))
#endif

#ifndef HAVE_REGISTERED_EVENT_HANDLER
#define registered_event_handler event_handler
#endif

#ifndef HAVE_UMEM_GET_VA
#define ib_umem_get_va ib_umem_get
#endif

/* An older kernel can neither advertise these nor pass the right on. */
#ifndef HAVE_FLUSH
#define IB_DEVICE_FLUSH_GLOBAL 0
#define IB_ACCESS_FLUSH_GLOBAL 0
#endif

#ifndef HAVE_ATOMIC_WRITE
#define IB_DEVICE_ATOMIC_WRITE 0
#endif

#ifdef HAVE_RESIZE_USER_CQ
#define vpr_cq_size unsigned int
#else
#define vpr_cq_size int
#define resize_user_cq resize_cq
#endif

/* A umem's scatterlist, and how many of its entries have DMA addresses */
#ifdef HAVE_UMEM_APPEND_TABLE
#define vpr_umem_list(umem) ((umem)->sgt_append.sgt.sgl)
#define vpr_umem_mapped(umem) ((umem)->sgt_append.sgt.nents)
#else
#define vpr_umem_list(umem) ((umem)->sg_head.sgl)
#define vpr_umem_mapped(umem) ((umem)->nmap)
#endif

/* Counters used to have only names, and an array of these is an array of names. */
#ifndef HAVE_STAT_DESC
struct rdma_stat_desc {
	const char *name;
};

#define rdma_alloc_hw_stats_struct(descs, count, lifespan) \
	rdma_alloc_hw_stats_struct(&(descs)->name, count, lifespan)
#endif

/*
 * The RDMA core allocates and frees QPs, but once left that to the driver.
 * VPR_DEFINE_QP_ALLOCATION wraps qp.c's create_qp and destroy_qp if need be,
 * and VPR_QP_ALLOCATION_OPS puts them in its ib_device_ops.
 */
#ifdef HAVE_CORE_QP_ALLOCATION
#define VPR_DEFINE_QP_ALLOCATION
#define VPR_QP_ALLOCATION_OPS \
	.create_qp = create_qp, .destroy_qp = destroy_qp, INIT_RDMA_OBJ_SIZE(ib_qp, vpr_qp, ib)
#else
#define VPR_DEFINE_QP_ALLOCATION						\
static struct ib_qp *alloc_qp(struct ib_pd *pd, struct ib_qp_init_attr *init,	\
			      struct ib_udata *udata)				\
{										\
	struct vpr_qp *qp = kzalloc(sizeof(*qp), GFP_KERNEL);			\
	int err;								\
										\
	if (!qp)								\
		return ERR_PTR(-ENOMEM);					\
	qp->ib.device = pd->device;						\
	qp->ib.pd = pd;								\
	qp->ib.qp_type = init->qp_type;						\
	err = create_qp(&qp->ib, init, udata);					\
	if (!err)								\
		return &qp->ib;							\
	kfree(qp);								\
	return ERR_PTR(err);							\
}										\
										\
static int free_qp(struct ib_qp *ib, struct ib_udata *udata)			\
{										\
	int err = destroy_qp(ib, udata);					\
										\
	if (!err)								\
		kfree(to_qp(ib));						\
	return err;								\
}
#define VPR_QP_ALLOCATION_OPS .create_qp = alloc_qp, .destroy_qp = free_qp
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
