// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Memory regions: a process's, the kernel's DMA MR, and fast registration. */

#include "driver.h"

vpr_same_value(PVRDMAD_ACCESS_LOCAL_WRITE, IB_ACCESS_LOCAL_WRITE);
vpr_same_value(PVRDMAD_ACCESS_REMOTE_WRITE, IB_ACCESS_REMOTE_WRITE);
vpr_same_value(PVRDMAD_ACCESS_REMOTE_READ, IB_ACCESS_REMOTE_READ);
vpr_same_value(PVRDMAD_ACCESS_REMOTE_ATOMIC, IB_ACCESS_REMOTE_ATOMIC);

static struct vpr_mr *create_mr(struct ib_pd *pd, struct pvrdmad_create_mr *request)
{
	struct vpr_mr *mr = kzalloc(sizeof(*mr), GFP_KERNEL);
	struct pvrdmad_create_mr_response response;
	int err;

	if (!mr)
		return ERR_PTR(-ENOMEM);
	request->pd_handle = to_pd(pd)->handle;
	err = vpr_ask(to_dev(pd->device), PVRDMAD_CMD_CREATE_MR, request, &response);
	if (err) {
		kfree(mr);
		return ERR_PTR(err);
	}
	mr->handle = response.mr_handle;
	mr->ib.lkey = response.lkey;
	mr->ib.rkey = response.rkey;
	return mr;
}

static struct ib_mr *get_dma_mr(struct ib_pd *pd, int access)
{
	struct pvrdmad_create_mr request = {
		.flags = PVRDMAD_MR_DMA,
		.access_flags = access,
	};
	struct vpr_mr *mr;

	/* A remote key to all of the guest's memory is not on offer. */
	if (access & ~IB_ACCESS_LOCAL_WRITE)
		return ERR_PTR(-EOPNOTSUPP);
	mr = create_mr(pd, &request);
	return IS_ERR(mr) ? ERR_CAST(mr) : &mr->ib;
}

/* An empty MR has no umem. */
static struct vpr_mr *create_user_mr(struct ib_pd *pd, struct ib_umem *umem,
				     u64 iova, int access)
{
	struct pvrdmad_create_mr request = {
		.flags = PVRDMAD_MR_USER,
		.start = iova,
		.access_flags = access & VPR_ACCESS_FLAGS,
	};
	struct vpr_directory directory;
	struct vpr_mr *mr;
	int err;

	if (!umem)
		return create_mr(pd, &request);
	err = vpr_directory_of_umem(&directory, umem);
	if (err)
		return ERR_PTR(err);
	request.length = umem->length;
	request.pdir_dma = vpr_directory_address(&directory);
	request.nchunks = directory.count;
	mr = create_mr(pd, &request);
	vpr_directory_free(&directory);
	return mr;
}

static struct ib_mr *reg_user_mr(struct ib_pd *pd, u64 start, u64 length,
				 u64 iova, int access,
#ifdef HAVE_DMA_HANDLE
				 /* Always NULL, since we allocate none */
				 struct ib_dmah *dma_handle,
#endif
				 struct ib_udata *udata)
{
	struct ib_umem *umem;
	struct vpr_mr *mr;

	if (access & IB_ZERO_BASED)
		return ERR_PTR(-EOPNOTSUPP);
	if (length > to_dev(pd->device)->caps.max_mr_size ||
	    offset_in_page(start) != offset_in_page(iova))
		return ERR_PTR(-EINVAL);

	umem = length ? ib_umem_get_va(pd->device, start, length, access) : NULL;
	if (IS_ERR(umem))
		return ERR_CAST(umem);
	mr = create_user_mr(pd, umem, iova, access);
	if (IS_ERR(mr)) {
		ib_umem_release(umem);
		return ERR_CAST(mr);
	}
	mr->umem = umem;
	return &mr->ib;
}

static int dereg_mr(struct ib_mr *ib, struct ib_udata *udata)
{
	struct vpr_mr *mr = to_mr(ib);

	vpr_destroy(to_dev(ib->device), PVRDMAD_CMD_DESTROY_MR, mr->handle);
	vpr_directory_free(&mr->directory);
	ib_umem_release(mr->umem);
	kfree(mr);
	return 0;
}

const struct ib_device_ops vpr_mr_ops = {
	.get_dma_mr = get_dma_mr,
	.reg_user_mr = reg_user_mr,
	.dereg_mr = dereg_mr,
};

static struct ib_mr *alloc_fast_mr(struct ib_pd *pd, enum ib_mr_type type,
				   u32 max_pages)
{
	struct pvrdmad_create_mr request = {
		.flags = PVRDMAD_MR_FAST,
		.nchunks = max_pages,
	};
	struct vpr_directory directory;
	struct vpr_mr *mr;
	int err;

	if (type != IB_MR_TYPE_MEM_REG)
		return ERR_PTR(-EOPNOTSUPP);
	if (max_pages > to_dev(pd->device)->caps.max_fast_reg_page_list_len)
		return ERR_PTR(-EINVAL);

	err = vpr_directory_alloc(&directory, max_pages);
	if (err)
		return ERR_PTR(err);
	mr = create_mr(pd, &request);
	if (IS_ERR(mr)) {
		vpr_directory_free(&directory);
		return ERR_CAST(mr);
	}
	mr->directory = directory;
	return &mr->ib;
}

static int append_page(struct ib_mr *ib, u64 page)
{
	return vpr_directory_append(&to_mr(ib)->directory, page);
}

static int map_fast_mr(struct ib_mr *ib, struct scatterlist *list, int count,
		       unsigned int *offset)
{
	if (ib->page_size != PVRDMAD_PAGE_SIZE)
		return -EINVAL;
	to_mr(ib)->directory.count = 0;
	return ib_sg_to_pages(ib, list, count, offset, append_page);
}

const struct ib_device_ops vpr_fast_mr_ops = {
	.alloc_mr = alloc_fast_mr,
	.map_mr_sg = map_fast_mr,
};
