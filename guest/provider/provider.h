/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The provider's objects, and what each file offers the others. */
#ifndef PV_PROVIDER_H
#define PV_PROVIDER_H

#include <infiniband/driver.h>
#include <pthread.h>
#include <stdlib.h>

#include "pvrdmad-ring.h"

/* For values that pass between verbs and the device untranslated */
#define pv_same_value(a, b) static_assert((int)(a) == (int)(b), #a " is " #b)

/* The pages of a CQ, a QP, an SRQ or a send bitmap */
struct pv_ring {
	void *page0;
	size_t size;
};

struct pv_context {
	struct verbs_context verbs;
	struct pvrdmad_limits limits;
	struct pvrdmad_status *status;
	struct pv_ring send_bitmap;
	bool marks_posts;	/* the driver and the device have taken that page */
};

struct pv_cq {
	struct verbs_cq verbs;
	pthread_spinlock_t lock;
	struct pvrdmad_cq queue;
	const struct pvrdmad_cqe *current;	/* between start_poll and end_poll */
	struct pv_ring ring;
};

struct pv_wq {
	pthread_spinlock_t lock;
	struct pvrdmad_wq queue;
};

/* The sends between ibv_wr_start() and ibv_wr_complete(), not yet stamped */
struct pv_batch {
	uint32_t first;
	int error;
	struct pvrdmad_send_wqe *current;	/* NULL after an error */
};

struct pv_qp {
	struct verbs_qp verbs;
	uint32_t max_inline_data;
	struct pv_wq send, recv;
	struct pv_batch batch;
	uint64_t id;
	struct pv_ring ring;
};

struct pv_srq {
	struct ibv_srq verbs;
	struct pv_wq recv;
	struct pv_ring ring;
};

struct pv_ah {
	struct ibv_ah verbs;
	struct pvrdmad_address_vector av;
};

#define to_context(p) container_of(p, struct pv_context, verbs.context)
#define to_cq(p) container_of(p, struct pv_cq, verbs.cq)
#define to_qp(p) container_of(p, struct pv_qp, verbs.qp)
#define to_srq(p) container_of(p, struct pv_srq, verbs)
#define to_ah(p) container_of(p, struct pv_ah, verbs)

/* How every constructor fails */
static inline void *pv_fail(void *object, int err)
{
	free(object);
	errno = err;
	return NULL;
}

/*
 * A doorbell is a system call, which can fail for want of memory. It must not
 * be lost, and the work is already posted, so there is only trying again.
 */
#define pv_ring_doorbell(call) do {} while ((call) == ENOMEM)

/* memory.c */
int pv_ring_alloc(struct pv_ring *ring, uint32_t pages);
void pv_ring_free(struct pv_ring *ring);
extern const struct verbs_context_ops pv_memory_ops;

/* batch.c */
int pv_check_batch_ops(const struct ibv_qp_init_attr_ex *init);
void pv_enable_batches(struct pv_qp *qp);

/* resize.c */
int pv_resize_cq(struct ibv_cq *verbs, int entries);
int pv_resize_srq(struct pv_srq *srq, struct ibv_srq_attr *attr, int mask);

/* poll.c */
void pv_enable_extended_polling(struct pv_cq *cq);

/* cq.c, poll.c, qp.c, srq.c and post.c */
extern const struct verbs_context_ops pv_cq_ops, pv_poll_ops, pv_qp_ops, pv_srq_ops,
	pv_post_ops;

#endif
