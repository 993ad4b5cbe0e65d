# shellcheck shell=sh
# NVMe over Fabrics, by the kernel's own target and host: the DMA MR, fast registration
# and both invalidations.

TARGET=/sys/kernel/config/nvmet

# Exports a RAM disk of 64 MiB, unless an earlier check has.
export_disk() {
    [ ! -e $TARGET/ports/1 ] || return 0
    modprobe brd rd_nr=1 rd_size=65536
    modprobe nvmet-rdma
    mount -t configfs config /sys/kernel/config
    mkdir $TARGET/subsystems/lab $TARGET/subsystems/lab/namespaces/1 $TARGET/ports/1
    echo 1 >$TARGET/subsystems/lab/attr_allow_any_host
    printf /dev/ram0 >$TARGET/subsystems/lab/namespaces/1/device_path
    echo 1 >$TARGET/subsystems/lab/namespaces/1/enable
    echo rdma >$TARGET/ports/1/addr_trtype
    echo ipv4 >$TARGET/ports/1/addr_adrfam
    echo "$SERVER" >$TARGET/ports/1/addr_traddr
    echo 4420 >$TARGET/ports/1/addr_trsvcid
    ln -s $TARGET/subsystems/lab $TARGET/ports/1/subsystems/
}

attach_disk() {
    modprobe nvme-rdma
    nvme connect --transport rdma --traddr "$SERVER" --trsvcid 4420 --nqn lab --keep-alive-tmo 60
    await find_disk
}

find_disk() { for disk in /dev/nvme*n1; do [ -b "$disk" ]; done; }
detach_disk() { nvme disconnect --nqn lab; }

# Usage: exercise_disk FIO_OPTION...
exercise_disk() {
    fio --name lab --filename "$disk" --direct 1 --ioengine libaio --iodepth 16 \
        --bsrange 512-512k "$@"
}

write_and_verify() {
    if is_client; then
        attach_disk
        prints 'err= 0' exercise_disk --rw randwrite --verify crc32c --verify_fatal 1
        detach_disk
    fi
    lab-barrier
}

verified_io() {
    on_server export_disk
    # The whole disk is written and read back.
    moves 120000000 write_and_verify
}

disconnect_under_load() {
    on_server export_disk
    qps=$(lab-counter qps)
    lab-barrier
    if is_client; then
        attach_disk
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
check disconnect-under-load disconnect_under_load
