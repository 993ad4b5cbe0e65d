/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * The guest's half of the fast rings, for the driver and the provider alike.
 * The caller holds a lock per work queue and per CQ.
 */
#ifndef PVRDMAD_RING_H
#define PVRDMAD_RING_H

#include "pvrdmad-layout.h"

#ifdef __KERNEL__
#include <asm/barrier.h>
#include <linux/errno.h>
/* The virt_ barriers stay real in a kernel that is built for one CPU. */
#define pvrdmad_load(word) virt_load_acquire(word)
#define pvrdmad_store(word, value) virt_store_release(word, value)
#define pvrdmad_fence() virt_mb()
#else
#include <errno.h>
#define pvrdmad_load(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
#define pvrdmad_store(word, value) __atomic_store_n(word, value, __ATOMIC_RELEASE)
#define pvrdmad_fence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#endif

#ifdef __x86_64__
#define pvrdmad_claim_line(byte) __asm__ volatile("prefetchw %0" : : "m"(*(byte)))
#else
#define pvrdmad_claim_line(byte) __builtin_prefetch(byte, 1)
#endif

#define pvrdmad_rarely(condition) __builtin_expect(!!(condition), 0)

/* In a CQE's qp field: its QP was destroyed or reset. */
#define PVRDMAD_DISCARDED (~(__u64)0)

struct pvrdmad_wake {
	const __u32 *word;
	__u32 last_rung;
};

/* A send queue, a receive queue or an SRQ */
struct pvrdmad_wq {
	char *slots;
	__u32 entries;
	__u32 stride;
	__u32 max_sge;
	__u32 tail;
	__u32 cached_head;
	__u32 *head;
	struct pvrdmad_wake wake;
	const struct pvrdmad_status *status;
	/* Of a send queue whose process has a send bitmap */
	void *bitmap;
	__u32 bit;

	/* For flushing, under the lock of the CQ that it is attached to */
	__u64 qp_id;
	__u32 flush_opcode;
	struct pvrdmad_wq *next, **link;
};

struct pvrdmad_cq {
	char *page0;
	struct pvrdmad_cqe *slots;
	__u32 entries;
	__u32 head;
	__u32 empty_polls;
	struct pvrdmad_wake wake;
	const struct pvrdmad_status *status;

	struct pvrdmad_wq *queues;
	struct pvrdmad_cqe flushed;
};

static inline __u32 *pvrdmad_word(void *page0, unsigned int offset)
{
	return (__u32 *)((char *)page0 + offset);
}

static inline void *pvrdmad_slots(void *page0, const struct pvrdmad_array *array)
{
	return (char *)page0 + (size_t)array->first_page * PVRDMAD_PAGE_SIZE;
}

static inline bool pvrdmad_gone(const struct pvrdmad_status *status)
{
	return pvrdmad_rarely(!pvrdmad_load(&status->alive));
}

/* Whether the device asks for a doorbell that it has not yet been given */
static inline bool pvrdmad_take_token(struct pvrdmad_wake *wake, const __u32 *word)
{
	__u32 token = pvrdmad_load(word);

	if (!token || token == wake->last_rung)
		return false;
	wake->last_rung = token;
	return true;
}

/* Work queues */

static inline void pvrdmad_wq_init(struct pvrdmad_wq *wq, void *page0,
				   const struct pvrdmad_array *array, bool send,
				   const struct pvrdmad_status *status)
{
	*wq = (struct pvrdmad_wq){
		.slots = pvrdmad_slots(page0, array),
		.entries = array->entries,
		.stride = array->stride,
		.max_sge = array->max_sge,
		.head = pvrdmad_word(page0, send ? PVRDMAD_SEND_HEAD :
						   PVRDMAD_RECV_HEAD),
		.wake.word = pvrdmad_word(page0, send ? PVRDMAD_SEND_WAKE :
							PVRDMAD_RECV_WAKE),
		.status = status,
		.flush_opcode = send ? PVRDMAD_WC_SEND : PVRDMAD_WC_RECV,
	};
}

/* The device asks for a doorbell in a send bitmap that it has just accepted. */
static inline bool pvrdmad_bitmap_is_accepted(void *bitmap)
{
	return pvrdmad_load(pvrdmad_word(bitmap, PVRDMAD_BITMAP_WAKE));
}

static inline void pvrdmad_wq_use_bitmap(struct pvrdmad_wq *wq, void *bitmap,
					 __u32 qp_handle)
{
	wq->bitmap = bitmap;
	wq->bit = qp_handle % PVRDMAD_SEND_BITMAP_BITS;
}

static inline void *pvrdmad_wq_slot(const struct pvrdmad_wq *wq, __u32 n)
{
	return wq->slots + (size_t)(n & (wq->entries - 1)) * wq->stride;
}

