// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* The port: its pairing with a NIC, its state and its GIDs. */

#include <linux/etherdevice.h>
#include <linux/if_arp.h>
#include <linux/rtnetlink.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_mad.h>

#include "driver.h"

static bool nic_is_up(struct vpr_port *port)
{
	guard(spinlock_irqsave)(&port->nic_lock);
	return port->nic && netif_running(port->nic) && netif_carrier_ok(port->nic);
}

static void set_nic(struct vpr_port *port, struct net_device *nic)
{
	guard(spinlock_irqsave)(&port->nic_lock);
	port->nic = nic;
}

static int query_port(struct ib_device *ib, u32 port, struct ib_port_attr *attr)
{
	struct pvrdmad_query_port request = { .port_num = port };
	/* What stands if the device is dead */
	struct pvrdmad_port_attr device = {
		.state = IB_PORT_DOWN,
		.max_mtu = IB_MTU_256,
		.active_mtu = IB_MTU_256,
		.active_width = IB_WIDTH_1X,
		.active_speed = IB_SPEED_SDR,
	};
	struct vpr_dev *dev = to_dev(ib);
	int err = vpr_ask(dev, PVRDMAD_CMD_QUERY_PORT, &request, &device);
	bool active = device.state == IB_PORT_ACTIVE && READ_ONCE(dev->port.link_up);

	if (err && !pvrdmad_gone(dev->status))
		return err;
	attr->state = active ? IB_PORT_ACTIVE : IB_PORT_DOWN;
	attr->phys_state = active ? IB_PORT_PHYS_STATE_LINK_UP :
				    IB_PORT_PHYS_STATE_DISABLED;
	attr->max_mtu = device.max_mtu;
	attr->active_mtu = device.active_mtu;
	attr->max_msg_sz = device.max_msg_sz;
	attr->bad_pkey_cntr = device.bad_pkey_cntr;
	attr->qkey_viol_cntr = device.qkey_viol_cntr;
	attr->active_width = device.active_width;
	attr->active_speed = device.active_speed;
	attr->gid_tbl_len = dev->caps.gid_tbl_len;
	attr->pkey_tbl_len = dev->caps.max_pkeys;
	attr->port_cap_flags = IB_PORT_CM_SUP;
	attr->ip_gids = true;
	attr->max_vl_num = 1;
	return 0;
}

static int get_port_immutable(struct ib_device *ib, u32 port,
			      struct ib_port_immutable *immutable)
{
	immutable->gid_tbl_len = to_dev(ib)->caps.gid_tbl_len;
	immutable->pkey_tbl_len = to_dev(ib)->caps.max_pkeys;
	immutable->core_cap_flags = RDMA_CORE_PORT_IBA_ROCE_UDP_ENCAP;
	immutable->max_mad_size = IB_MGMT_MAD_SIZE;
	return 0;
}

static enum rdma_link_layer get_link_layer(struct ib_device *ib, u32 port)
{
	return IB_LINK_LAYER_ETHERNET;
}

/* RoCE has one partition. Answering here lets a dead port's state be cached. */
static int query_pkey(struct ib_device *ib, u32 port, u16 index, u16 *pkey)
{
	if (index >= to_dev(ib)->caps.max_pkeys)
		return -EINVAL;
	*pkey = IB_DEFAULT_PKEY_FULL;
	return 0;
}

static int add_gid(const struct ib_gid_attr *attr, void **context)
{
	struct pvrdmad_create_bind_with_mac request = { .bind = {
		.mtu = 1024,
		.index = attr->index,
		.gid_type = PVRDMAD_GID_TYPE_ROCE_V2,
	} };
	u16 vlan;
	int err = rdma_read_gid_l2_fields(attr, &vlan, request.mac);

	if (err)
		return err;
	request.bind.vlan = min_t(u16, vlan, PVRDMAD_NO_VLAN);
	memcpy(request.bind.gid, attr->gid.raw, sizeof(request.bind.gid));
	return vpr_tell(to_dev(attr->device), PVRDMAD_CMD_CREATE_BIND, &request);
}

static int del_gid(const struct ib_gid_attr *attr, void **context)
{
	struct pvrdmad_destroy_bind request = { .index = attr->index };

	memcpy(request.gid, attr->gid.raw, sizeof(request.gid));
	return vpr_tell(to_dev(attr->device), PVRDMAD_CMD_DESTROY_BIND, &request);
}

