# shellcheck shell=sh
# One guest on the verbs backend, and programs on a host with no daemon. See adapters/plain-host.sh.

# shellcheck source=tests/guest/nvme.sh
. "$(dirname "$0")/nvme.sh"

SERVER=192.0.2.200

# The server is not on the guests' Ethernet, and any MAC will do.
on_bare_metal() {
    busybox arp -s $SERVER 02:00:00:00:00:c8
    "$@"
}

verified_io() {
    attach_disk rdma
    prints 'err= 0' run_fio --size 8M --bsrange 512-512k --rw randwrite --verify crc32c --verify_fatal 1
    detach_disk
}

check rping-client on_bare_metal rping_client $SERVER -p 7000
check rping-server on_bare_metal prints 'rdma-ping-9:' rping -s -v -V -C 10 -a 192.0.2.1
check nvme on_bare_metal verified_io
