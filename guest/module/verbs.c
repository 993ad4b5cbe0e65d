// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Device attributes, and the objects with no pages: contexts, PDs and AHs. */

#include <linux/mm.h>
#include <linux/module.h>

#include "driver.h"

/* The device's capability flags that need nothing from the driver */
#define PASSED_CAP_FLAGS (IB_DEVICE_BAD_PKEY_CNTR | IB_DEVICE_BAD_QKEY_CNTR | \
			  IB_DEVICE_CURR_QP_STATE_MOD | IB_DEVICE_RC_RNR_NAK_GEN)

static u64 negotiated_cap_flags(u64 features)
{
	u64 flags = 0;

	if (features & PVRDMAD_FEATURE_WINDOWS)
		flags |= IB_DEVICE_MEM_WINDOW | IB_DEVICE_MEM_WINDOW_TYPE_2B;
	if (features & PVRDMAD_FEATURE_RESIZING)
		flags |= IB_DEVICE_SRQ_RESIZE;
	if (features & PVRDMAD_FEATURE_FLUSH)
		flags |= IB_DEVICE_FLUSH_GLOBAL;
	if (features & PVRDMAD_FEATURE_ATOMIC_WRITE)
		flags |= IB_DEVICE_ATOMIC_WRITE;
	return flags;
}

static int query_device(struct ib_device *ib, struct ib_device_attr *attr,
			struct ib_udata *udata)
{
	const struct pvrdmad_limits *limits = &to_dev(ib)->limits;
	const struct pvrdmad_caps *caps = &to_dev(ib)->caps;

	*attr = (struct ib_device_attr){
		.fw_ver = caps->fw_ver,
		.sys_image_guid = caps->sys_image_guid,
		.vendor_id = caps->vendor_id,
		.vendor_part_id = caps->vendor_part_id,
		.hw_ver = caps->hw_ver,
		.device_cap_flags = (caps->device_cap_flags & PASSED_CAP_FLAGS) |
				    negotiated_cap_flags(to_dev(ib)->features) |
				    IB_DEVICE_PORT_ACTIVE_EVENT |
				    IB_DEVICE_SYS_IMAGE_GUID,
		.page_size_cap = PVRDMAD_PAGE_SIZE,
		.max_mr_size = caps->max_mr_size,
		.max_mr = caps->max_mr,
		.max_mw = caps->max_mw,
		.max_mcast_grp = caps->max_mcast_grp,
		.max_mcast_qp_attach = caps->max_mcast_qp_attach,
		.max_total_mcast_qp_attach = caps->max_total_mcast_qp_attach,
		.max_pd = caps->max_pd,
		.max_ah = caps->max_ah,
		.max_cq = caps->max_cq,
		.max_cqe = limits->max_cqe,
		.max_qp = caps->max_qp,
		.max_qp_wr = limits->max_qp_wr,
		.max_send_sge = limits->max_sge,
		.max_recv_sge = limits->max_sge,
		.max_sge_rd = caps->max_sge_rd,
		.max_qp_rd_atom = caps->max_qp_rd_atom,
		.max_qp_init_rd_atom = caps->max_qp_init_rd_atom,
		.max_res_rd_atom = caps->max_qp * caps->max_qp_rd_atom,
		.max_srq = caps->max_srq,
		.max_srq_wr = limits->max_srq_wr,
		.max_srq_sge = limits->max_srq_sge,
		.max_pkeys = caps->max_pkeys,
		.local_ca_ack_delay = caps->local_ca_ack_delay,
	};
	if ((caps->atomic_ops & PVRDMAD_ATOMIC_OPS) == PVRDMAD_ATOMIC_OPS)
		attr->atomic_cap = IB_ATOMIC_HCA;
	if (ib->ops.alloc_mr) {
		attr->device_cap_flags |= IB_DEVICE_MEM_MGT_EXTENSIONS;
		attr->max_fast_reg_page_list_len = caps->max_fast_reg_page_list_len;
	}
	return 0;
}

static void get_dev_fw_str(struct ib_device *ib, char *text)
{
	u64 version = to_dev(ib)->caps.fw_ver;

	snprintf(text, IB_FW_VERSION_NAME_MAX, "%u.%u.%u", (u16)(version >> 32),
		 (u16)(version >> 16), (u16)version);
}

/* Returns its page frame, or 0: a process can do without, as when it may lock no more memory. */
static u64 pin_send_bitmap(struct vpr_ring *bitmap, struct vpr_dev *dev,
			   struct ib_udata *udata)
{
	u64 pfn;

	if (!(dev->features & PVRDMAD_FEATURE_SEND_BITMAP) ||
	    vpr_ring_get(bitmap, dev, udata, 1)) {
		*bitmap = (struct vpr_ring){};
		return 0;
	}
	pfn = PHYS_PFN(virt_to_phys(vpr_ring_page0(bitmap)));
	vpr_directory_free(&bitmap->directory);
	return pfn;
}

