# shellcheck shell=sh
# One guest plays a host with libvirt's system daemon, AppArmor and the package pvrdmad. Its own
# guests, vm1 and vm2, boot from $GUEST_IMAGE.

# shellcheck source=tests/guest/service.sh
. "$(dirname "$0")/service.sh"

IMAGES=/var/lib/libvirt/images

virsh() { inside virsh --connect qemu:///system "$@"; }
address_of() { echo "203.0.113.${1#vm}"; }

show_logs_on_failure() {
    [ $? != 0 ] || return 0
    inside journalctl --no-pager --unit pvrdmad --unit libvirtd --lines 40
    tail -n 10 /var/log/libvirt/qemu/*.log
    dmesg | sed -n /DENIED/p
}

start_libvirt() {
    trap show_logs_on_failure EXIT
    [ ! -e /sys/class/net/br0 ] || return 0
    # Without either, libvirt refuses the domains.
    modprobe kvm_amd || modprobe kvm_intel
    modprobe --all tun bridge
    # The jobs of udev and of apparmor.service, which do not run in a namespace.
    chown root:kvm /dev/kvm
    chmod 660 /dev/kvm
    mount -t securityfs security /sys/kernel/security
    apparmor_parser --replace --skip-cache /etc/apparmor.d/*libvirt*
    # libvirt would spend a minute on asking it for its abilities.
    rm /usr/bin/qemu-system-i386
    # A guest's first touch of each page is an exit, which emulation makes dear.
    echo always >/sys/kernel/mm/transparent_hugepage/shmem_enabled
    cp "$GUEST_IMAGE"/* $IMAGES

    start_systemd
    inside systemctl start libvirtd
    ip link add br0 up type bridge
    ip address add 203.0.113.254/24 dev br0
}

# Usage: define VM. An ordinary domain, whose memory is then shared as the manual says.
define() {
    cat >"$1-domain.xml" <<END
<domain type='kvm'>
  <name>$1</name>
  <memory unit='MiB'>384</memory>
  <os>
    <type arch='x86_64' machine='q35'>hvm</type>
    <kernel>$IMAGES/vmlinuz</kernel>
    <initrd>$IMAGES/initramfs.cpio</initrd>
    <cmdline>console=ttyS0 quiet no_timer_check tsc=reliable mitigations=off cryptomgr.notests ADDRESS=$(address_of "$1")</cmdline>
  </os>
  <features><acpi/></features>
  <cpu><model>qemu64</model><feature policy='require' name='tsc-deadline'/><feature policy='disable' name='svm'/></cpu>
  <devices>
    <interface type='bridge'><source bridge='br0'/><model type='virtio'/><rom enabled='no'/></interface>
    <serial type='file'><source path='/var/log/libvirt/qemu/$1-console.log'/></serial>
    <controller type='usb' model='none'/>
    <memballoon model='none'/>
  </devices>
</domain>
END
    virsh define --validate "$PWD/$1-domain.xml"
    inside virt-xml --connect qemu:///system "$1" --edit --memorybacking source.type=memfd,access.mode=shared
}

# Usage: add_device VM. Its XML goes to $PWD/VM.xml.
add_device() {
    inside pvrdmad add "$1"
    inside pvrdmad attach-args libvirt "$1" --device-only >"$1.xml"
}

# Usage: run_in VM COMMAND...
run_in() {
    address=$(address_of "$1")
    shift
    output=$(echo "{ $*; } 2>&1 </dev/null; echo status \$?; exit" | busybox nc "$address" 2000)
    echo "$output"
    [ "${output##*status }" = 0 ]
}

# Usage: eventually COMMAND... As `await`, but leaves the one processor to the guests.
eventually() {
    for _ in $(seq 60); do
        if "$@" >attempt 2>&1; then return; fi
        not grep 'Kernel panic' /var/log/libvirt/qemu/*-console.log || break
        busybox sleep 2
    done
    fail "gave up waiting for: $*: $(cat attempt)"
}

has_rdma() { run_in "$1" "ibv_devinfo --verbose | grep -F $(address_of "$1")"; }
has_no_rdma() { run_in "$1" '! ls /sys/class/infiniband/*'; }

# Usage: bytes_sent DEVICE
bytes_sent() {
    inside pvrdmad status --json | jq --exit-status ".devices[] | select(.name == \"$1\") | .counters.bytes_sent"
}

# Ten rounds of send, read and write, with the data compared. The client tries until the server listens.
rping_works() {
    eventually has_rdma vm1
    eventually has_rdma vm2
    before=$(bytes_sent vm1)
    run_in vm1 rping -s -V -C 10 &
    server=$!
    eventually run_in vm2 rping -c -v -V -C 10 -a "$(address_of vm1)"
    wait $server
    prints 'rdma-ping-9:' cat attempt
    [ "$(bytes_sent vm1)" -gt "$before" ] || fail 'the daemon carried nothing'
}

# Usage: is_confined VM
is_confined() {
    qemu=$(inside cat "/run/libvirt/qemu/$1.pid")
    prints '^libvirt-.* \(enforce\)$' inside cat "/proc/$qemu/attr/current"
    prints '^libvirt-qemu$' inside ps --no-headers --format user:20 --pid "$qemu"
}

# vm1 boots with its device. vm2 is older than the package, and gets its device while it runs.
two_guests() {
    start_libvirt
    [ ! -e two-guests ] || return 0
    define vm2
    virsh start vm2
    [ -e /usr/bin/pvrdmad ] || install_package

    define vm1
    add_device vm1
    virsh attach-device vm1 "$PWD/vm1.xml" --persistent
    virsh start vm1

    eventually has_no_rdma vm2
    add_device vm2
    virsh attach-device vm2 "$PWD/vm2.xml" --persistent
    touch two-guests
}

carries_traffic() {
    two_guests
    echo "note: libvirt $(virsh --version), $(qemu-system-x86_64 --version | head -n 1)"
    rping_works
    for vm in vm1 vm2; do
        is_confined $vm
        virsh dumpxml $vm >running.xml
        grep "<disk type='vhostuser'" running.xml
        not grep qemu: running.xml || fail 'the domain is not plain XML'
        run_in $vm '! ls /dev/vd*' || fail 'the guest has a disk'
    done
}

unplugs_and_plugs_again() {
    two_guests
    eventually has_rdma vm1
    virsh detach-device vm1 "$PWD/vm1.xml" --persistent
    eventually has_no_rdma vm1
    eventually device_is vm1 listening
    virsh attach-device vm1 "$PWD/vm1.xml" --persistent
    rping_works
}

outlives_the_daemon() {
    two_guests
    [ "$(virsh --version)" != 9.0.0 ] || skip 'libvirt 9.0 hot-plugs a device with reconnecting off'
    eventually has_rdma vm1
    eventually has_rdma vm2
    inside systemctl restart pvrdmad
    eventually daemon_has_address vm1
    eventually daemon_has_address vm2
    rping_works
}

# Usage: daemon_has_address VM
daemon_has_address() { inside pvrdmad status --json | grep -F "$(address_of "$1")\""; }

# Usage: opens_as_qemu VM FILE
opens_as_qemu() { inside aa-exec --profile "libvirt-$(virsh domuuid "$1")" -- sh -c ": <>$2"; }

# Debian's kernels let QEMU connect to any socket, so traffic says nothing about the rule. Others
# hold a connection to the rules for files, which opening one shows. vm2's profile was reloaded.
has_the_rule() {
    two_guests
    inside touch /run/pvrdmad/probe.sock /run/pvrdmad/probe.txt
    for vm in vm1 vm2; do
        opens_as_qemu $vm /run/pvrdmad/probe.sock
        not opens_as_qemu $vm /run/pvrdmad/probe.txt || fail 'the profile forbids nothing'
    done
}

check traffic carries_traffic
check hot-plug unplugs_and_plugs_again
check restart outlives_the_daemon
check apparmor-rule has_the_rule
