// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Queue pairs: creating, modifying, querying and destroying them. */

#include "driver.h"

static int check_init_attr(const struct ib_qp_init_attr *init, bool user)
{
	if (init->create_flags)
		return -EOPNOTSUPP;
	/* The device refuses UC unless it has accepted that feature. */
	if (init->qp_type != IB_QPT_RC && init->qp_type != IB_QPT_UC &&
	    init->qp_type != IB_QPT_UD && (init->qp_type != IB_QPT_GSI || user))
		return -EOPNOTSUPP;
	return init->send_cq && init->recv_cq ? 0 : -EINVAL;
}

static int lay_out(struct pvrdmad_qp_layout *layout, struct vpr_dev *dev,
		   const struct ib_qp_init_attr *init, bool user)
{
	struct pvrdmad_limits limits = dev->limits;
	struct pvrdmad_qp_cap want;

	pvrdmad_copy_qp_cap(&want, &init->cap);
	/* The kernel's SGEs hold DMA addresses, which we do not copy from. */
	if (!user)
		want.max_inline_data = limits.max_inline_data = 0;
	if (!pvrdmad_lay_out_qp(layout, &limits, &want, init->srq) ||
	    pvrdmad_pages_through(&layout->recv) > U16_MAX)
		return -EINVAL;
	return 0;
}

static int create_on_device(struct vpr_qp *qp, const struct ib_qp_init_attr *init,
			    const struct pvrdmad_qp_layout *layout)
{
	struct pvrdmad_create_qp request = {
		.pdir_dma = vpr_directory_address(&qp->ring.directory),
		.total_chunks = qp->ring.directory.count,
		.send_chunks = layout->send.pages,
		.pd_handle = to_pd(qp->ib.pd)->handle,
		.send_cq_handle = to_cq(init->send_cq)->handle,
		.recv_cq_handle = to_cq(init->recv_cq)->handle,
		.is_srq = !!init->srq,
		.srq_handle = init->srq ? to_srq(init->srq)->handle : 0,
		.cap = layout->cap,
		.access_flags = PVRDMAD_ACCESS_LOCAL_WRITE,
		.sq_sig_all = init->sq_sig_type == IB_SIGNAL_ALL_WR,
		.qp_type = init->qp_type,
	};
	struct pvrdmad_create_qp_response response;
	int err = vpr_ask(to_dev(qp->ib.device), PVRDMAD_CMD_CREATE_QP, &request,
			  &response);

	if (err)
		return err;
	vpr_directory_was_read(to_dev(qp->ib.device), &qp->ring.directory);
	qp->id = (u64)response.qpn << 32 | response.qp_handle;
	qp->ib.qp_num = response.qpn;
	vpr_bell_init(&qp->send.bell, PVRDMAD_DOORBELL_SEND, response.qp_handle);
	vpr_bell_init(&qp->recv.bell, PVRDMAD_DOORBELL_RECV, response.qp_handle);
	return 0;
}

static void open_kernel_queue(struct vpr_qp *qp, struct vpr_wq *wq,
			      const struct pvrdmad_array *array, struct ib_cq *ib_cq)
{
	struct vpr_cq *cq = to_cq(ib_cq);

	spin_lock_init(&wq->lock);
	pvrdmad_wq_init(&wq->queue, qp->ring.kernel, array, wq == &qp->send,
			to_dev(qp->ib.device)->status);
	guard(spinlock_irqsave)(&cq->lock);
	pvrdmad_cq_attach(&cq->queue, &wq->queue, qp->id);
}

static int claim_handle(struct vpr_dev *dev, struct vpr_qp *qp)
{
	guard(mutex)(&dev->qp_handle_mutex);
	return xa_insert_irq(&dev->qps, pvrdmad_qp_handle(qp->id), qp, GFP_KERNEL);
}

static int create_qp(struct ib_qp *ib, struct ib_qp_init_attr *init,
		     struct ib_udata *udata)
{
	struct vpr_dev *dev = to_dev(ib->device);
	struct pvrdmad_qp_layout layout;
	struct pvrdmad_create_qp_out out;
	struct vpr_qp *qp = to_qp(ib);
	int err;

	err = check_init_attr(init, udata) ?: lay_out(&layout, dev, init, udata);
	if (err)
		return err;
	err = vpr_ring_get(&qp->ring, dev, udata, pvrdmad_pages_through(&layout.recv));
	if (err)
		return err;
	err = create_on_device(qp, init, &layout);
	if (err)
		goto put_ring;