static int alloc_context(struct ib_ucontext *ib, struct ib_udata *udata)
{
	struct vpr_dev *dev = to_dev(ib->device);
	struct pvrdmad_alloc_context_out out = { .limits = dev->limits };
	struct vpr_ring *bitmap = &to_context(ib)->send_bitmap;
	struct pvrdmad_create_uc request = { .pfn = pin_send_bitmap(bitmap, dev, udata) };
	struct pvrdmad_handle response;
	int err = vpr_reply(udata, &out, sizeof(out)) ?:
		  vpr_ask(dev, PVRDMAD_CMD_CREATE_UC, &request, &response);

	if (err)
		vpr_ring_put(bitmap);
	else
		to_context(ib)->handle = response.handle;
	return err;
}

static void dealloc_context(struct ib_ucontext *ib)
{
	vpr_destroy(to_dev(ib->device), PVRDMAD_CMD_DESTROY_UC,
		    to_context(ib)->handle);
	vpr_ring_put(&to_context(ib)->send_bitmap);
}

/*
 * Having this lets the driver go while processes hold contexts. The core does
 * the work: it destroys their objects and revokes the status page.
 */
static void disassociate_context(struct ib_ucontext *ib)
{
}

static int map_status_page(struct ib_ucontext *ib, struct vm_area_struct *vma)
{
	if (vma->vm_pgoff)
		return -EINVAL;
	if (vma->vm_flags & VM_WRITE)
		return -EPERM;
	vm_flags_clear(vma, VM_MAYWRITE);
	return rdma_user_mmap_io(ib, vma,
				 PHYS_PFN(virt_to_phys(to_dev(ib->device)->status)),
				 PAGE_SIZE, vma->vm_page_prot, NULL);
}

static int alloc_pd(struct ib_pd *ib, struct ib_udata *udata)
{
	struct pvrdmad_handle request = { .handle = vpr_context_handle(udata) };
	struct pvrdmad_handle response;
	int err = vpr_ask(to_dev(ib->device), PVRDMAD_CMD_CREATE_PD, &request,
			  &response);

	if (!err)
		to_pd(ib)->handle = response.handle;
	return err;
}

static int dealloc_pd(struct ib_pd *ib, struct ib_udata *udata)
{
	vpr_destroy(to_dev(ib->device), PVRDMAD_CMD_DESTROY_PD, to_pd(ib)->handle);
	return 0;
}

/* The device has no AHs: each UD send carries its address vector. */
static int create_ah(struct ib_ah *ib, struct rdma_ah_init_attr *init,
		     struct ib_udata *udata)
{
	const struct ib_global_route *route = rdma_ah_read_grh(init->ah_attr);
	struct pvrdmad_create_ah_out out = { .av = {
		.port_pd = VPR_PORT << 24 | to_pd(ib->pd)->handle,
		.class_flow = route->traffic_class << 20 |
			      (route->flow_label & IB_GRH_FLOWLABEL_MASK),
		.src_path_bits = 0x80,	/* "has a GRH" */
		.gid_index = route->sgid_index,
		.hop_limit = route->hop_limit,
	} };
	struct vpr_dev *dev = to_dev(ib->device);
	int err;

	memcpy(out.av.dgid, route->dgid.raw, sizeof(out.av.dgid));
	memcpy(out.av.dmac, init->ah_attr->roce.dmac, sizeof(out.av.dmac));
	to_ah(ib)->av = out.av;
	err = udata ? vpr_reply(udata, &out, sizeof(out)) : 0;
	if (err)
		return err;
	return atomic_add_unless(&dev->ah_count, 1, dev->caps.max_ah) ? 0 : -ENOMEM;
}

static int destroy_ah(struct ib_ah *ib, u32 flags)
{
	atomic_dec(&to_dev(ib->device)->ah_count);
	return 0;
}

const struct ib_device_ops vpr_verbs_ops = {
	.owner = THIS_MODULE,
	/* The id of vmw_pvrdma would attract its provider, which cannot serve us. */
	.driver_id = RDMA_DRIVER_UNKNOWN,
	.uverbs_abi_ver = PVRDMAD_UVERBS_ABI,

	.query_device = query_device,
	.get_dev_fw_str = get_dev_fw_str,
	.alloc_ucontext = alloc_context,
	.dealloc_ucontext = dealloc_context,
	.disassociate_ucontext = disassociate_context,
	.mmap = map_status_page,
	.alloc_pd = alloc_pd,
	.dealloc_pd = dealloc_pd,
	.create_ah = create_ah,
	.create_user_ah = create_ah,
	.destroy_ah = destroy_ah,

	INIT_RDMA_OBJ_SIZE(ib_ucontext, vpr_context, ib),
	INIT_RDMA_OBJ_SIZE(ib_pd, vpr_pd, ib),
	INIT_RDMA_OBJ_SIZE(ib_ah, vpr_ah, ib),
};