/* The slot for the next WQE, or NULL if the queue is full */
static inline void *pvrdmad_wq_reserve(struct pvrdmad_wq *wq)
{
	if (pvrdmad_rarely(wq->tail - wq->cached_head >= wq->entries)) {
		wq->cached_head = pvrdmad_load(wq->head);
		if (wq->tail - wq->cached_head >= wq->entries)
			return NULL;
	}
	return pvrdmad_wq_slot(wq, wq->tail);
}

static inline void pvrdmad_wq_publish(struct pvrdmad_wq *wq,
				      struct pvrdmad_wqe *wqe)
{
	const char *ahead;

	wq->tail++;
	pvrdmad_store(&wqe->stamp, wq->tail);

	/* The fence after a post waits for its slot, so slots are claimed a few posts early. */
	ahead = pvrdmad_wq_slot(wq, wq->tail + 4);
	pvrdmad_claim_line(ahead);
	if (wq->stride > 64)
		pvrdmad_claim_line(ahead + 64);
}

/* The SGEs of verbs, in the kernel and outside, are laid out as the device's. */
static inline void pvrdmad_copy_sges(void *to, const void *from, __u32 count)
{
	struct pvrdmad_sge *out = to;
	const struct pvrdmad_sge *in = from;

	while (count--)
		__builtin_memcpy(out++, in++, sizeof(*out));
}

/* Returns 0 or a positive errno. */
static inline int pvrdmad_wq_post_recv(struct pvrdmad_wq *wq, __u64 wr_id,
				       const void *sges, __u32 num_sge)
{
	struct pvrdmad_wqe *wqe;

	if (pvrdmad_rarely(num_sge > wq->max_sge))
		return EINVAL;
	wqe = pvrdmad_wq_reserve(wq);
	if (pvrdmad_rarely(!wqe))
		return ENOMEM;
	wqe->wr_id = wr_id;
	wqe->num_sge = num_sge;
	pvrdmad_copy_sges(wqe + 1, sges, num_sge);
	pvrdmad_wq_publish(wq, wqe);
	return 0;
}

/* A bit that is still set leaves its cache line shared. */
static inline void pvrdmad_mark(__u32 *words, __u32 bit)
{
	__u32 *word = &words[bit / 32], mask = 1u << bit % 32;

	if (!(pvrdmad_load(word) & mask)) {
		__atomic_fetch_or(word, mask, __ATOMIC_RELEASE);
		pvrdmad_fence();
	}
}

/*
 * Ends a list of posts, and says whether to ring the doorbell. Once the device
 * is gone, doorbells tell the driver that there is something new to flush.
 */
static inline bool pvrdmad_wq_end_posts(struct pvrdmad_wq *wq)
{
	const __u32 *word = wq->wake.word;

	pvrdmad_fence();
	if (wq->bitmap) {
		if (!pvrdmad_load(word))
			return pvrdmad_gone(wq->status);
		pvrdmad_mark(pvrdmad_word(wq->bitmap, PVRDMAD_BITMAP_LEAVES), wq->bit);
		pvrdmad_mark(pvrdmad_word(wq->bitmap, PVRDMAD_BITMAP_SUMMARY), wq->bit / 32);
		word = pvrdmad_word(wq->bitmap, PVRDMAD_BITMAP_WAKE);
	}
	return pvrdmad_take_token(&wq->wake, word) || pvrdmad_gone(wq->status);
}

/* Completion queues */

static inline void pvrdmad_cq_init(struct pvrdmad_cq *cq, void *page0,
				   const struct pvrdmad_array *array,
				   const struct pvrdmad_status *status)
{
	*cq = (struct pvrdmad_cq){
		.page0 = page0,
		.slots = pvrdmad_slots(page0, array),
		.entries = array->entries,
		.wake.word = pvrdmad_word(page0, PVRDMAD_CQ_POLL_WAKE),
		.status = status,
	};
}

static inline __u32 pvrdmad_qp_handle(__u64 qp_id)
{
	return (__u32)qp_id;
}

static inline __u32 pvrdmad_qp_number(__u64 qp_id)
{
	return qp_id >> 32;
}

/* CQE number n, or NULL if the device has not published it */
static inline struct pvrdmad_cqe *pvrdmad_cq_entry(struct pvrdmad_cq *cq, __u32 n)
{
	struct pvrdmad_cqe *cqe = &cq->slots[n & (cq->entries - 1)];

	return pvrdmad_load(&cqe->stamp) == n + 1 ? cqe : NULL;
}

/*
 * An attached queue with unfinished work. This goes by the stamps, not by the
 * tail, so it needs no lock against posting.
 */
static inline struct pvrdmad_wq *pvrdmad_cq_busy_queue(struct pvrdmad_cq *cq)
{
	struct pvrdmad_wq *wq;

	for (wq = cq->queues; wq; wq = wq->next) {
		__u32 head = pvrdmad_load(wq->head);
		struct pvrdmad_wqe *wqe = pvrdmad_wq_slot(wq, head);

		if (pvrdmad_load(&wqe->stamp) == head + 1)
			break;
	}
	return wq;
}

