// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Memory regions: a process's, the kernel's DMA MR, and fast registration. */

#include "driver.h"

vpr_same_value(PVRDMAD_ACCESS_LOCAL_WRITE, IB_ACCESS_LOCAL_WRITE);
vpr_same_value(PVRDMAD_ACCESS_REMOTE_WRITE, IB_ACCESS_REMOTE_WRITE);
vpr_same_value(PVRDMAD_ACCESS_REMOTE_READ, IB_ACCESS_REMOTE_READ);
vpr_same_value(PVRDMAD_ACCESS_REMOTE_ATOMIC, IB_ACCESS_REMOTE_ATOMIC);
vpr_same_value(PVRDMAD_ACCESS_MW_BIND, IB_ACCESS_MW_BIND);
#ifdef HAVE_FLUSH
vpr_same_value(PVRDMAD_ACCESS_FLUSH_GLOBAL, IB_ACCESS_FLUSH_GLOBAL);
#endif
vpr_same_value(PVRDMAD_REREGISTER_TRANSLATION, IB_MR_REREG_TRANS);
vpr_same_value(PVRDMAD_REREGISTER_PD, IB_MR_REREG_PD);
vpr_same_value(PVRDMAD_REREGISTER_ACCESS, IB_MR_REREG_ACCESS);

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

static void free_mr(struct vpr_mr *mr)
{
	vpr_directory_free(&mr->directory);
	vpr_chunks_free(&mr->chunks);
	ib_umem_release(mr->umem);
	kfree(mr);
}

static void destroy_mr(struct vpr_dev *dev, struct vpr_mr *mr)
{
	vpr_destroy(dev, PVRDMAD_CMD_DESTROY_MR, mr->handle);
	free_mr(mr);
}

/* The device reads the chunks in short steps, between which others get their commands in. */
static struct vpr_mr *create_chunked_mr(struct ib_pd *pd, struct ib_umem *umem,
					struct pvrdmad_create_mr *request)
{
	struct pvrdmad_load_mr_response response = {};
	struct vpr_dev *dev = to_dev(pd->device);
	struct vpr_directory chunks = {};
	int err = vpr_chunks_of_umem(&chunks, umem);
	struct pvrdmad_handle load = {};
	struct vpr_mr *mr = ERR_PTR(err);

	if (!err) {
		request->flags = PVRDMAD_MR_CHUNKED;
		request->pdir_dma = vpr_directory_address(&chunks);
		request->nchunks = vpr_chunks_lead(umem);
		mr = create_mr(pd, request);
	}
	if (IS_ERR(mr)) {
		vpr_chunks_free(&chunks);
		return mr;
	}
	mr->chunks = chunks;
	load.handle = mr->handle;
	while (!err && !response.is_complete)
		err = vpr_ask(dev, PVRDMAD_CMD_LOAD_MR, &load, &response);
	if (!err)
		return mr;
	destroy_mr(dev, mr);
	return ERR_PTR(err);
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
	request.length = umem->length;
	if (to_dev(pd->device)->features & PVRDMAD_FEATURE_LARGE_MRS &&
	    ib_umem_num_pages(umem) >= PVRDMAD_TABLE_ENTRIES)
		return create_chunked_mr(pd, umem, &request);
	err = vpr_directory_of_umem(&directory, umem);
	if (err)
		return ERR_PTR(err);
	request.pdir_dma = vpr_directory_address(&directory);
	request.nchunks = directory.count;
	mr = create_mr(pd, &request);
	if (IS_ERR(mr)) {
		vpr_directory_free(&directory);
		return mr;
	}
	vpr_directory_was_read(to_dev(pd->device), &directory);
	mr->directory = directory;
	return mr;
}

