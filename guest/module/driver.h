/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The driver's objects, and what each file offers the others. */
#ifndef VPR_DRIVER_H
#define VPR_DRIVER_H

#include <linux/if_ether.h>
#include <linux/virtio.h>
#include <linux/xarray.h>
#include <rdma/ib_umem.h>
#include <rdma/ib_verbs.h>
#include <rdma/uverbs_ioctl.h>

#include "pvrdmad-ring.h"
#include "compat.h"
#include "task.h"

#define VPR_PORT 1
#define VPR_ACCESS_FLAGS (IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_WRITE | \
			  IB_ACCESS_REMOTE_READ | IB_ACCESS_REMOTE_ATOMIC | \
			  IB_ACCESS_MW_BIND | IB_ACCESS_FLUSH_GLOBAL)

/* For values that pass between verbs and the device untranslated */
#define vpr_same_value(a, b) static_assert((int)(a) == (int)(b))

/* The buffers of one command */
struct vpr_exchange {
	struct {
		struct pvrdmad_request_header header;
		u8 body[sizeof(struct pvrdmad_modify_qp)];
	} request;
	struct {
		struct pvrdmad_response_header header;
		u8 body[PVRDMAD_RESPONSE_SIZE -
			sizeof(struct pvrdmad_response_header)];
	} response;
	bool in_flight;
};

struct vpr_commands {
	struct virtqueue *vq;
	spinlock_t lock;		/* the virtqueue and in_flight */
	bool closed;
	unsigned int answered;
	u64 submitted;
	wait_queue_head_t wait;
	struct mutex mutex;		/* `call` */
	struct vpr_exchange call;
	struct vpr_exchange heartbeat;
};

/* One object's doorbell, which can wait for room without an allocation */
struct vpr_bell {
	struct pvrdmad_doorbell message;
	struct list_head backlog;
};

struct vpr_doorbells {
	struct virtqueue *vq;
	spinlock_t lock;		/* all of this, and each bell's link */
	bool closed;
	struct pvrdmad_doorbell *buffers;
	struct pvrdmad_doorbell **spare;
	unsigned int spare_count;
	struct list_head backlog;
};

struct vpr_events {
	struct virtqueue *vq;
	struct pvrdmad_event *buffers;
};

struct vpr_health {
	struct delayed_work heartbeat;
	struct vpr_task give_up;
	struct vpr_task notify;
	unsigned int last_answered;
	unsigned int missed;
	bool timed_out;			/* it died of the daemon's silence */
};

struct vpr_port {
	u8 mac[ETH_ALEN];
	/* The RDMA core's reference keeps it; before 6.12 it cannot be asked for. */
	struct net_device *nic;
	spinlock_t nic_lock;
	struct notifier_block notifier;
	struct vpr_task refresh;
	bool link_up;		/* as the device was last told */
	bool was_active;
};

/* A page directory, as the device reads it */
struct vpr_directory {
	u64 *tables;
	u32 capacity;
	u32 count;
};

struct vpr_dev {
	struct ib_device ib;
	struct virtio_device *vdev;
	bool greeted;			/* HELLO has succeeded */
	u64 features;			/* those that the device accepted */
	struct pvrdmad_caps caps;
	struct pvrdmad_limits limits;
	struct pvrdmad_status *status;
	atomic_t ah_count;

	/* By handle. Events run under a table's lock, so erasing ends them. */
	struct xarray cqs, qps, srqs;
	/* Keeps a QP handle from reuse while CQEs of its last owner remain. */
	struct mutex qp_handle_mutex;
	/* Makes the ring that we keep the one that the device was last given. */
	struct mutex resize_mutex;

	/* Whether ib_dispatch_event() may be called */
	struct mutex registered_mutex;
	bool registered;

	struct vpr_directory saved;	/* the pages for the device's state */
	struct vpr_commands commands;
	struct vpr_doorbells doorbells;
	struct vpr_events events;
	struct vpr_health health;
	struct vpr_port port;
};

/* A virtio device. It gets a new RDMA device for each daemon, and each resume. */
struct vpr_binding {
	struct virtio_device *vdev;
	u8 mac[ETH_ALEN];
	struct delayed_work recovery;
	struct notifier_block pm_notifier;