/* Fails one WQE in place of a device that is gone, and moves its head. */
static inline const struct pvrdmad_cqe *pvrdmad_cq_flush_one(struct pvrdmad_cq *cq)
{
	struct pvrdmad_wq *wq = pvrdmad_cq_busy_queue(cq);
	const struct pvrdmad_wqe *wqe;
	__u32 head;

	if (!wq)
		return NULL;
	head = pvrdmad_load(wq->head);
	wqe = pvrdmad_wq_slot(wq, head);
	cq->flushed.wr_id = wqe->wr_id;
	cq->flushed.qp = wq->qp_id;
	cq->flushed.opcode = wq->flush_opcode;
	cq->flushed.status = PVRDMAD_STATUS_FLUSHED;
	pvrdmad_store(wq->head, head + 1);
	return &cq->flushed;
}

/* Takes the next completion, if any. It is valid until the next call on cq. */
static inline const struct pvrdmad_cqe *pvrdmad_cq_take(struct pvrdmad_cq *cq)
{
	/* Read first, so that the device's last CQEs precede any flush. */
	bool gone = pvrdmad_gone(cq->status);
	const struct pvrdmad_cqe *cqe;

	while ((cqe = pvrdmad_cq_entry(cq, cq->head))) {
		cq->head++;
		if (!pvrdmad_rarely(cqe->qp == PVRDMAD_DISCARDED))
			return cqe;
	}
	return gone ? pvrdmad_cq_flush_one(cq) : NULL;
}

/* Ends a poll, and says whether to ring the CQ's doorbell. */
static inline bool pvrdmad_cq_end_poll(struct pvrdmad_cq *cq, bool empty)
{
	__u32 threshold;

	if (!empty)
		cq->empty_polls = 0;
	else if (cq->empty_polls != ~0u)
		cq->empty_polls++;
	pvrdmad_store(pvrdmad_word(cq->page0, PVRDMAD_CQ_HEAD), cq->head);
	pvrdmad_store(pvrdmad_word(cq->page0, PVRDMAD_CQ_EMPTY_POLLS),
		      cq->empty_polls);
	if (!empty)
		return false;

	threshold = pvrdmad_load(pvrdmad_word(cq->page0, PVRDMAD_CQ_POLL_THRESHOLD));
	return threshold && cq->empty_polls >= threshold &&
	       pvrdmad_take_token(&cq->wake, cq->wake.word);
}

static inline void pvrdmad_cq_arm(struct pvrdmad_cq *cq, bool solicited_only)
{
	__u32 *word = pvrdmad_word(cq->page0, PVRDMAD_CQ_ARM);
	__u32 fired = pvrdmad_load(pvrdmad_word(cq->page0, PVRDMAD_CQ_FIRED));
	__u32 arm = pvrdmad_load(word);

	if (arm != fired && !(arm & PVRDMAD_ARM_SOLICITED))
		solicited_only = false;

	/* A sequence number that wraps onto `fired` would disarm the CQ. */
	do
		arm = (arm | PVRDMAD_ARM_SOLICITED) + 1 + solicited_only;
	while (arm == fired);
	pvrdmad_store(word, arm);
	pvrdmad_fence();
}

/* Whether a poll could return something */
static inline bool pvrdmad_cq_pending(struct pvrdmad_cq *cq)
{
	return pvrdmad_cq_entry(cq, cq->head) ||
	       (pvrdmad_gone(cq->status) && pvrdmad_cq_busy_queue(cq));
}

/* Drops the unread CQEs of a QP for which the device writes no more. */
static inline void pvrdmad_cq_discard(struct pvrdmad_cq *cq, __u64 qp_id)
{
	struct pvrdmad_cqe *cqe;
	__u32 n;

	for (n = cq->head; (cqe = pvrdmad_cq_entry(cq, n)); n++) {
		if (cqe->qp == qp_id)
			cqe->qp = PVRDMAD_DISCARDED;
		/* Give back at once the slots that nothing live precedes. */
		if (n == cq->head && cqe->qp == PVRDMAD_DISCARDED)
			cq->head++;
	}
	pvrdmad_store(pvrdmad_word(cq->page0, PVRDMAD_CQ_HEAD), cq->head);
}

static inline void pvrdmad_cq_attach(struct pvrdmad_cq *cq,
				     struct pvrdmad_wq *wq, __u64 qp_id)
{
	wq->qp_id = qp_id;
	wq->next = cq->queues;
	wq->link = &cq->queues;
	if (wq->next)
		wq->next->link = &wq->next;
	cq->queues = wq;
}

/* Does nothing to a queue that was never attached. */
static inline void pvrdmad_cq_detach(struct pvrdmad_wq *wq)
{
	if (!wq->link)
		return;
	*wq->link = wq->next;
	if (wq->next)
		wq->next->link = wq->link;
	wq->link = NULL;
}

#endif
