# shellcheck shell=sh
# For a guest that plays a host: systemd, and the package pvrdmad from $PACKAGES.

# The lab has its own process 1, so systemd is that of a namespace. It outlives the check.
start_systemd() {
    [ ! -e /tmp/systemd.pid ] || return 0
    # Setting the machine up a second time would take minutes.
    rm -rf /usr/lib/systemd/system/sysinit.target.wants /etc/systemd/system/timers.target.wants
    container=lab setsid unshare --pid --fork --mount-proc sh -c \
        'mount -t tmpfs run /run && exec /usr/lib/systemd/systemd --unit=basic.target' \
        >/tmp/systemd.log 2>&1 &
    await pgrep --exact systemd >/tmp/systemd.pid
    await inside systemctl --quiet is-active basic.target 2>/dev/null
}

inside() { nsenter --target "$(head -n 1 /tmp/systemd.pid)" --mount --pid "$@"; }
property() { inside systemctl show --value --property "$1" pvrdmad; }
install_package() { inside dpkg --install "$PACKAGES"/pvrdmad_*.deb; }
show_journal() { inside journalctl --no-pager --unit pvrdmad --lines 30; }

installed() {
    start_systemd
    trap show_journal EXIT
    [ -e /usr/bin/pvrdmad ] || install_package
}

# Usage: device_is NAME STATE
device_is() {
    inside pvrdmad status --json |
        jq --exit-status ".devices[] | select(.name == \"$1\") | .state == \"$2\"" >/dev/null
}
