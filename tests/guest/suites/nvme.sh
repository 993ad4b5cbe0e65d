# shellcheck shell=sh
# NVMe over Fabrics, by the kernel's own target and host: the DMA MR, fast registration
# and both invalidations.

# shellcheck source=tests/guest/nvme.sh
. "$(dirname "$0")/nvme.sh"

# Usage: exercise_disk FIO_OPTION...
exercise_disk() { run_fio --bsrange 512-512k "$@"; }

write_and_verify() {
    if is_client; then
        attach_disk rdma
        prints 'err= 0' exercise_disk --rw randwrite --verify crc32c --verify_fatal 1
        detach_disk
    fi
    lab-barrier
}

verified_io() {
    on_server export_disk 1 rdma
    # The whole disk is written and read back.
    moves 120000000 write_and_verify
}

disconnect_under_load() {
    on_server export_disk 1 rdma
    qps=$(lab-counter qps)
    lab-barrier
    if is_client; then
        attach_disk rdma
        exercise_disk --rw randrw --time_based --runtime 1000 &
        await counter_reaches bytes_received $(($(lab-counter bytes_received) + 10000000))
        detach_disk
        not wait $! || fail 'fio did not notice that its disk went away'
    fi
    lab-barrier
    await not counter_reaches qps $((qps + 1))
    verified_io
}

check fio-verify verified_io
check restart disk_survives lab-restart-daemon lab-restart-daemon lab-restart-daemon
check disconnect-under-load disconnect_under_load
