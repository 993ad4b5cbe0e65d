/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * What the provider and the kernel driver add to uverbs commands.
 *
 * Doorbells need no structure. They are the ordinary commands below, so uverbs
 * checks that the caller owns the object:
 *
 *   send queue, receive queue, SRQ   a post with no work request
 *   CQ                               a request for notification
 */
#ifndef PVRDMAD_UVERBS_H
#define PVRDMAD_UVERBS_H

#include "pvrdmad-abi.h"

#define PVRDMAD_DRIVER_NAME "virtio_pvrdma"
#define PVRDMAD_UVERBS_ABI 1

/* The bounds on a ring's size. Entry counts are powers of two. */
struct pvrdmad_limits {
	__u32 max_qp_wr;
	__u32 max_sge;
	__u32 max_inline_data;
	__u32 max_cqe;
	__u32 max_srq_wr;
	__u32 max_srq_sge;
};

/*
 * The page at offset 0 of a context's file, read-only. Zero means "gone", as
 * that is what a mapping reads once the kernel has revoked it.
 */
struct pvrdmad_status {
	__u32 alive;
};

struct pvrdmad_alloc_context_out {
	struct pvrdmad_limits limits;
};

/*
 * For creating a CQ, a QP or an SRQ: page-aligned, zeroed memory. Each side
 * works out its size from the command, with pvrdmad-layout.h. A context may
 * bring one such page, as its send bitmap.
 */
struct pvrdmad_create_ring_in {
	__aligned_u64 address;
};

struct pvrdmad_create_qp_out {
	__aligned_u64 qp_id;	/* as CQEs name the QP */
};

struct pvrdmad_create_ah_out {
	struct pvrdmad_address_vector av;
};

#endif
