# shellcheck shell=sh
# The example programs of libibverbs.

devinfo() {
    prints 'state:.*PORT_ACTIVE' ibv_devinfo
    prints "GID\[ *1\]:.*::ffff:192\.0\.2\.$GUEST, RoCE v2" ibv_devinfo --verbose
}

two_processes() {
    set -- without_bad_data ibv_rc_pingpong --gid-idx 1 --iters 200 --chk --events
    "$@" &
    await tcp_listens
    prints '^200 iters in' "$@" localhost
    wait $!
}

check devinfo devinfo
check rc-polling pingpong rc --size 16384
check rc-events pingpong rc --size 16384 --events
check ud pingpong ud --size 1024
check ud-events pingpong ud --size 1024 --events
check srq pingpong srq
check srq-events pingpong srq --events
check two-processes two_processes
