#!/bin/sh
# Measures what MEASURE names, on our device and on its reference in turn, ROUNDS times.
# The client prints `@sample WHAT OURS REFERENCE`, which `cargo xtask bench` reads.
set -eu
# shellcheck source=tests/guest/lib.sh
. /share/lib.sh
# shellcheck source=tests/guest/nvme.sh
. /share/nvme.sh

# Usage: column N DEVICE PROGRAM SIZE OPTION... Prints one column of perftest's result.
column() {
    number=$1 device=$2 program=$3 size=$4
    shift 4
    table=$(perftest "$program" "$size" --ib-dev "$device" --size "$size" "$@")
    echo "$table" | awk -v size="$size" -v n="$number" '$1 == size { print $n }'
}

# The median of the one-way times, in microseconds.
latency() { column 5 "$1" ib_send_lat 64 --iters "$2"; }
# The mean, in MiB/s.
bandwidth() { column 4 "$1" ib_write_bw 65536 --iters "$2"; }

# Usage: disk_reads PORT FABRIC. The client prints the mean, in MiB/s, of reads of 128 KiB.
disk_reads() {
    on_server export_disk "$1" "$2"
    lab-barrier
    if is_client; then
        attach_disk "$2" >&2
        # The reads that count follow some that check what they bring.
        run_fio --bs 128k --size 4m --rw write --verify crc32c --verify_fatal 1 --verify_state_save 0 >&2
        run_fio --bs 128k --size 4m --rw read --time_based --runtime 4 --minimal |
            awk -F ';' '{ print $7 / 1024 }'
        detach_disk >&2
    fi
    lab-barrier
}

ours=$(lab-driver device)
for what in $MEASURE; do
    for _ in $(seq "$ROUNDS"); do
        case $what in
        latency) figures="$(latency "$ours" 1000) $(latency rxe0 1000)" ;;
        # As many messages would keep rxe busy for minutes.
        bandwidth) figures="$(bandwidth "$ours" 20000) $(bandwidth rxe0 300)" ;;
        nvme) figures="$(disk_reads 1 rdma) $(disk_reads 2 tcp)" ;;
        wakeups) figures=$(count_wakeups) ;;
        esac
        on_client echo "@sample $what $figures"
    done
done
