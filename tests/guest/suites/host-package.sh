# shellcheck shell=sh
# The package pvrdmad, from $PACKAGES, in one guest that has rxe and plays a host.

# shellcheck source=tests/guest/service.sh
. "$(dirname "$0")/service.sh"

CONFIG=/etc/pvrdmad/pvrdmad.toml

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

has_more_answers() { [ "$(wc -l <answers)" -gt "$1" ]; }

vmm_is_served() {
    await has_more_answers $(($(wc -l <answers) + 1))
    not device_is vm3 listening
}

# The store must also let go of a VMM that no daemon will serve.
hands_over() {
    installed
    socket=$(inside pvrdmad add vm3 transport=vfio-user)
    : >answers
    as_vmm_user kvm python3 "$(dirname "$0")/vfio-user-client.py" "$socket" >answers &
    vmm=$!
    vmm_is_served
    for step in true install_package; do
        $step
        daemon=$(property MainPID)
        inside systemctl restart pvrdmad
        is_replaced "$daemon"
        vmm_is_served
    done
    [ "$(property NFileDescriptorStore)" = 2 ] || fail 'the store has more or less than the queue'
    inside systemctl stop pvrdmad
    not wait $vmm
    inside systemctl start pvrdmad
    device_is vm3 listening
    inside pvrdmad remove vm3
}

keeps_added_devices() {
    installed
    inside pvrdmad add kept max-qps=9
    inside systemctl restart pvrdmad
    device_is kept listening
    inside pvrdmad remove kept
}

reloads() {
    installed
    daemon=$(property MainPID)
    cp $CONFIG original.toml
    printf '[[device]]\nname = "written"\n' >>$CONFIG
    inside systemctl reload pvrdmad
    device_is written listening
    echo 'no-such-key = 1' >>$CONFIG
    not inside systemctl reload pvrdmad || fail 'a bad file was accepted'
    device_is written listening
    cp original.toml $CONFIG
    inside systemctl reload pvrdmad
    [ "$(property MainPID)" = "$daemon" ] || fail 'the daemon was restarted'
}

# Root can read the key, and the service would not start with it.
checks_the_key_as_the_daemon() {
    installed
    cp $CONFIG original.toml
    (umask 077 && head -c 32 /dev/urandom >/etc/pvrdmad/peer.key)
    sed -i 's/^#\(peer\(-key\)\? \)/\1/' $CONFIG
    not inside pvrdmad check 2>refusal
    grep 'runs as "pvrdmad".*Permission denied' refusal
    not inside systemctl reload pvrdmad || fail 'the reload was accepted'
    inside chown pvrdmad /etc/pvrdmad/peer.key
    inside pvrdmad check
    cp original.toml $CONFIG
    rm /etc/pvrdmad/peer.key
}

is_replaced() { [ "$(property ActiveState)" = active ] && [ "$(property MainPID)" != "$1" ]; }

# By default systemd gives up after five starts in ten seconds, which an emulated one cannot reach.
comes_back() {
    installed
    [ "$(property StartLimitIntervalUSec)" = 0 ] || fail 'systemd would give up on the service'
    for signal in KILL TERM; do
        daemon=$(property MainPID)
        inside kill -$signal "$daemon"
        await is_replaced "$daemon"
        inside pvrdmad status
    done
}

# With the example's own lines, but for those about other hosts.
reaches_the_hosts_device() {
    installed
    sed -i '/^#peer/d; /^#etcd/d; s/^#\([[a-z]\)/\1/; s/mlx5_0/rxe0/' $CONFIG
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
    for path in "/proc/$daemon" /run/pvrdmad /etc/pvrdmad /var/lib/pvrdmad /usr/bin/pvrdmad \
        /etc/apparmor.d/abstractions/libvirt-qemu.d/pvrdmad; do
        inside test ! -e "$path" || fail "left behind: $path"
    done
}

check start starts_ready
check other-user serves_another_user
check upgrade upgrade_spares_guests
check handover hands_over
check added-devices keeps_added_devices
check reload reloads
check peer-key checks_the_key_as_the_daemon
check crash comes_back
check verbs reaches_the_hosts_device
check purge purge
