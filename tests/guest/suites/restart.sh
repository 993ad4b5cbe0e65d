# shellcheck shell=sh
# Connections outlive the daemon if the next one comes soon. After longer, guests get a new device.

# shellcheck source=tests/guest/workloads.sh
. "$(dirname "$0")/workloads.sh"

all_works() {
    lab-barrier
    lab-driver wait
    lab-barrier
    pingpong rc --events
    rping_to "$SERVER"
}

# Usage: restart_twice [--kill]
restart_twice() {
    on_server lab-restart-daemon "$@"
    workloads_flow
    on_client lab-restart-daemon "$@"
}

pause_for_ten_seconds() {
    if is_server; then
        lab-pause 2
        busybox sleep 10
        lab-resume 2
    fi
}

end_daemon() {
    lab-barrier
    on_server lab-call kill-daemon
    lab-barrier
}

start_daemon() {
    lab-barrier
    on_server lab-restart-daemon
}

# Programs get an error, and the new device has the name of the old one.
long_absence() {
    name=$(lab-driver device)
    rdma dev set "$name" name renamed
    start_traffic
    end_daemon
    # shellcheck disable=SC2154 # start_traffic sets it
    not wait "$traffic" || fail 'the program saw no error'
    await busybox grep -q DOWN /sys/class/infiniband/renamed/ports/1/state
    start_daemon
    all_works
    rdma dev set renamed name "$name"
}

loaded_meanwhile() {
    end_daemon
    lab-driver unload
    insmod "/usr/local/lib/modules/$LAB_DRIVER.ko"
    [ -z "$(busybox ls /sys/class/infiniband)" ] || fail 'a device without a daemon'
    start_daemon
    all_works
}

without_a_driver() {
    lab-driver unload
    lab-barrier
    on_server lab-restart-daemon --kill
    lab-barrier
    lab-driver load
    all_works
}

while_paused() {
    lab-barrier
    if is_server; then
        lab-pause 2
        lab-restart-daemon --kill
        lab-resume 2
        await has_gid 192.0.2.2 2
    fi
}

check stopped survives restart_twice
check killed survives restart_twice --kill
check paused survives pause_for_ten_seconds
check long-absence long_absence
check loaded-meanwhile loaded_meanwhile
check without-a-driver without_a_driver
check while-paused survives while_paused
