#!/bin/sh
# Measures what MEASURE names, on our device and on rxe in turn, ROUNDS times.
# The client prints `@sample WHAT OURS REFERENCE`, which `cargo xtask bench` reads.
set -eu
# shellcheck source=tests/guest/lib.sh
. /share/lib.sh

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

ours=$(lab-driver device)
for what in $MEASURE; do
    for _ in $(seq "$ROUNDS"); do
        case $what in
        latency) figures="$(latency "$ours" 1000) $(latency rxe0 1000)" ;;
        # As many messages would keep rxe busy for minutes.
        bandwidth) figures="$(bandwidth "$ours" 20000) $(bandwidth rxe0 300)" ;;
        wakeups) figures=$(count_wakeups) ;;
        esac
        on_client echo "@sample $what $figures"
    done
done
