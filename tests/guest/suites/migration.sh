# shellcheck shell=sh
# Connections go on when a guest moves, and when it stays after all.

# shellcheck source=tests/guest/workloads.sh
. "$(dirname "$0")/workloads.sh"
# shellcheck source=tests/guest/nvme.sh
. "$(dirname "$0")/nvme.sh"

# Only between QEMUs that the lab drives itself.
COMPARE=$([ "${VMM-}" != qemu ] || echo --compare-ram)

# Usage: migrate [OPTION] GUEST HOST
migrate() {
    on_server lab-migrate "$@"
    workloads_flow
}

# Guest 2 joins its peer, leaves it for the last host, and comes home.
there_and_back() {
    migrate ${COMPARE:+"$COMPARE"} 2 1
    migrate ${COMPARE:+"$COMPARE"} 2 "$HOSTS"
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
    disk_survives "lab-migrate $COMPARE 1 2" 'lab-restart-daemon --kill' \
        "lab-migrate $COMPARE 2 1" 'lab-restart-daemon --kill'
}

# The adder's longest gap is the pause that a peer sees.
timed() {
    start_workloads
    if is_client; then
        downtime=$(lab-migrate 1 2)
        echo "note: $downtime"
    fi
    stop_workloads >/tmp/gap
    on_client sed 's/^/note: for its peer /' /tmp/gap
    on_client lab-migrate 1 1
    lab-barrier
}

# Guest 2 is saved and restored, and its atomics go on, since their responder has waited. Twice
# more it returns to that moment, when the responder has moved on.
# shellcheck disable=SC2154 # start_workloads sets them
snapshots() {
    start_workloads
    if is_server; then
        for _ in 1 2; do
            lab-barrier
            received=$(lab-counter bytes_received)
            lab-barrier
            lab-barrier
            # The connection manager's few datagrams are less than one message of the others.
            not counter_reaches bytes_received $((received + 4096)) || fail 'a replay'
        done
    else
        pds=$(lab-counter pds)
        # They would free their objects as soon as a connection fails.
        # shellcheck disable=SC2086 # a list
        kill -STOP $workloads "$adder"
        restores=$(lab-save)
        [ "$(lab-counter pds)" = "$pds" ] || fail 'objects are missing'
        after_restore "$restores"
    fi
    lab-barrier
    # shellcheck disable=SC2086 # a list
    kill -KILL $workloads ${server-} 2>/dev/null || true
    wait
    lab-barrier
    rping_to "$SERVER"
}

# Usage: after_restore EARLIER_RESTORES
# shellcheck disable=SC2086 # a list
after_restore() {
    kill -CONT $workloads "$adder"
    if [ "$1" = 0 ]; then
        await counter_reaches messages_sent $(($(lab-counter messages_sent) + 2000))
        kill -STOP "$adder" || fail "$(cat /tmp/adder)"
        not busybox grep expected /tmp/adder
        kill -STOP $workloads 2>/dev/null || true
    else
        not wait "$adder" || fail 'the program saw no error'
        prints 'ended in "transport retry counter exceeded"' cat /tmp/adder
        lab-barrier
    fi
    [ "$1" -lt 2 ] || return 0
    lab-barrier
    lab-barrier
    lab-restore
}

check timed timed
check once survives migrate 2 1
check there-and-back survives there_and_back
check stays survives stays
check restarts survives restart_each_host
check both-ends survives both_ends
check storage storage
check snapshots snapshots
