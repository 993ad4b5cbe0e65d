# shellcheck shell=sh
# NVMe over Fabrics, by the kernel's own target and host. FABRIC is rdma or tcp.

TARGET=/sys/kernel/config/nvmet

# Usage: export_disk PORT FABRIC. Exports a RAM disk of 64 MiB there, unless that is done.
export_disk() {
    port=$TARGET/ports/$1 subsystem=$TARGET/subsystems/lab
    [ ! -e "$port" ] || return 0
    modprobe "nvmet-$2"
    if [ ! -e $subsystem ]; then
        modprobe brd rd_nr=1 rd_size=65536
        mount -t configfs config /sys/kernel/config
        mkdir $subsystem $subsystem/namespaces/1
        echo 1 >$subsystem/attr_allow_any_host
        printf /dev/ram0 >$subsystem/namespaces/1/device_path
        echo 1 >$subsystem/namespaces/1/enable
    fi
    mkdir "$port"
    echo "$2" >"$port/addr_trtype"
    echo ipv4 >"$port/addr_adrfam"
    echo "$SERVER" >"$port/addr_traddr"
    echo 4420 >"$port/addr_trsvcid"
    ln -s $subsystem "$port/subsystems/"
}

# Usage: attach_disk FABRIC
attach_disk() {
    modprobe "nvme-$1"
    nvme connect --transport "$1" --traddr "$SERVER" --trsvcid 4420 --nqn lab --keep-alive-tmo 60
    await find_disk
}

find_disk() { for disk in /dev/nvme*n1; do [ -b "$disk" ]; done; }
detach_disk() { nvme disconnect --nqn lab; }

# Usage: run_fio OPTION...
run_fio() { fio --name lab --filename "$disk" --direct 1 --ioengine libaio --iodepth 16 "$@"; }

# Writes and verifies in the background, as process $fio, until `stop_verifying`.
start_verifying() {
    attach_disk rdma
    run_fio --bsrange 512-512k --rw randwrite --verify crc32c --verify_fatal 1 \
        --verify_backlog 64 --time_based --runtime 100000 --trigger-file /tmp/verified >/tmp/fio &
    fio=$!
}

stop_verifying() {
    touch /tmp/verified
    wait "$fio"
    prints 'err= 0' cat /tmp/fio
    ! dmesg | busybox grep -E 'nvme.*(error|failed|econnect)' || fail 'the connection broke'
    detach_disk
}

# Usage: disk_survives COMMAND... The client runs each in turn, while fio verifies what it writes.
disk_survives() {
    on_server export_disk 1 rdma
    lab-barrier
    if is_client; then
        # What earlier checks have left would end this one.
        dmesg --clear
        rm -f /tmp/verified
        start_verifying
        for step in "$@" true; do
            await counter_reaches bytes_received $(($(lab-counter bytes_received) + 5000000))
            $step
        done
        stop_verifying
    fi
    lab-barrier
}
