// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Recognising the device, opening it, and address handles. */

#include <stdio.h>
#include <sys/mman.h>

#include "provider.h"

static int query_device(struct ibv_context *context,
			const struct ibv_query_device_ex_input *input,
			struct ibv_device_attr_ex *attr, size_t attr_size)
{
	struct ib_uverbs_ex_query_device_resp response;
	size_t size = sizeof(response);
	uint64_t version;
	int err;

	err = ibv_cmd_query_device_any(context, input, attr, attr_size, &response,
				       &size);
	if (err)
		return err;
	version = response.base.fw_ver;
	snprintf(attr->orig_attr.fw_ver, sizeof(attr->orig_attr.fw_ver), "%u.%u.%u",
		 (uint32_t)(version >> 32), (uint16_t)(version >> 16),
		 (uint16_t)version);
	return 0;
}

static int query_port(struct ibv_context *context, uint8_t port,
		      struct ibv_port_attr *attr)
{
	struct ibv_query_port command;

	return ibv_cmd_query_port(context, port, attr, &command, sizeof(command));
}

/* The kernel checks the source GID and the route, as for any RoCE adapter. */
static struct ibv_ah *create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
	struct pv_ah *ah = calloc(1, sizeof(*ah));
	struct {
		struct ib_uverbs_create_ah_resp core;
		struct pvrdmad_create_ah_out out;
	} response;
	int err;

	if (!ah)
		return NULL;
	err = ibv_cmd_create_ah(pd, &ah->verbs, attr, &response.core,
				sizeof(response));
	if (err)
		return pv_fail(ah, err);
	ah->av = response.out.av;
	return &ah->verbs;
}

static int destroy_ah(struct ibv_ah *ah)
{
	int err = ibv_cmd_destroy_ah(ah);

	if (!err)
		free(to_ah(ah));
	return err;
}

static void free_context(struct ibv_context *verbs)
{
	struct pv_context *context = to_context(verbs);

	munmap(context->status, PVRDMAD_PAGE_SIZE);
	verbs_uninit_context(&context->verbs);
	pv_ring_free(&context->send_bitmap);
	free(context);
}

static const struct verbs_context_ops device_ops = {
	.query_device_ex = query_device,
	.query_port = query_port,
	.create_ah = create_ah,
	.destroy_ah = destroy_ah,
	.free_context = free_context,
};

static int open_context(struct pv_context *context, int fd)
{
	struct {
		struct ibv_get_context core;
		struct pvrdmad_create_ring_in in;
	} command = { .in.address = (uintptr_t)context->send_bitmap.page0 };
	struct {
		struct ib_uverbs_get_context_resp core;
		struct pvrdmad_alloc_context_out out;
	} response;
	int err;

	err = ibv_cmd_get_context(&context->verbs, &command.core, sizeof(command),
#if IBVERBS_PABI_VERSION >= 57
				  NULL /* no descriptors */,
#endif
				  &response.core, sizeof(response));
	if (err)
		return err;
	context->limits = response.out.limits;
	context->marks_posts = pvrdmad_bitmap_is_accepted(context->send_bitmap.page0);
	context->status = mmap(NULL, PVRDMAD_PAGE_SIZE, PROT_READ, MAP_SHARED, fd, 0);
	return context->status == MAP_FAILED ? errno : 0;
}

static struct verbs_context *alloc_context(struct ibv_device *device, int fd,
					   void *private_data)
{
	struct pv_context *context;
	int err;

	context = verbs_init_and_alloc_context(device, fd, context, verbs,
					       RDMA_DRIVER_UNKNOWN);
	if (!context)
		return NULL;
	err = pv_ring_alloc(&context->send_bitmap, 1);
	if (!err) {
		err = open_context(context, fd);
		if (err)
			pv_ring_free(&context->send_bitmap);
	}
	if (err) {
		verbs_uninit_context(&context->verbs);
		return pv_fail(context, err);
	}

	verbs_set_ops(&context->verbs, &device_ops);
	verbs_set_ops(&context->verbs, &pv_memory_ops);
	verbs_set_ops(&context->verbs, &pv_cq_ops);
	verbs_set_ops(&context->verbs, &pv_poll_ops);
	verbs_set_ops(&context->verbs, &pv_qp_ops);
	verbs_set_ops(&context->verbs, &pv_post_ops);
	if (context->limits.max_srq_wr)
		verbs_set_ops(&context->verbs, &pv_srq_ops);
	return &context->verbs;
}

/*
 * We have no driver id, udev renames devices and the PCI id may be borrowed.
 * What does identify the device is its description, which cannot be changed.
 */
static bool match_device(struct verbs_sysfs_dev *device)
{
	char description[sizeof("pvrdmad\n") + 1];

	return ibv_read_sysfs_file(device->ibdev_path, "node_desc", description,
				   sizeof(description)) > 0 &&
	       !strcmp(description, "pvrdmad");
}

static struct verbs_device *alloc_device(struct verbs_sysfs_dev *device)
{
	return calloc(1, sizeof(struct verbs_device));
}

static void free_device(struct verbs_device *device)
{
	free(device);
}

/* libibverbs searches this for every other vendor's device, and crashes if there is none. */
static const struct verbs_match_ent no_ids[] = { { .kind = VERBS_MATCH_SENTINEL } };

static const struct verbs_device_ops provider = {
	.name = PVRDMAD_DRIVER_NAME,
	.match_min_abi_version = PVRDMAD_UVERBS_ABI,
	.match_max_abi_version = PVRDMAD_UVERBS_ABI,
	.match_table = no_ids,
	.match_device = match_device,
	.alloc_device = alloc_device,
	.uninit_device = free_device,
	.alloc_context = alloc_context,
};
PROVIDER_DRIVER(virtio_pvrdma, provider);
