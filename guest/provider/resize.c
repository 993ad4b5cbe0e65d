// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Resizing CQs and SRQs. Entries keep their numbers in the new ring. The device
 * copies page 0 as it moves, so the queue stays locked until that is done.
 */

#include "provider.h"

/* A smaller ring would save no memory, and only overrun sooner. */
#define MIN_CQ_ENTRIES (PVRDMAD_PAGE_SIZE / sizeof(struct pvrdmad_cqe))

static void exchange_rings(struct pv_ring *a, struct pv_ring *b)
{
	struct pv_ring first = *a;

	*a = *b;
	*b = first;
}

static int move_cq(struct pv_cq *cq, uint32_t wanted, const struct pvrdmad_array *array,
		   struct pv_ring *ring)
{
	struct pvrdmad_cqe *slots = pvrdmad_slots(ring->page0, array), *cqe;
	struct pvrdmad_cq *queue = &cq->queue;
	uint32_t last = array->entries - 1;
	struct ib_uverbs_resize_cq_resp response;
	struct {
		struct ibv_resize_cq core;
		struct pvrdmad_create_ring_in in;
	} command = { .in.address = (uintptr_t)ring->page0 };
	int err;

	if (pvrdmad_cq_entry(queue, queue->head + wanted))
		return EINVAL;
	/* A stamp of 0 is that of entry UINT32_MAX, which this slot must not seem to hold. */
	slots[last].stamp = queue->head;
	err = ibv_cmd_resize_cq(&cq->verbs.cq, array->entries, &command.core, sizeof(command),
				&response, sizeof(response));
	if (err)
		return err;

	for (uint32_t n = queue->head; (cqe = pvrdmad_cq_entry(queue, n)); n++)
		slots[n & last] = *cqe;
	queue->page0 = ring->page0;
	queue->slots = slots;
	queue->entries = array->entries;
	queue->wake.word = pvrdmad_word(ring->page0, PVRDMAD_CQ_POLL_WAKE);
	exchange_rings(&cq->ring, ring);
	return 0;
}

int pv_resize_cq(struct ibv_cq *verbs, int entries)
{
	struct pv_cq *cq = to_cq(verbs);
	struct pvrdmad_array array;
	struct pv_ring ring;
	int err;

	if (entries <= 0 || !pvrdmad_lay_out_cq(&array, &to_context(verbs->context)->limits,
						entries < MIN_CQ_ENTRIES ? MIN_CQ_ENTRIES : entries))
		return EINVAL;
	err = pv_ring_alloc(&ring, pvrdmad_pages_through(&array));
	if (err)
		return err;
	pthread_spin_lock(&cq->lock);
	err = move_cq(cq, entries, &array, &ring);
	pthread_spin_unlock(&cq->lock);
	pv_ring_free(&ring);
	return err;
}

static int move_srq(struct pv_srq *srq, struct ibv_srq_attr *attr, int mask,
		    const struct pvrdmad_array *array, struct pv_ring *ring)
{
	struct pvrdmad_wq *old = &srq->recv.queue, new;
	uint32_t head = pvrdmad_load(old->head);
	struct {
		struct ibv_modify_srq core;
		struct pvrdmad_create_ring_in in;
	} command = { .in.address = (uintptr_t)ring->page0 };
	int err;

	if (old->tail - head > attr->max_wr)
		return EINVAL;
	pvrdmad_wq_init(&new, ring->page0, array, false, old->status);
	new.tail = old->tail;
	new.cached_head = head;
	new.wake.last_rung = old->wake.last_rung;
	/* As for a CQ */
	((struct pvrdmad_wqe *)pvrdmad_wq_slot(&new, UINT32_MAX))->stamp = head;
	for (uint32_t n = head; n != old->tail; n++)
		memcpy(pvrdmad_wq_slot(&new, n), pvrdmad_wq_slot(old, n), old->stride);

	err = ibv_cmd_modify_srq(&srq->verbs, attr, mask, &command.core, sizeof(command));
	if (err)
		return err;
	*old = new;
	attr->max_wr = array->entries;
	exchange_rings(&srq->ring, ring);
	return 0;
}

int pv_resize_srq(struct pv_srq *srq, struct ibv_srq_attr *attr, int mask)
{
	struct pvrdmad_array array;
	struct pv_ring ring;
	int err;

	if (!pvrdmad_lay_out_srq(&array, &to_context(srq->verbs.context)->limits, attr->max_wr,
				 srq->recv.queue.max_sge))
		return EINVAL;
	err = pv_ring_alloc(&ring, pvrdmad_pages_through(&array));
	if (err)
		return err;
	pthread_spin_lock(&srq->recv.lock);
	err = move_srq(srq, attr, mask, &array, &ring);
	pthread_spin_unlock(&srq->recv.lock);
	pv_ring_free(&ring);
	return err;
}
