#!/bin/sh
# What `cargo xtask demo` shows.
set -eu
# shellcheck source=tests/guest/lib.sh
. /share/lib.sh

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
