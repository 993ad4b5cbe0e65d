# shellcheck shell=sh
# The guests' own connection manager, which talks over QP1.

rping_ipv6() {
    add_address "2001:db8::$GUEST" 64
    lab-barrier
    rping_to 2001:db8::1
    remove_address "2001:db8::$GUEST" 64
}

# Usage: cm_example PROGRAM OPTION...
cm_example() {
    serve cm prints 'return status 0' "$@"
    connect prints 'return status 0' "$@" -s "$SERVER"
}

# A request that nobody answered would end as UNREACHABLE instead.
closed_port() {
    prints RDMA_CM_EVENT_REJECTED not rping -c -C 1 -a "$SERVER" -p 9
}

reconnect_after_kill() {
    serve cm rping -s -V -a "$SERVER"
    if is_client; then rping -c -V -a "$SERVER" & fi
    await counter_reaches messages_sent $(($(lab-counter messages_sent) + 50))
    lab-barrier
    on_server kill -KILL $!
    # The client ends of itself, told by the connection manager.
    wait $! || true
    lab-barrier
    rping_to "$SERVER"
}

own_address() {
    rping -s -V -C 10 -a "192.0.2.$GUEST" &
    await cm_listens
    rping_client "192.0.2.$GUEST"
    wait $!
}

check rping-ipv4 rping_to "$SERVER"
check rping-ipv6 rping_ipv6
check ucmatose cm_example ucmatose -c 4 -C 20
check udaddy cm_example udaddy -C 20
for verb in send write read; do
    check perftest-$verb perftest ib_${verb}_bw 65536 --iters 200 --rdma_cm
done
check closed-port on_client closed_port
check reconnect-after-kill reconnect_after_kill
check own-address own_address
