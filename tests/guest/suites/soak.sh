# shellcheck shell=sh
# NVMe-oF with verified data and an MPI job, while guests migrate and daemons end at random.

# shellcheck source=tests/guest/nvme.sh
. "$(dirname "$0")/nvme.sh"
# shellcheck source=tests/guest/mpi.sh
. "$(dirname "$0")/mpi.sh"

# Usage: draw N. Sets $drawn to a number below N.
draw() {
    seed=$(((${seed-1} * 1103515245 + 12345) % 2147483648))
    drawn=$((seed / 65536 % $1))
}

# Usage: move GUEST HOST
move() {
    lab-migrate "$1" "$2" >/dev/null
    if [ "$1" = 1 ]; then own_host=$2; fi
    migrations=$((migrations + 1))
}

flows() { await counter_reaches bytes_received $(($(lab-counter bytes_received) + 3000000)); }

# Usage: at_home HOST. Brings each guest to its first host, and notes what that daemon holds.
at_home() {
    for guest in 1 2; do move $guest $guest; done
    flows
    lab-call holdings "$1" >/tmp/holdings
}

# Usage: disturb SECONDS STEADY_HOST. That host's daemon stays, and must not grow.
disturb() {
    end=$(($(date +%s) + $1))
    at_home "$2"
    read -r kibibytes descriptors </tmp/holdings
    while [ "$(date +%s)" -lt $end ]; do
        draw 6
        if [ $drawn -lt 4 ] || [ "$own_host" = "$2" ]; then
            move $((1 + drawn % 2)) $((1 + drawn / 2 % 2))
        else
            if [ $drawn = 4 ]; then lab-restart-daemon; else lab-restart-daemon --kill; fi
            restarts=$((restarts + 1))
        fi
        flows
    done
    at_home "$2"
    read -r later_kibibytes later_descriptors </tmp/holdings
    echo "note: host $2 went from $kibibytes to $later_kibibytes KiB, and from $descriptors to $later_descriptors descriptors"
    # Buffers and connections between the hosts come and go with the traffic.
    [ "$later_kibibytes" -le $((kibibytes + 8192)) ] || fail 'its memory grows'
    [ "$later_descriptors" -le $((descriptors + 4)) ] || fail 'its descriptors grow'
}

disturb_both() {
    trap 'touch /tmp/enough' EXIT
    migrations=0 restarts=0
    until [ -e /tmp/enough.ready ]; do sleep 1; done
    for host in 1 2; do disturb $((SOAK_SECONDS / 2)) $host; done
    echo "note: $migrations migrations and $restarts restarts"
}

soak() {
    on_server export_disk 1 rdma
    lab-barrier
    on_client start_verifying
    if is_server; then
        disturb_both &
        disturber=$!
    fi
    all_reduce /tmp/enough
    if is_server; then wait "$disturber"; else stop_verifying; fi
}

check storage-and-mpi soak