	struct mutex mutex;		/* all below */
	struct vpr_dev *owner;		/* of the virtqueues */
	struct vpr_dev *published;	/* the owner, or its dead predecessor */
	char name[IB_DEVICE_NAME_MAX];	/* the last that was withdrawn */
	unsigned long hello_due;	/* in jiffies */
	bool removed;
};

static inline struct vpr_dev *vpr_queue_owner(struct virtqueue *vq)
{
	struct vpr_binding *binding = vq->vdev->priv;

	return binding->owner;
}

/* The pages of a CQ, a QP or an SRQ */
struct vpr_ring {
	struct ib_umem *umem;	/* a process's */
	void *kernel;		/* or our own */
	struct vpr_directory directory;	/* while the device may read it */
};

struct vpr_context {
	struct ib_ucontext ib;
	u32 handle;
	struct vpr_ring send_bitmap;	/* zeroed if it has none */
};

struct vpr_pd {
	struct ib_pd ib;
	u32 handle;
};

struct vpr_ah {
	struct ib_ah ib;
	struct pvrdmad_address_vector av;
};

struct vpr_mr {
	struct ib_mr ib;
	u32 handle;
	int access;
	struct ib_umem *umem;
	struct vpr_directory directory;	/* while the device may read it */
	struct vpr_directory chunks;	/* of a large one */
};

struct vpr_mw {
	struct ib_mw ib;
	u32 handle;
};

struct vpr_cq {
	struct ib_cq ib;
	u32 handle;
	struct vpr_ring ring;
	struct vpr_bell bell;
	atomic_t has_flushes;
	spinlock_t lock;
	struct pvrdmad_cq queue;	/* kernel CQs only */
};

struct vpr_wq {
	struct vpr_bell bell;
	spinlock_t lock;
	struct pvrdmad_wq queue;	/* kernel queues only */
};

struct vpr_qp {
	struct ib_qp ib;
	u64 id;
	struct vpr_ring ring;
	struct vpr_wq send, recv;
	struct pvrdmad_qp_cap cap;
	enum ib_sig_type sig_type;
	struct mutex mutex;		/* changes of state */
	enum ib_qp_state state;
};

struct vpr_srq {
	struct ib_srq ib;
	u32 handle;
	u32 max_sge;
	struct vpr_ring ring;
	struct vpr_wq recv;
};

#define to_dev(p) container_of(p, struct vpr_dev, ib)
#define to_context(p) container_of(p, struct vpr_context, ib)
#define to_pd(p) container_of(p, struct vpr_pd, ib)
#define to_ah(p) container_of(p, struct vpr_ah, ib)
#define to_mr(p) container_of(p, struct vpr_mr, ib)
#define to_mw(p) container_of(p, struct vpr_mw, ib)
#define to_cq(p) container_of(p, struct vpr_cq, ib)
#define to_qp(p) container_of(p, struct vpr_qp, ib)
#define to_srq(p) container_of(p, struct vpr_srq, ib)

/* The device knows the kernel as context 0. */
static inline u32 vpr_context_handle(struct ib_udata *udata)
{
	struct vpr_context *context =
		rdma_udata_to_drv_context(udata, struct vpr_context, ib);

	return context ? context->handle : 0;
}

static inline int vpr_reply(struct ib_udata *udata, void *reply, size_t size)
{
	return udata->outlen < size ? -EINVAL :
				      ib_copy_to_udata(udata, reply, size);
}

/* carrier.c */
bool vpr_carrier_reconnects(struct virtio_device *vdev);
int vpr_carrier_identify(struct virtio_device *vdev, u8 *mac);

/* binding.c */
extern struct virtio_driver vpr_driver;
void vpr_binding_recover(struct vpr_binding *binding);

/* device.c */
struct vpr_dev *vpr_dev_alloc(struct vpr_binding *binding);
int vpr_dev_open(struct vpr_dev *dev);
int vpr_dev_await_hello(struct vpr_dev *dev, long timeout);
int vpr_dev_publish(struct vpr_dev *dev, const char *name);
void vpr_dev_withdraw(struct vpr_dev *dev);
void vpr_dev_close(struct vpr_dev *dev);
void vpr_dev_free(struct vpr_dev *dev);

