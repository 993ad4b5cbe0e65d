# shellcheck shell=sh
# The verbs that our own driver adds to the stock one's.

in_a_group() { lab-status 1 | jq -e '.multicast_groups > 0' >/dev/null; }

# Usage: mckey_to GROUP. The receiver waits for every datagram.
mckey_to() {
    set -- mckey -m "$1" -b "192.0.2.$GUEST" -C 10 -S 1000
    if is_server; then
        prints 'return status 0' "$@"
    else
        await in_a_group
        prints 'return status 0' "$@" -s
    fi
    lab-barrier
    await not in_a_group
}

keys() {
    mrs=$(lab-counter mrs)
    verbs-keys
    await not counter_reaches mrs $((mrs + 1))
}

check resize on_client verbs-resize
check large-mr on_client verbs-large-mr
check keys on_client keys
check uc-pingpong pingpong uc
check uc-write-bw perftest ib_write_bw 65536 --iters 500 --connection UC
check mckey moves 10000 mckey_to 239.1.2.3
check multicast-bw moves 400000 perftest ib_send_bw 1024 --iters 400 --connection UD --size 1024 \
    --mcg --MGID 0:0:0:0:0:0:0:0:0:0:255:255:239:1:2:4
