# shellcheck shell=sh
# The package pvrdmad, from $PACKAGES, in one guest that has rxe and plays a host.

CONFIG=/etc/pvrdmad/pvrdmad.toml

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

# Usage: as_vmm_user GROUP COMMAND... As libvirt runs QEMU: neither root nor the daemon's user.
as_vmm_user() {
    group=$1
    shift
    inside setpriv --reuid nobody --regid "$group" --clear-groups "$@"
}

# Usage: attach_qemu NAME. A machine that never runs.
attach_qemu() {
    socket=$(inside pvrdmad add "$1")
    # shellcheck disable=SC2046 # words that need no quotes
    as_vmm_user kvm qemu-system-x86_64 -nodefaults -display none -S -machine q35 \
        $(inside pvrdmad attach-args qemu "$1" --memory 128M) &
    await device_is "$1" connected
}

starts_ready() {
    installed
    [ "$(property Type) $(property ActiveState) $(property UnitFileState)" = 'notify active enabled' ] ||
        fail 'the service is not running and enabled'
    prints '^pvrdmad$' inside ps --no-headers --format user --pid "$(property MainPID)"
    # With no waiting: ready means that the control socket answers.
    inside systemctl restart pvrdmad
    inside pvrdmad status
    complaints=$(inside systemd-analyze verify --man=no pvrdmad.service 2>&1)
    [ -z "$complaints" ] || fail "$complaints"
}

serves_another_user() {
    installed
    attach_qemu vm1
    inside pvrdmad doctor --user pvrdmad
    connect='import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])'
    not as_vmm_user nogroup python3 -c "$connect" "$socket" 2>refusal
    grep 'Permission denied' refusal
    inside pvrdmad remove --force vm1
    inside test ! -e "$socket"
}

upgrade_spares_guests() {
    installed
    attach_qemu vm2
    daemon=$(property MainPID)
    echo '# edited' >>$CONFIG
    prints 'was not restarted' install_package
    [ "$(property MainPID)" = "$daemon" ] || fail 'the daemon was restarted'
    device_is vm2 connected
    prints '^# edited' cat $CONFIG
}

# With the example's own lines.
reaches_the_hosts_device() {
    installed
    sed -i 's/^#\([[a-z]\)/\1/; s/mlx5_0/rxe0/' $CONFIG
    inside systemctl restart pvrdmad
    device_is vm1 listening
    daemon=$(property MainPID)
    prints '/dev/infiniband/uverbs0' inside ls -l "/proc/$daemon/fd"
    prints 'locked memory +unlimited' inside cat "/proc/$daemon/limits"
}

purge() {
    installed
    daemon=$(property MainPID)
    inside dpkg --purge pvrdmad
    for path in "/proc/$daemon" /run/pvrdmad /etc/pvrdmad /usr/bin/pvrdmad; do
        inside test ! -e "$path" || fail "left behind: $path"
    done
}

check start starts_ready
check other-user serves_another_user
check upgrade upgrade_spares_guests
check verbs reaches_the_hosts_device
check purge purge
