# shellcheck shell=sh
# What the device tells programs and monitoring tools of itself is true.

port_file() { busybox cat "/sys/class/infiniband/$(lab-driver device)/ports/1/$1"; }

# Storage clients divide max_res_rd_atom among their QPs.
read_resources() {
    needs_own_driver 'the stock driver does not pass max_res_rd_atom on'
    prints 'max_res_rd_atom:.*4194176$' ibv_devinfo --verbose
}

empty_mr() {
    needs_own_driver 'the stock driver refuses an MR of no bytes itself'
    on_client verbs-empty-mr
}

firmware_version() {
    version=$(busybox cat "/sys/class/infiniband/$(lab-driver device)/fw_ver")
    echo "$version" | busybox grep -Eq '^[0-9]+\.[0-9]+\.[0-9]+$' || fail "fw_ver is '$version'"
    # The stock provider pads the last number with zeros.
    prints "fw_ver:.*${version%.*}\.0*${version##*.}\$" ibv_devinfo
}

# Usage: grows_by LEAST FILE BEFORE
grows_by() { [ $(($(port_file "$2") - $3)) -ge "$1" ] || fail "$2 has grown by less than $1"; }

port_counters() {
    needs_own_driver 'the stock driver has no counters'
    sent=$(port_file counters/port_xmit_data) received=$(port_file counters/port_rcv_packets)
    bytes=$(port_file hw_counters/bytes_received)
    pingpong rc --size 4096
    # The standard data counters are in units of four bytes.
    grows_by $((200 * 1024)) counters/port_xmit_data "$sent"
    grows_by 200 counters/port_rcv_packets "$received"
    grows_by $((200 * 4096)) hw_counters/bytes_received "$bytes"
    [ "$(port_file counters/port_rcv_errors)" = 0 ] || fail 'errors are counted'
    prints "bytes_sent $(port_file hw_counters/bytes_sent) " rdma statistic show
}

check limits on_client verbs-limits
check read-resources read_resources
check empty-mr empty_mr
check send-invalidate on_client verbs-send-invalidate
check firmware-version firmware_version
check port-counters port_counters