/* Pins memory for `access`, and makes an MR of it that has the rights `granted`. */
static struct vpr_mr *pin_and_register(struct ib_pd *pd, u64 start, u64 length, u64 iova,
				       int access, int granted)
{
	struct vpr_dev *dev = to_dev(pd->device);
	struct ib_umem *umem;
	struct vpr_mr *mr;

	if (access & IB_ZERO_BASED)
		return ERR_PTR(-EOPNOTSUPP);
	/* With large MRs the only limit is the device's quota, which can change. */
	if (length > dev->caps.max_mr_size && !(dev->features & PVRDMAD_FEATURE_LARGE_MRS))
		return ERR_PTR(-EINVAL);
	if (offset_in_page(start) != offset_in_page(iova))
		return ERR_PTR(-EINVAL);

	umem = length ? ib_umem_get_va(pd->device, start, length, access) : NULL;
	if (IS_ERR(umem))
		return ERR_CAST(umem);
	mr = create_user_mr(pd, umem, iova, granted);
	if (IS_ERR(mr)) {
		ib_umem_release(umem);
		return mr;
	}
	mr->umem = umem;
	mr->access = access;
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
	struct vpr_mr *mr = pin_and_register(pd, start, length, iova, access, access);

	if (IS_ERR(mr))
		return ERR_CAST(mr);
	mr->ib.iova = iova;
	return &mr->ib;
}

static int dereg_mr(struct ib_mr *ib, struct ib_udata *udata)
{
	struct pvrdmad_destroy_mr request = { .handle = to_mr(ib)->handle, .unless_bound = 1 };

	/* When a process ends, the core tries again once its windows are gone. */
	if (vpr_tell(to_dev(ib->device), PVRDMAD_CMD_DESTROY_MR, &request) == -EBUSY)
		return -EBUSY;
	free_mr(to_mr(ib));
	return 0;
}

const struct ib_device_ops vpr_mr_ops = {
	.get_dma_mr = get_dma_mr,
	.reg_user_mr = reg_user_mr,
	.dereg_mr = dereg_mr,
};

/* The MR keeps its keys, and after a failure all else too. */
static struct ib_mr *rereg_user_mr(struct ib_mr *ib, int flags, u64 start, u64 length,
				   u64 iova, int access, struct ib_pd *pd,
				   struct ib_udata *udata)
{
	struct vpr_mr *mr = to_mr(ib), *donor = NULL;
	struct pvrdmad_reregister_mr request = {
		.mr_handle = mr->handle,
		.changes = flags,
		.pd_handle = to_pd(pd)->handle,
		.access_flags = access & VPR_ACCESS_FLAGS,
	};
	int err;

	if (!(flags & IB_MR_REREG_ACCESS))
		access = mr->access;
	if (access & (IB_ZERO_BASED | IB_ACCESS_ON_DEMAND))
		return ERR_PTR(-EOPNOTSUPP);
	if (flags & IB_MR_REREG_TRANS) {
		donor = pin_and_register(pd, start, length, iova, access, 0);
	} else if (mr->umem && !mr->umem->writable && ib_access_writable(access)) {
		/* Pages that were pinned for reading may be a file's, or shared with others. */
		donor = pin_and_register(pd, mr->umem->address, mr->umem->length, ib->iova,
					 access, 0);
	}
	if (IS_ERR(donor))
		return ERR_CAST(donor);
	if (donor) {
		request.changes |= PVRDMAD_REREGISTER_TRANSLATION;
		request.donor_handle = donor->handle;
	}

	err = vpr_tell(to_dev(ib->device), PVRDMAD_CMD_REREGISTER_MR, &request);
	if (!err)
		mr->access = access;
	if (!err && donor) {
		if (flags & IB_MR_REREG_TRANS)
			ib->iova = iova;
		swap(mr->umem, donor->umem);
		swap(mr->directory, donor->directory);
		swap(mr->chunks, donor->chunks);
	}
	if (donor)
		destroy_mr(to_dev(ib->device), donor);
	return ERR_PTR(err);
}

const struct ib_device_ops vpr_reregister_ops = {
	.rereg_user_mr = rereg_user_mr,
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
