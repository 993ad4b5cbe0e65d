# shellcheck shell=sh
# QEMU before 9.1, when it loses the daemon while the device is stopped.

# shellcheck source=tests/guest/hot-plug.sh
. "$(dirname "$0")/hot-plug.sh"

# The VM lives on, the log has the cause, and plugging the device again mends it.
lost_handshake() {
    plug_spare virtio_pvrdma1
    lab-driver unload
    mark_log
    lab-barrier
    on_server lab-restart-daemon --kill
    lab-barrier
    await logged "guest$GUEST-spare.*a VMM has connected"
    insmod "/usr/local/lib/modules/$LAB_DRIVER.ko"
    await logged "guest$GUEST-spare.*skipped its handshake"
    unplug_spare
    plug_spare virtio_pvrdma0
    pingpong rc --events
}

check lost-handshake lost_handshake
