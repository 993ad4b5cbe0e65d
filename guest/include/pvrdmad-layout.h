/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * The sizes of rings, for the driver and the provider alike. Each function
 * checks a request against the limits and rounds it up. Asking again for what
 * was granted gives the same layout, which is how the two sides agree.
 */
#ifndef PVRDMAD_LAYOUT_H
#define PVRDMAD_LAYOUT_H

#ifndef __KERNEL__
#include <stdbool.h>
#include <stddef.h>
#endif

#include "pvrdmad-uverbs.h"

/* The features that this driver asks the device for */
#define PVRDMAD_FEATURES (PVRDMAD_FEATURE_FAST_RINGS | PVRDMAD_FEATURE_LINK_STATE | \
			  PVRDMAD_FEATURE_COUNTERS | PVRDMAD_FEATURE_SEND_BITMAP | \
			  PVRDMAD_FEATURE_SAVED_STATE | PVRDMAD_FEATURE_VERBS)

/* One array of entries within a ring's pages */
struct pvrdmad_array {
	__u32 first_page;
	__u32 pages;
	__u32 entries;
	__u32 stride;
	__u32 max_sge;
};

struct pvrdmad_qp_layout {
	struct pvrdmad_array send;
	struct pvrdmad_array recv;	/* empty on an SRQ */
	struct pvrdmad_qp_cap cap;
};

static inline __u32 pvrdmad_round_up_pow2(__u32 n)
{
	return n <= 1 ? 1 : 2u << (31 - __builtin_clz(n - 1));
}

static inline struct pvrdmad_array
pvrdmad_array(__u32 first_page, __u32 entries, __u32 entry_size, __u32 max_sge)
{
	struct pvrdmad_array array = {
		.first_page = first_page,
		.entries = pvrdmad_round_up_pow2(entries),
		.stride = pvrdmad_round_up_pow2(entry_size),
		.max_sge = max_sge,
	};

	array.pages = ((__u64)array.entries * array.stride +
		       PVRDMAD_PAGE_SIZE - 1) / PVRDMAD_PAGE_SIZE;
	return array;
}

/* The page count of a ring whose last array this is */
static inline __u32 pvrdmad_pages_through(const struct pvrdmad_array *array)
{
	return array->first_page + array->pages;
}

static inline struct pvrdmad_array
pvrdmad_recv_array(__u32 first_page, __u32 entries, __u32 max_sge)
{
	__u32 sges = max_sge ? max_sge : 1;

	return pvrdmad_array(first_page, entries, sizeof(struct pvrdmad_wqe) +
			     sges * sizeof(struct pvrdmad_sge), sges);
}

static inline bool pvrdmad_lay_out_cq(struct pvrdmad_array *array,
				      const struct pvrdmad_limits *limits,
				      __u32 entries)
{
	if (!entries || entries > limits->max_cqe)
		return false;
	*array = pvrdmad_array(1, entries, sizeof(struct pvrdmad_cqe), 0);
	return true;
}

static inline bool pvrdmad_lay_out_srq(struct pvrdmad_array *array,
				       const struct pvrdmad_limits *limits,
				       __u32 entries, __u32 max_sge)
{
	if (!entries || entries > limits->max_srq_wr ||
	    max_sge > limits->max_srq_sge)
		return false;
	*array = pvrdmad_recv_array(1, entries, max_sge);
	return true;
}

static inline bool pvrdmad_lay_out_qp(struct pvrdmad_qp_layout *layout,
				      const struct pvrdmad_limits *limits,
				      const struct pvrdmad_qp_cap *want,
				      bool on_srq)
{
	__u32 sges = want->max_send_sge ? want->max_send_sge : 1;
	__u32 payload = sges * sizeof(struct pvrdmad_sge);
	__u32 room;

	if (want->max_send_wr > limits->max_qp_wr || sges > limits->max_sge ||
	    want->max_inline_data > limits->max_inline_data)
		return false;
	if (!on_srq && (want->max_recv_wr > limits->max_qp_wr ||
			want->max_recv_sge > limits->max_sge))
		return false;

	if (payload < want->max_inline_data)
		payload = want->max_inline_data;
	layout->send = pvrdmad_array(1, want->max_send_wr,
				     sizeof(struct pvrdmad_send_wqe) + payload,
				     sges);
	layout->recv = (struct pvrdmad_array){
		.first_page = pvrdmad_pages_through(&layout->send),
	};
	if (!on_srq)
		layout->recv = pvrdmad_recv_array(layout->recv.first_page,
						  want->max_recv_wr,
						  want->max_recv_sge);

	/* Whatever the stride leaves over is free inline space. */
	room = layout->send.stride - sizeof(struct pvrdmad_send_wqe);
	layout->cap = (struct pvrdmad_qp_cap){
		.max_send_wr = layout->send.entries,
		.max_recv_wr = layout->recv.entries,
		.max_send_sge = layout->send.max_sge,
		.max_recv_sge = layout->recv.max_sge,
		.max_inline_data = room < limits->max_inline_data ?
				   room : limits->max_inline_data,
	};
	return true;
}

/* Copies between any two of the QP size structures, whose names agree. */
#define pvrdmad_copy_qp_cap(to, from) do {			\
	(to)->max_send_wr = (from)->max_send_wr;		\
	(to)->max_recv_wr = (from)->max_recv_wr;		\
	(to)->max_send_sge = (from)->max_send_sge;		\
	(to)->max_recv_sge = (from)->max_recv_sge;		\
	(to)->max_inline_data = (from)->max_inline_data;	\
} while (0)

#endif
