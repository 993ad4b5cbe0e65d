# shellcheck shell=sh
# Programs that check their data and keep their usual timeouts, for whatever must not disturb them.

# Starts rping, ib_write_bw and atomics between guests 1 and 2, and returns once all flow.
start_workloads() {
    errors=$(lab-counter error_completions)
    workloads=
    serve cm rping -s -V -S 4096 -a "$SERVER"
    on_client in_background rping -c -V -S 4096 -a "$SERVER"
    note_server
    set -- ib_write_bw --CPU-freq --gid-index 1 --bidirectional --run_infinitely --duration 100 \
        --size 65536 --tx-depth 8
    serve tcp "$@"
    on_client in_background "$@" "$SERVER"
    note_server
    serve adder verbs-atomic-sum
    if is_client; then
        verbs-atomic-sum "$SERVER" >/tmp/adder 2>&1 &
        adder=$!
        await busybox grep -q adding /tmp/adder
    fi
    workloads_flow
}

adder_listens() { busybox grep -q ':48A8 00000000:0000 0A ' /proc/net/tcp; }

in_background() {
    "$@" >>/tmp/workloads 2>&1 &
    workloads="$workloads $!"
}

# shellcheck disable=SC2154 # serve sets it
note_server() { if is_server; then workloads="$workloads $server"; fi; }

# No program has ended, no request has failed, and data moves.
workloads_flow() {
    lab-barrier
    if is_server || is_client; then
        await counter_reaches bytes_sent $(($(lab-counter bytes_sent) + 5000000))
        for workload in $workloads ${adder-}; do
            kill -0 "$workload" || fail "a program has ended: $(cat /tmp/workloads /tmp/adder)"
        done
        [ "$(lab-counter error_completions)" -le "$errors" ] || fail 'a request has failed'
    fi
    lab-barrier
}

stop_workloads() {
    workloads_flow
    if is_client; then
        kill -TERM "$adder"
        wait "$adder"
        busybox grep gap /tmp/adder
    elif is_server; then
        wait "$server"
    fi
    lab-barrier
    # shellcheck disable=SC2086 # a list
    kill -KILL $workloads 2>/dev/null || true
    wait
    lab-barrier
}

# Usage: survives COMMAND... Every guest runs COMMAND while the workloads do.
survives() {
    start_workloads
    "$@"
    stop_workloads
}
