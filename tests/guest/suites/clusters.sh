# shellcheck shell=sh
# Gloo, which PyTorch uses for collectives on processors, and Ceph's RDMA messenger.

# Usage: gloo_rank NETCAT_OPTION...
gloo_rank() {
    prints '2 ranks agree' busybox nc "$@" -e /tmp/all-reduce $((GUEST - 1)) "$(lab-driver device)"
}

gloo() {
    g++ -std=c++17 -Wall -Werror -o /tmp/all-reduce \
        /share/gloo/all-reduce.cc -lgloo
    serve tcp gloo_rank -l -p 5000
    moves 70000000 connect gloo_rank "$SERVER" 5000
}

configure_ceph() {
    cat >/etc/ceph/ceph.conf <<END
[global]
fsid = $FSID
mon_host = [v2:$SERVER:3300]
public_network = 192.0.2.0/24
auth_cluster_required = none
auth_service_required = none
auth_client_required = none
ms_type = async+rdma
ms_async_rdma_device_name = $(lab-driver device)
ms_async_rdma_gid_idx = 1
ms_async_rdma_send_buffers = 64
ms_async_rdma_receive_buffers = 256
ms_async_rdma_receive_queue_len = 128
ms_async_op_threads = 1
mon_data = /tmp/mon
osd_data = /tmp/osd
osd_objectstore = memstore
osd_pool_default_size = 1
osd_pool_default_pg_num = 1
osd_crush_chooseleaf_type = 0
osd_class_load_list = none
log_file = /dev/null
log_to_stderr = false
END
}

FSID=00000000-0000-4000-8000-000000000001

# One monitor, and one OSD that keeps its objects in RAM.
start_ceph() {
    mkdir -p /tmp/mon /tmp/osd /run/ceph
    ceph-mon --id a --mkfs
    ceph-mon --id a --foreground &
    ceph osd create
    ceph-osd --id 0 --mkfs
    ceph-osd --id 0 --foreground &
    ceph osd pool create lab 1
}

put_and_get() {
    if is_client; then
        busybox head -c 16777216 /dev/urandom >/tmp/written
        rados --pool lab put object /tmp/written
        rados --pool lab get object /tmp/read
        cmp /tmp/written /tmp/read
    fi
    lab-barrier
}

ceph_objects() {
    configure_ceph
    on_server start_ceph
    moves 33000000 put_and_get
}

check gloo gloo
check ceph ceph_objects