	mutex_init(&qp->mutex);
	qp->state = IB_QPS_RESET;
	qp->sig_type = init->sq_sig_type;
	qp->cap = layout.cap;
	pvrdmad_copy_qp_cap(&init->cap, &layout.cap);

	out.qp_id = qp->id;
	err = udata ? vpr_reply(udata, &out, sizeof(out)) : 0;
	err = err ?: claim_handle(dev, qp);
	if (err)
		goto destroy;

	if (qp->ring.kernel) {
		open_kernel_queue(qp, &qp->send, &layout.send, init->send_cq);
		if (!init->srq)
			open_kernel_queue(qp, &qp->recv, &layout.recv, init->recv_cq);
	}
	return 0;

destroy:
	vpr_destroy(dev, PVRDMAD_CMD_DESTROY_QP, pvrdmad_qp_handle(qp->id));
put_ring:
	vpr_ring_put(&qp->ring);
	return err;
}

static void clean_cq(struct vpr_qp *qp, struct vpr_wq *wq, struct ib_cq *ib_cq,
		     bool detach)
{
	struct vpr_cq *cq = to_cq(ib_cq);

	guard(spinlock_irqsave)(&cq->lock);
	pvrdmad_cq_discard(&cq->queue, qp->id);
	if (detach)
		pvrdmad_cq_detach(&wq->queue);
}

/* A process cleans its own CQs. */
static void clean_cqs(struct vpr_qp *qp, bool detach)
{
	if (!qp->ring.kernel)
		return;
	clean_cq(qp, &qp->send, qp->ib.send_cq, detach);
	clean_cq(qp, &qp->recv, qp->ib.recv_cq, detach);
}

static int destroy_qp(struct ib_qp *ib, struct ib_udata *udata)
{
	struct vpr_dev *dev = to_dev(ib->device);
	struct vpr_qp *qp = to_qp(ib);
	u32 handle = pvrdmad_qp_handle(qp->id);

	guard(mutex)(&dev->qp_handle_mutex);
	/* Before the command, after which the device may reuse the handle. */
	xa_erase_irq(&dev->qps, handle);
	vpr_bell_cancel(dev, &qp->send.bell);
	vpr_bell_cancel(dev, &qp->recv.bell);
	vpr_destroy(dev, PVRDMAD_CMD_DESTROY_QP, handle);
	clean_cqs(qp, true);
	vpr_ring_put(&qp->ring);
	return 0;
}

/* The scalar attributes, which have the same names and values on both sides */
#define copy_scalar_attrs(to, from) do {				\
	(to)->qp_state = (from)->qp_state;				\
	(to)->cur_qp_state = (from)->cur_qp_state;			\
	(to)->path_mtu = (from)->path_mtu;				\
	(to)->path_mig_state = (from)->path_mig_state;			\
	(to)->qkey = (from)->qkey;					\
	(to)->rq_psn = (from)->rq_psn;					\
	(to)->sq_psn = (from)->sq_psn;					\
	(to)->dest_qp_num = (from)->dest_qp_num;			\
	(to)->qp_access_flags = (from)->qp_access_flags;		\
	(to)->pkey_index = (from)->pkey_index;				\
	(to)->en_sqd_async_notify = (from)->en_sqd_async_notify;	\
	(to)->sq_draining = (from)->sq_draining;			\
	(to)->max_rd_atomic = (from)->max_rd_atomic;			\
	(to)->max_dest_rd_atomic = (from)->max_dest_rd_atomic;		\
	(to)->min_rnr_timer = (from)->min_rnr_timer;			\
	(to)->port_num = (from)->port_num;				\
	(to)->timeout = (from)->timeout;				\
	(to)->retry_cnt = (from)->retry_cnt;				\
	(to)->rnr_retry = (from)->rnr_retry;				\
} while (0)

static void path_to_device(struct pvrdmad_path *path, const struct rdma_ah_attr *ah)
{
	const struct ib_global_route *route = rdma_ah_read_grh(ah);

	*path = (struct pvrdmad_path){
		.flow_label = route->flow_label,
		.sgid_index = route->sgid_index,
		.hop_limit = route->hop_limit,
		.traffic_class = route->traffic_class,
		.sl = rdma_ah_get_sl(ah),
		.static_rate = rdma_ah_get_static_rate(ah),
		.ah_flags = rdma_ah_get_ah_flags(ah),
		.port_num = rdma_ah_get_port_num(ah),
	};
	memcpy(path->dgid, route->dgid.raw, sizeof(path->dgid));
	memcpy(path->dmac, ah->roce.dmac, sizeof(path->dmac));
}