/* command.c */
void vpr_commands_init(struct vpr_dev *dev, struct virtqueue *vq);
void vpr_commands_close(struct vpr_dev *dev);
void vpr_commands_interrupt(struct virtqueue *vq);
int vpr_command_send(struct vpr_dev *dev, u32 cmd, const void *request,
		     size_t request_size);
int vpr_command_await(struct vpr_dev *dev, long timeout, void *response,
		      size_t response_size);
int vpr_command(struct vpr_dev *dev, u32 cmd, const void *request,
		size_t request_size, void *response, size_t response_size);
int vpr_give_pages(struct vpr_dev *dev);
#define vpr_ask(dev, cmd, request, response) \
	vpr_command(dev, cmd, request, sizeof(*(request)), \
		    response, sizeof(*(response)))
#define vpr_tell(dev, cmd, request) \
	vpr_command(dev, cmd, request, sizeof(*(request)), NULL, 0)
void vpr_destroy(struct vpr_dev *dev, u32 cmd, u32 handle);
int vpr_send_heartbeat(struct vpr_dev *dev);

/* doorbell.c */
int vpr_doorbells_init(struct vpr_dev *dev, struct virtqueue *vq);
void vpr_doorbells_close(struct vpr_dev *dev);
void vpr_doorbells_interrupt(struct virtqueue *vq);
void vpr_bell_init(struct vpr_bell *bell, u32 kind, u32 handle);
void vpr_bell_ring(struct vpr_dev *dev, struct vpr_bell *bell);
void vpr_bell_cancel(struct vpr_dev *dev, struct vpr_bell *bell);

/* event.c */
int vpr_events_init(struct vpr_dev *dev, struct virtqueue *vq);
void vpr_events_interrupt(struct virtqueue *vq);
void vpr_qp_event(struct vpr_dev *dev, u32 handle, enum ib_event_type type);
void vpr_device_event(struct vpr_dev *dev, enum ib_event_type type);

/* health.c */
void vpr_health_init(struct vpr_dev *dev);
void vpr_health_start(struct vpr_dev *dev);
void vpr_health_stop(struct vpr_dev *dev);
void vpr_announce_flushes(struct vpr_dev *dev, struct ib_cq *cq);

/* port.c */
extern const struct ib_device_ops vpr_port_ops;
void vpr_port_init(struct vpr_dev *dev);
int vpr_port_start(struct vpr_dev *dev);
void vpr_port_stop(struct vpr_dev *dev);

/* saved.c */
int vpr_saved_grow(struct vpr_dev *dev, struct pvrdmad_keep_state *request);
void vpr_saved_free(struct vpr_dev *dev);
void vpr_directory_was_read(struct vpr_dev *dev, struct vpr_directory *directory);

/* counters.c */
extern const struct ib_device_ops vpr_counter_ops;

/* pages.c */
int vpr_directory_alloc(struct vpr_directory *directory, size_t pages);
int vpr_directory_of_umem(struct vpr_directory *directory, struct ib_umem *umem);
int vpr_directory_append(struct vpr_directory *directory, u64 page);
u64 *vpr_directory_entry(const struct vpr_directory *directory, u32 index);
u64 vpr_directory_address(const struct vpr_directory *directory);
void vpr_directory_free(struct vpr_directory *directory);
int vpr_ring_get(struct vpr_ring *ring, struct vpr_dev *dev,
		 struct ib_udata *udata, u32 pages);
void *vpr_ring_page0(const struct vpr_ring *ring);
void vpr_ring_put(struct vpr_ring *ring);

/* chunks.c */
u32 vpr_chunks_lead(const struct ib_umem *umem);
int vpr_chunks_of_umem(struct vpr_directory *chunks, struct ib_umem *umem);
void vpr_chunks_free(struct vpr_directory *chunks);

/* resize.c */
extern const struct ib_device_ops vpr_resize_ops;
int vpr_resize_srq(struct vpr_srq *srq, u32 entries, struct ib_udata *udata);

/* mr.c, window.c and multicast.c */
extern const struct ib_device_ops vpr_reregister_ops, vpr_window_ops, vpr_multicast_ops;

/* verbs.c, mr.c, cq.c, qp.c, srq.c and post.c */
extern const struct ib_device_ops vpr_verbs_ops, vpr_mr_ops, vpr_fast_mr_ops,
	vpr_cq_ops, vpr_qp_ops, vpr_srq_ops, vpr_post_ops;

#endif
