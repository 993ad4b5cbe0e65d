# shellcheck shell=sh
# Guests that have the package pvrdmad-guest, and nothing else of ours.

ours() {
    find /usr/local/lib /usr/lib/modules/*/updates /usr/lib/*/libibverbs /usr/src /var/lib/dkms \
        /etc/libibverbs.d -maxdepth 2 -name '*virtio_pvrdma*' 2>/dev/null || true
}

works() {
    [ ! -e /usr/local/lib/modules ] || fail "the guest has the lab's module"
    prints '^pvrdmad-guest' dpkg --search libvirtio_pvrdma
    prints /updates/dkms/ modinfo --filename virtio_pvrdma
    udev_finds_the_device
    await lab-driver device
    moves 1000000 pingpong rc --events
    rping_to "$SERVER"
    perftest ib_write_bw 65536 --iters 200
}

# As at a boot. rdma-core's rules then rename the device.
udev_finds_the_device() {
    [ ! -e /sys/module/virtio_pvrdma ] || fail 'the module is loaded already'
    /lib/systemd/systemd-udevd --daemon
    udevadm trigger --action=add --subsystem-match=virtio
    udevadm settle --timeout 600
    udevadm control --exit
    [ -e /sys/module/virtio_pvrdma ] || fail 'udev found no module for the device'
    ls /sys/class/infiniband
}

# It has headers, so nothing but its version stands in the way.
declines_an_old_kernel() {
    old=5.13.0-1-amd64
    mkdir /lib/modules/$old
    ln -s "/lib/modules/$(uname -r)/build" /lib/modules/$old/build
    status=0
    dkms build -m virtio_pvrdma -v "$(basename /var/lib/dkms/virtio_pvrdma/[0-9]*)" -k $old \
        2>reason || status=$?
    prints "needs Linux 5.14 or later, so it is not built for $old" cat reason
    [ $status = 77 ] || fail "DKMS ended with $status, not with its status for a skipped kernel"
    rm -r /lib/modules/$old
}

# Usage: upgrade_libibverbs VERSION. Prints what apt would do.
upgrade_libibverbs() {
    mkdir -p "$1/DEBIAN"
    dpkg-query --status libibverbs1 | sed "/^Status:/d; s/^Version: .*/Version: $1/" >"$1/DEBIAN/control"
    dpkg-deb --build "$1" "$1.deb" >/dev/null
    apt-get --option Dir::Etc::SourceList=/dev/null --simulate install "./$1.deb"
}

guards_the_provider_abi() {
    version=$(dpkg-query --show --showformat '${Version}' libibverbs1)
    major=${version%%.*}
    prints '^Remv pvrdmad-guest' upgrade_libibverbs $((major + 1)).0-1~bpo1
    prints '^Inst libibverbs1' upgrade_libibverbs "$major.99-1" >stable-update
    not grep '^Remv pvrdmad-guest' stable-update || fail 'a stable update removes the package'
}

remove() {
    [ -n "$(ours)" ] || fail 'nothing is installed'
    [ ! -e /sys/module/virtio_pvrdma ] || rmmod virtio_pvrdma
    # Spares an emulated depmod the thousands of other modules.
    busybox mount -t tmpfs empty "/usr/lib/modules/$(uname -r)/kernel"
    dpkg --remove pvrdmad-guest
    [ -z "$(ours)" ] || fail "left behind: $(ours)"
    not modprobe virtio_pvrdma || fail 'the module still loads'
}

check works works
check old-kernel on_client declines_an_old_kernel
check provider-abi on_server guards_the_provider_abi
check remove on_server remove
