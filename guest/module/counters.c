// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The port's counters: the device's own in hw_counters and `rdma statistic`,
 * and the standard ones that sysfs reads with performance management queries.
 */

#include <rdma/ib_mad.h>
#include <rdma/ib_pma.h>

#include "driver.h"

#define COUNTER(field) \
	[offsetof(struct pvrdmad_port_counters, field) / sizeof(u64)] = { .name = #field }

static const struct rdma_stat_desc names[] = {
	COUNTER(messages_sent),
	COUNTER(bytes_sent),
	COUNTER(messages_received),
	COUNTER(bytes_received),
	COUNTER(dropped_datagrams),
	COUNTER(error_completions),
	COUNTER(doorbells),
};

static_assert(ARRAY_SIZE(names) * sizeof(u64) == sizeof(struct pvrdmad_port_counters));

/* The standard data counters are in units of this many bytes. */
#define DATA_UNIT 4

static int query_counters(struct ib_device *ib, struct pvrdmad_port_counters *counters)
{
	return vpr_command(to_dev(ib), PVRDMAD_CMD_QUERY_COUNTERS, NULL, 0, counters,
			   sizeof(*counters));
}

static struct rdma_hw_stats *alloc_hw_port_stats(struct ib_device *ib, u32 port)
{
	return rdma_alloc_hw_stats_struct(names, ARRAY_SIZE(names),
					  RDMA_HW_STATS_DEFAULT_LIFESPAN);
}

static int get_hw_stats(struct ib_device *ib, struct rdma_hw_stats *stats,
			u32 port, int index)
{
	struct pvrdmad_port_counters counters;
	int err = query_counters(ib, &counters);

	if (err)
		return err;
	memcpy(stats->value, &counters, sizeof(counters));
	return ARRAY_SIZE(names);
}

/* There are no packets, so each message counts as one. */
static void fill_traffic(struct ib_pma_portcounters_ext *to,
			 const struct pvrdmad_port_counters *from)
{
	to->port_xmit_data = cpu_to_be64(from->bytes_sent / DATA_UNIT);
	to->port_rcv_data = cpu_to_be64(from->bytes_received / DATA_UNIT);
	to->port_xmit_packets = cpu_to_be64(from->messages_sent);
	to->port_rcv_packets = cpu_to_be64(from->messages_received);
}

/* Of the errors of a wire, only this one can happen here. */
static void fill_errors(struct ib_pma_portcounters *to,
			const struct pvrdmad_port_counters *from)
{
	to->port_xmit_discards = cpu_to_be16(min_t(u64, from->dropped_datagrams, U16_MAX));
}

static int process_mad(struct ib_device *ib, int flags, u32 port,
		       const struct ib_wc *wc, const struct ib_grh *grh,
		       const struct ib_mad *in, struct ib_mad *out,
		       size_t *out_size, u16 *out_pkey_index)
{
	void *answer = ((struct ib_pma_mad *)out)->data;
	__be16 attribute = in->mad_hdr.attr_id;
	struct pvrdmad_port_counters counters;

	/* What has a completion came from a peer, and is the connection manager's. */
	if (wc || in->mad_hdr.mgmt_class != IB_MGMT_CLASS_PERF_MGMT ||
	    in->mad_hdr.method != IB_MGMT_METHOD_GET)
		return IB_MAD_RESULT_SUCCESS;

	if (attribute == IB_PMA_CLASS_PORT_INFO)
		((struct ib_class_port_info *)answer)->capability_mask =
			IB_PMA_CLASS_CAP_EXT_WIDTH_NOIETF;
	else if (query_counters(ib, &counters))
		return IB_MAD_RESULT_FAILURE;
	else if (attribute == IB_PMA_PORT_COUNTERS_EXT)
		fill_traffic(answer, &counters);
	else if (attribute == IB_PMA_PORT_COUNTERS)
		fill_errors(answer, &counters);
	else
		return IB_MAD_RESULT_FAILURE;
	return IB_MAD_RESULT_SUCCESS | IB_MAD_RESULT_REPLY;
}

const struct ib_device_ops vpr_counter_ops = {
	.alloc_hw_port_stats = alloc_hw_port_stats,
	.get_hw_stats = get_hw_stats,
	.process_mad = process_mad,
};
