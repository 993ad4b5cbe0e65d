# shellcheck shell=sh
# NFS over RDMA, iSER and SRP, each between the kernel's own server and client.

TARGET=/sys/kernel/config/target
IQN=iqn.2003-01.test.lab:disk

# Usage: write_and_verify FILE. 16 MiB go each way.
write_and_verify() {
    busybox head -c 16777216 /dev/urandom >/tmp/written
    dd if=/tmp/written of="$1" bs=1M oflag=direct
    dd if="$1" of=/tmp/read bs=60K count=16M iflag=direct,count_bytes
    cmp /tmp/written /tmp/read
}

# Usage: client_does COMMAND...
client_does() {
    on_client "$@"
    lab-barrier
}

export_folder() {
    modprobe --all nfsd rpcrdma
    mkdir /tmp/export
    mount -t nfsd nfsd /proc/fs/nfsd
    exportfs -o rw,fsid=0,insecure,no_root_squash,no_subtree_check '*:/tmp/export'
    rpc.mountd --no-nfs-version 3
    rpc.nfsd --no-nfs-version 3 --rdma=20049 --grace-time 10 4
}

use_folder() {
    modprobe rpcrdma
    mkdir /tmp/mounted
    mount -t nfs4 -o proto=rdma,port=20049 "$SERVER:/" /tmp/mounted
    write_and_verify /tmp/mounted/file
    umount /tmp/mounted
}

nfs() {
    on_server export_folder
    moves 33000000 client_does use_folder
}

# Usage: add_lun NAME PORTAL_GROUP. It is a RAM disk of 32 MiB.
add_lun() {
    disk=$TARGET/core/rd_mcp_0/$1
    mkdir -p "$disk" "$2/lun/lun_0"
    echo rd_pages=8192 >"$disk/control"
    echo 1 >"$disk/enable"
    ln -s "$disk" "$2/lun/lun_0/disk"
}

# Usage: load_target MODULE
load_target() {
    modprobe "$1"
    [ -e $TARGET ] || mount -t configfs config /sys/kernel/config
}

# Usage: find_disk HOST_DRIVER. Sets $disk.
find_disk() {
    for host in /sys/class/scsi_host/*; do
        [ "$(busybox cat "$host/proc_name")" = "$1" ] || continue
        disk=$(busybox find "$host/device/" -path '*/block/sd?' -prune)
        disk=/dev/${disk##*/}
        [ -b "$disk" ] && return
    done
    return 1
}

export_over_iser() {
    load_target ib_isert
    group=$TARGET/iscsi/$IQN/tpgt_1
    add_lun iser "$group"
    mkdir "$group/np/$SERVER:3260"
    echo 1 >"$group/np/$SERVER:3260/iser"
    echo 0 >"$group/attrib/authentication"
    echo 1 >"$group/attrib/generate_node_acls"
    echo 0 >"$group/attrib/demo_mode_write_protect"
    echo 1 >"$group/enable"
}

use_iser_disk() {
    modprobe --all ib_iser sd_mod
    echo InitiatorName=iqn.2003-01.test.lab:client >/etc/iscsi/initiatorname.iscsi
    mkdir -p /run/lock
    iscsid --foreground &
    set -- iscsiadm --mode node --targetname $IQN --portal "$SERVER" --interface iser
    "$@" --op new
    await "$@" --login
    await find_disk iscsi_iser
    write_and_verify "$disk"
    "$@" --logout
}

iser() {
    on_server export_over_iser
    moves 33000000 client_does use_iser_disk
}

export_over_srp() {
    load_target ib_srpt
    gid=$(busybox cat "/sys/class/infiniband/$(lab-driver device)/ports/1/gids/0")
    group=$TARGET/srpt/${gid#*:*:*:*:}/tpgt_1
    add_lun srp "$group"
    echo 5555 >$TARGET/srpt/discovery_auth/rdma_cm_port
    # The target names a session after its own address.
    mkdir -p "$group/acls/$SERVER/lun_0"
    ln -s "$group/lun/lun_0" "$group/acls/$SERVER/lun_0/disk"
    echo 1 >"$group/enable"
    # The client must name the target by this.
    busybox nc -l -p 5556 -e cat /sys/module/ib_srpt/parameters/srpt_service_guid &
    await busybox grep -q ':15B4 ' /proc/net/tcp /proc/net/tcp6
}

use_srp_disk() {
    modprobe --all ib_srp sd_mod
    guid=$(busybox nc "$SERVER" 5556 </dev/null)
    guid=${guid#0x}
    echo "id_ext=$guid,ioc_guid=$guid,dest=$SERVER:5555" \
        >"/sys/class/infiniband_srp/srp-$(lab-driver device)-1/add_target"
    await find_disk ib_srp
    write_and_verify "$disk"
    for port in /sys/class/srp_remote_ports/*; do echo 1 >"$port/delete"; done
}

srp() {
    on_server export_over_srp
    moves 33000000 client_does use_srp_disk
}

check nfs nfs
check iser iser
check srp srp
