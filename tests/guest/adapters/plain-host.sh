#!/bin/sh
# Usage: plain-host.sh DAEMON ARGUMENT...
# Stands for the daemon in a guest that plays the host. It grants the first guest its address, and
# runs that guest's peers on the host's own rxe: an NVMe target, and rping as server and as client.
set -eu
here=$(dirname "$0")
daemon=$1
shift
case " $* " in *' --backend=verbs '*) ;; *) exec "$daemon" "$@" ;; esac
# shellcheck source=tests/guest/lib.sh
. "$here/../lib.sh"
# shellcheck source=tests/guest/nvme.sh
. "$here/../nvme.sh"
[ -n "${LAB_NESTED-}" ] || fail 'this changes the network of its host, which must be a lab guest'

SERVER=192.0.2.200 granted=192.0.2.1
for address in $SERVER $granted; do busybox ip address add "$address/24" dev lan0; done
await sh -c "ibv_devinfo -v | busybox grep -q ffff:$granted,"
export_disk 1 rdma
while true; do rping -s -V -C 10 -a $SERVER -p 7000 || busybox sleep 2; done >/dev/null 2>&1 &
until rping -c -V -C 10 -I $SERVER -a $granted; do busybox sleep 2; done >/dev/null 2>&1 &

for argument; do
    shift
    case $argument in socket=*) argument=$argument,host-gid=$granted,host-ports=7174 ;; esac
    set -- "$@" "$argument"
done
exec "$daemon" "$@"
