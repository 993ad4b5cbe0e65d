#!/bin/sh
# What `cargo xtask demo` shows.
set -eu
# shellcheck source=tests/guest/lib.sh
. /share/lib.sh
# shellcheck source=tests/guest/workloads.sh
. /share/workloads.sh

heading() {
    lab-barrier
    on_server printf '\n=== %s\n' "$1"
    lab-barrier
}

show_watchdog() {
    mark_log
    verbs-cq-spin 100 &
    await logged "guest$GUEST.* 3 missing CQEs" >/dev/null
    kill $!
}

if [ "$HOSTS" -gt 1 ]; then
    heading 'Two hosts, joined by encrypted TCP: ibv_rc_pingpong'
    pingpong rc --size 4096
    heading 'Two hosts: ib_write_bw'
    perftest ib_write_bw 65536 --iters 5000
    heading 'Guest 2 migrates to the host of guest 1, under rping, ib_write_bw and atomics'
    survives on_server lab-migrate 2 1
    exit
fi

heading 'The device, as ibv_devinfo sees it'
on_server ibv_devinfo

heading 'Ping-pong between the guests: ibv_rc_pingpong'
pingpong rc --size 4096

heading 'Bandwidth: ib_write_bw'
counts=$(count_wakeups)
on_client echo "The guest woke the daemon ${counts% *} times for ${counts#* } messages."

heading 'The watchdog: a program posts 5 receives, gets 2 and polls for ever'
on_client show_watchdog
lab-barrier
