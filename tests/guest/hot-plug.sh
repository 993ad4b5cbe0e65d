# shellcheck shell=sh
# Plugging a guest's spare device as the manual says.

# Usage: monitor LINE. QEMU's monitor takes the line without a complaint.
monitor() {
    complaint=$(lab-call monitor "$@")
    [ -z "$complaint" ] || { echo "$complaint" && false; }
}

# Usage: is_up DEVICE
is_up() {
    [ "$(cat /sys/class/infiniband/"$1"/ports/1/gids/1 2>/dev/null)" = "$LAB_GID" ]
}

# Usage: plug_spare NAME, where NAME is the one that it will get
plug_spare() {
    spare=$1
    arguments=$(lab-call spare-arguments)
    eval "set -- $arguments"
    spare_id=${2#*id=}
    spare_id=${spare_id%%,*}
    monitor chardev-add "$2"
    monitor device_add "$4"
    await is_up "$spare"
    lab-barrier
}

unplug_spare() {
    monitor device_del "$spare_id"
    await monitor chardev-remove "$spare_id" >/dev/null
    [ ! -e "/sys/class/infiniband/$spare" ] || fail 'the device outlives its carrier'
}
