# shellcheck shell=sh
# Whenever the daemon ends, the guests live on, and have a device again once it is back.

all_works() {
    lab-barrier
    lab-driver wait
    lab-barrier
    pingpong rc --events
    rping_to "$SERVER"
}

# Usage: under_traffic [--kill]. Programs get an error, and the device keeps its name.
under_traffic() {
    name=$(lab-driver device)
    rdma dev set "$name" name renamed
    start_traffic
    on_server lab-restart-daemon "$@"
    lab-barrier
    # shellcheck disable=SC2154 # start_traffic sets it
    not wait "$traffic" || fail 'the program saw no error'
    all_works
    rdma dev set renamed name "$name"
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

long_absence() {
    port=/sys/class/infiniband/$(lab-driver device)/ports/1
    end_daemon
    await busybox grep -q DOWN "$port/state"
    start_daemon
    all_works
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
    all_works
}

check stopped under_traffic
check killed under_traffic --kill
check long-absence long_absence
check loaded-meanwhile loaded_meanwhile
check without-a-driver without_a_driver
check while-paused while_paused
