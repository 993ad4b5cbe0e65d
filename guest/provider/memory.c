// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Protection domains, memory regions and windows, and the memory of rings. */

#include <sys/mman.h>

#include "provider.h"

/* Fresh pages are zeroed and aligned, as the device wants them. */
int pv_ring_alloc(struct pv_ring *ring, uint32_t pages)
{
	ring->size = (size_t)pages * PVRDMAD_PAGE_SIZE;
	ring->page0 = mmap(NULL, ring->size, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (ring->page0 == MAP_FAILED)
		return errno;
	if (ibv_dontfork_range(ring->page0, ring->size)) {
		munmap(ring->page0, ring->size);
		return ENOMEM;
	}
	return 0;
}

void pv_ring_free(struct pv_ring *ring)
{
	ibv_dofork_range(ring->page0, ring->size);
	munmap(ring->page0, ring->size);
}

static struct ibv_pd *alloc_pd(struct ibv_context *context)
{
	struct ibv_pd *pd = calloc(1, sizeof(*pd));
	struct ib_uverbs_alloc_pd_resp response;
	struct ibv_alloc_pd command;
	int err;

	if (!pd)
		return NULL;
	err = ibv_cmd_alloc_pd(context, pd, &command, sizeof(command), &response,
			       sizeof(response));
	return err ? pv_fail(pd, err) : pd;
}

static int dealloc_pd(struct ibv_pd *pd)
{
	int err = ibv_cmd_dealloc_pd(pd);

	if (!err)
		free(pd);
	return err;
}

static struct ibv_mr *reg_mr(struct ibv_pd *pd, void *address, size_t length,
			     uint64_t iova, int access)
{
	struct verbs_mr *mr = calloc(1, sizeof(*mr));
	struct ib_uverbs_reg_mr_resp response;
	struct ibv_reg_mr command;
	int err;

	if (!mr)
		return NULL;
	err = ibv_cmd_reg_mr(pd, address, length, iova, access, mr, &command,
			     sizeof(command), &response, sizeof(response));
	return err ? pv_fail(mr, err) : &mr->ibv_mr;
}

static int rereg_mr(struct verbs_mr *mr, int flags, struct ibv_pd *pd, void *address,
		    size_t length, int access)
{
	struct ib_uverbs_rereg_mr_resp response;
	struct ibv_rereg_mr command;

	return ibv_cmd_rereg_mr(mr, flags, address, length, (uintptr_t)address, access, pd,
				&command, sizeof(command), &response, sizeof(response));
}

static int dereg_mr(struct verbs_mr *mr)
{
	int err = ibv_cmd_dereg_mr(mr);

	if (!err)
		free(mr);
	return err;
}

static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
	struct ibv_mw *mw = calloc(1, sizeof(*mw));
	struct ib_uverbs_alloc_mw_resp response;
	struct ibv_alloc_mw command;
	int err;

	if (!mw)
		return NULL;
	err = ibv_cmd_alloc_mw(pd, type, mw, &command, sizeof(command), &response,
			       sizeof(response));
	return err ? pv_fail(mw, err) : mw;
}

static int dealloc_mw(struct ibv_mw *mw)
{
	int err = ibv_cmd_dealloc_mw(mw);

	if (!err)
		free(mw);
	return err;
}

const struct verbs_context_ops pv_memory_ops = {
	.alloc_pd = alloc_pd,
	.dealloc_pd = dealloc_pd,
	.reg_mr = reg_mr,
	.rereg_mr = rereg_mr,
	.dereg_mr = dereg_mr,
	.alloc_mw = alloc_mw,
	.dealloc_mw = dealloc_mw,
};
