# shellcheck shell=sh
# What only our own driver and provider do. The verbs-* programs are in guest/tests.

few_wakeups() {
    counts=$(count_wakeups)
    is_client || return 0
    wakeups=${counts% *} messages=${counts#* }
    echo "note: $wakeups wake-ups for $messages messages"
    [ "$messages" -ge 50000 ] || fail 'the device missed messages'
    # How few depends on the host's load, so that goal is a benchmark's: guest_wakeups_per_message.
    [ $((wakeups * 2)) -lt "$messages" ] || fail 'most posts rang a doorbell'
}

# Usage: notices_loss COMMAND... A program's receives are flushed when COMMAND takes the device.
notices_loss() {
    : >/tmp/device-loss
    verbs-device-loss 100 >/tmp/device-loss &
    await busybox grep -q ready /tmp/device-loss
    "$@"
    wait $!
}

unload_while_in_use() {
    notices_loss lab-driver unload
    lab-driver load
}

# libibverbs offers every device in the guest to our provider.
beside_rxe() {
    modprobe --quiet rdma_rxe || skip 'this kernel has no rxe'
    rdma link add other type rxe netdev lan0
    prints 'hca_id:.other' ibv_devinfo
    rdma link delete other
}

kill_daemon() {
    lab-barrier
    on_server lab-call kill-daemon
}

unload_without_a_daemon() {
    notices_loss kill_daemon
    lab-driver unload
    [ -z "$(busybox ls /sys/class/infiniband)" ] || fail 'the device outlives its driver'
}

check few-wakeups few_wakeups
for program in cq-events inline qp-reset shared-cq bad-posts doorbell-burst; do
    check $program on_client verbs-$program
done
check beside-rxe on_client beside_rxe
check unload-while-in-use on_client unload_while_in_use
# Last, since nothing works after it.
check daemon-killed unload_without_a_daemon