const struct ib_device_ops vpr_port_ops = {
	.query_port = query_port,
	.get_port_immutable = get_port_immutable,
	.get_link_layer = get_link_layer,
	.query_pkey = query_pkey,
	.add_gid = add_gid,
	.del_gid = del_gid,
};

/* Bridges, tunnels and the like have no parent, and count only by their MAC. */
static bool suits(const struct vpr_port *port, const struct net_device *nic)
{
	if (nic->type != ARPHRD_ETHER || nic->reg_state != NETREG_REGISTERED)
		return false;
	if (is_zero_ether_addr(port->mac))
		return nic->dev.parent;
	return ether_addr_equal_unaligned(nic->dev_addr, port->mac) ||
	       ether_addr_equal_unaligned(nic->perm_addr, port->mac);
}

static struct net_device *find_nic(const struct vpr_port *port)
{
	struct net_device *nic;

	for_each_netdev(&init_net, nic)
		if (suits(port, nic))
			return nic;
	return NULL;
}

/* Keeps a NIC until it is unregistered. Says whether it took a new one. */
static bool pair(struct vpr_dev *dev)
{
	struct net_device *old = dev->port.nic;
	struct net_device *nic = NULL;

	rtnl_lock();
	if (!old || old->reg_state != NETREG_REGISTERED) {
		set_nic(&dev->port, NULL);
		nic = find_nic(&dev->port);
		if (ib_device_set_netdev(&dev->ib, nic, VPR_PORT))
			nic = NULL;
		set_nic(&dev->port, nic);
		if (nic)
			dev_info(&dev->vdev->dev, "paired with %s\n", nic->name);
	}
	rtnl_unlock();
	return nic;
}

/* The device is told first, so a port that shows as down moves nothing. */
static void follow_link(struct vpr_dev *dev)
{
	struct pvrdmad_set_link request = { .is_up = nic_is_up(&dev->port) };

	if (dev->features & PVRDMAD_FEATURE_LINK_STATE)
		vpr_tell(dev, PVRDMAD_CMD_SET_LINK, &request);
	WRITE_ONCE(dev->port.link_up, request.is_up);
}

static void refresh(struct work_struct *work)
{
	struct vpr_dev *dev = container_of(work, struct vpr_dev, port.refresh.work);
	struct ib_port_attr attr;
	bool active;

	if (pair(dev))
		rdma_roce_rescan_device(&dev->ib);
	follow_link(dev);

	active = !query_port(&dev->ib, VPR_PORT, &attr) &&
		 attr.state == IB_PORT_ACTIVE;
	if (active != dev->port.was_active)
		vpr_device_event(dev, active ? IB_EVENT_PORT_ACTIVE :
					       IB_EVENT_PORT_ERR);
	dev->port.was_active = active;
}

static int nic_changed(struct notifier_block *notifier, unsigned long event,
		       void *info)
{
	struct vpr_port *port = container_of(notifier, struct vpr_port, notifier);

	switch (event) {
	case NETDEV_REGISTER:
	case NETDEV_UNREGISTER:
	case NETDEV_CHANGEADDR:
	case NETDEV_UP:
	case NETDEV_DOWN:
	case NETDEV_CHANGE:
		vpr_task_queue(&port->refresh);
	}
	return NOTIFY_DONE;
}

/* The task runs only while the RDMA device is registered. */
void vpr_port_init(struct vpr_dev *dev)
{
	spin_lock_init(&dev->port.nic_lock);
	vpr_task_init(&dev->port.refresh, refresh);
	dev->port.notifier.notifier_call = nic_changed;
}

int vpr_port_start(struct vpr_dev *dev)
{
	int err = register_netdevice_notifier(&dev->port.notifier);

	if (err)
		return err;
	vpr_task_start(&dev->port.refresh);

	/* Have the GIDs in place by the time that modprobe returns. */
	vpr_task_queue(&dev->port.refresh);
	flush_work(&dev->port.refresh.work);
	return 0;
}

void vpr_port_stop(struct vpr_dev *dev)
{
	unregister_netdevice_notifier(&dev->port.notifier);
	vpr_task_stop(&dev->port.refresh);
	set_nic(&dev->port, NULL);
}
