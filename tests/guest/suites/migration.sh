# shellcheck shell=sh
# Connections go on when a guest moves, and when it stays after all.

# shellcheck source=tests/guest/workloads.sh
. "$(dirname "$0")/workloads.sh"
# shellcheck source=tests/guest/nvme.sh
. "$(dirname "$0")/nvme.sh"

# Usage: migrate [OPTION] GUEST HOST
migrate() {
    on_server lab-migrate "$@"
    workloads_flow
}

# Guest 2 joins its peer, leaves it for the last host, and comes home.
there_and_back() {
    migrate --compare-ram 2 1
    migrate --compare-ram 2 "$HOSTS"
    [ "$HOSTS" -le 2 ] || migrate 2 2
}

stays() {
    migrate --cancel 2 1
    migrate --lose-target 2 1
}

# Each guest's peer is on another host.
restart_each_host() {
    on_server lab-restart-daemon
    workloads_flow
    on_client lab-restart-daemon --kill
}

# Each ends up on the host that the other has left.
both_ends() {
    if is_server; then lab-migrate 2 1; elif is_client; then lab-migrate 1 "$HOSTS"; fi
}

# The target's guest migrates and its daemon restarts, while the host's guest verifies what it writes.
storage() {
    on_server export_disk 1 rdma
    lab-barrier
    if is_client; then
        attach_disk rdma
        run_fio --bsrange 512-512k --rw randwrite --verify crc32c --verify_fatal 1 \
            --verify_backlog 64 --time_based --runtime 1000 --trigger-file /tmp/enough >/tmp/fio &
        fio=$!
        for step in 'lab-migrate --compare-ram 1 2' 'lab-restart-daemon --kill' \
            'lab-migrate --compare-ram 2 1' 'lab-restart-daemon --kill' true; do
            await counter_reaches bytes_received $(($(lab-counter bytes_received) + 5000000))
            $step
        done
        touch /tmp/enough
        wait $fio
        prints 'err= 0' cat /tmp/fio
        ! dmesg | busybox grep -E 'nvme.*(error|failed|econnect)' || fail 'the connection broke'
        detach_disk
    fi
    lab-barrier
}

check there-and-back survives there_and_back
check stays survives stays
check restarts survives restart_each_host
check both-ends survives both_ends
check storage storage