static void path_from_device(struct rdma_ah_attr *ah, const struct pvrdmad_path *path)
{
	ah->type = RDMA_AH_ATTR_TYPE_ROCE;
	rdma_ah_set_sl(ah, path->sl);
	rdma_ah_set_static_rate(ah, path->static_rate);
	rdma_ah_set_port_num(ah, path->port_num);
	memcpy(ah->roce.dmac, path->dmac, sizeof(path->dmac));
	if (path->ah_flags & IB_AH_GRH) {
		rdma_ah_set_grh(ah, NULL, path->flow_label, path->sgid_index,
				path->hop_limit, path->traffic_class);
		rdma_ah_set_dgid_raw(ah, (void *)path->dgid);
	}
}

static int modify_on_device(struct vpr_qp *qp, const struct ib_qp_attr *attr, int mask)
{
	struct pvrdmad_modify_qp request = {
		.qp_handle = pvrdmad_qp_handle(qp->id),
		.attr_mask = mask,
	};

	copy_scalar_attrs(&request.attr, attr);
	if (mask & IB_QP_AV)
		path_to_device(&request.attr.path, &attr->ah_attr);
	return vpr_tell(to_dev(qp->ib.device), PVRDMAD_CMD_MODIFY_QP, &request);
}

static int modify_qp(struct ib_qp *ib, struct ib_qp_attr *attr, int mask,
		     struct ib_udata *udata)
{
	struct vpr_dev *dev = to_dev(ib->device);
	struct vpr_qp *qp = to_qp(ib);
	enum ib_qp_state from, to;
	int err;

	if (mask & ~IB_QP_ATTR_STANDARD_BITS || mask & IB_QP_ALT_PATH)
		return -EOPNOTSUPP;

	guard(mutex)(&qp->mutex);
	from = mask & IB_QP_CUR_STATE ? attr->cur_qp_state : qp->state;
	to = mask & IB_QP_STATE ? attr->qp_state : from;
	if (from > IB_QPS_ERR || to > IB_QPS_ERR ||
	    !ib_modify_qp_is_ok(from, to, ib->qp_type, mask))
		return -EINVAL;

	err = modify_on_device(qp, attr, mask);
	if (err && to == IB_QPS_ERR && pvrdmad_gone(dev->status)) {
		/* A dead device flushes anyway, and draining waits for this. */
		if (ib->srq)
			vpr_qp_event(dev, pvrdmad_qp_handle(qp->id),
				     IB_EVENT_QP_LAST_WQE_REACHED);
		err = 0;
	}
	if (err)
		return err;

	WRITE_ONCE(qp->state, to);
	if (to == IB_QPS_RESET)
		clean_cqs(qp, false);
	return 0;
}

static int query_qp(struct ib_qp *ib, struct ib_qp_attr *attr, int mask,
		    struct ib_qp_init_attr *init)
{
	struct vpr_dev *dev = to_dev(ib->device);
	struct vpr_qp *qp = to_qp(ib);
	struct pvrdmad_query_qp request = {
		.qp_handle = pvrdmad_qp_handle(qp->id),
		.attr_mask = mask & IB_QP_ATTR_STANDARD_BITS,
	};
	/* What stands if the device is dead */
	struct pvrdmad_qp_attr device = { .qp_state = IB_QPS_ERR };
	int err;

	guard(mutex)(&qp->mutex);
	err = vpr_ask(dev, PVRDMAD_CMD_QUERY_QP, &request, &device);
	if (err && !pvrdmad_gone(dev->status))
		return err;
	WRITE_ONCE(qp->state, device.qp_state);

	memset(attr, 0, sizeof(*attr));
	copy_scalar_attrs(attr, &device);
	attr->cur_qp_state = attr->qp_state;
	path_from_device(&attr->ah_attr, &device.path);
	pvrdmad_copy_qp_cap(&attr->cap, &qp->cap);

	*init = (struct ib_qp_init_attr){
		.event_handler = ib->registered_event_handler,
		.qp_context = ib->qp_context,
		.send_cq = ib->send_cq,
		.recv_cq = ib->recv_cq,
		.srq = ib->srq,
		.cap = attr->cap,
		.sq_sig_type = qp->sig_type,
		.qp_type = ib->qp_type,
		.port_num = VPR_PORT,
	};
	return 0;
}

VPR_DEFINE_QP_ALLOCATION

const struct ib_device_ops vpr_qp_ops = {
	VPR_QP_ALLOCATION_OPS,
	.modify_qp = modify_qp,
	.query_qp = query_qp,
};
