# shellcheck shell=sh
# An unprivileged user's processes do their worst to the module, under the kernel's memory and lock checks.

# The device's objects, the pinned pages, and the slab objects that the module has allocated.
holdings() {
    # The kernel frees some of a dead process's objects in the background.
    sleep 3
    lab-status | jq --compact-output .objects
    awk '/^nr_foll_pin_acquired/ { pins += $2 } /^nr_foll_pin_released/ { pins -= $2 } END { print pins }' /proc/vmstat
    # KASAN holds freed objects back until their cache shrinks.
    echo 1 | tee /sys/kernel/slab/kmalloc-*/shrink >/dev/null
    cat /sys/kernel/debug/slab/kmalloc-*/alloc_traces |
        awk '/^ *[0-9]+ .*\[virtio_pvrdma\]/ { objects += $1 } END { print objects }'
}

storm() {
    mount -t debugfs debug /sys/kernel/debug
    # The pages for saved state only grow, so the first processes are not counted.
    verbs-storm 20
    holdings >/tmp/before
    [ "$(tail -n 1 /tmp/before)" -gt 0 ] || fail 'the kernel does not trace its slabs'
    report=$(verbs-storm "$1")
    echo "note: $report"
    holdings >/tmp/after
    diff /tmp/before /tmp/after || fail 'a leak'
    lab-driver unload
    grep -q 'debug_locks: *1' /proc/lockdep_stats || fail "$(dmesg | tail -n 150)"
    # A bad page, KASAN's report, an oops and a warning each taint the kernel.
    [ $(($(cat /proc/sys/kernel/tainted) & (32 | 128 | 512))) = 0 ] || fail "$(dmesg | tail -n 80)"
}

check unprivileged storm 300
