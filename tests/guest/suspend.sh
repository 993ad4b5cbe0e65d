#!/bin/sh
# Suspends the guests to RAM, twice, while a program uses the device. It works again each time.
set -eu
# shellcheck source=tests/guest/lib.sh
. /share/lib.sh

# Linux's 9p does not survive a suspend, so the rest runs from a copy in RAM.
move_to_ram() {
    programs=$(for name in sh busybox cat ibv_rc_pingpong rping rdma; do which $name; done)
    # These two are loaded at run time.
    programs="$programs $(echo /usr/lib/*/libibverbs/*virtio* /lib/*/libgcc_s.so.1)"
    # shellcheck disable=SC2086 # a list of paths
    libraries=$(ldd $programs 2>/dev/null | busybox grep -o '/lib[^ :]*\.so[^ :]* ' | sort -u)
    mkdir -p /tmp/ram/usr/bin /tmp/ram/tmp
    ln -s usr/bin /tmp/ram/bin
    # shellcheck disable=SC2086
    cp --parents --dereference $programs $libraries /usr/local/bin/lab-* /share/lib.sh "$0" \
        /etc/hosts /etc/libibverbs.d/virtio_pvrdma.driver /tmp/ram
    for folder in dev proc run sys; do
        mkdir /tmp/ram/$folder
        mount --bind /$folder /tmp/ram/$folder
    done
    exec chroot /tmp/ram sh "$0" in-ram
}

[ $# -gt 0 ] || move_to_ram
# The lab's own way of reporting needs the lost root.
trap 'lab-call exit $?' EXIT
name=$(lab-driver device)
for _ in first again; do
    rping -s -a "192.0.2.$GUEST" -p 9999 &
    await cm_listens
    echo +20 >/sys/class/rtc/rtc0/wakealarm
    echo deep >/sys/power/mem_sleep
    echo mem >/sys/power/state
    [ "$(lab-driver device)" = "$name" ] || fail 'the device is not back'
    kill $! 2>/dev/null || true
    wait $! || true
    lab-barrier
    pingpong rc --events
    rping_to "$SERVER"
done
prints '^2$' cat /sys/power/suspend_stats/success
prints '^0$' cat /sys/kernel/warn_count
