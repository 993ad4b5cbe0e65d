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
    # As udev does at a boot, by what the devices say they are.
    # shellcheck disable=SC2046 # one word each
    modprobe --quiet --all $(cat /sys/bus/virtio/devices/*/modalias) || true
    [ -e /sys/class/infiniband/virtio_pvrdma0 ] || fail 'no module was found for the device'
    await lab-driver device
    moves 1000000 pingpong rc --events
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
    mount -t tmpfs empty "/usr/lib/modules/$(uname -r)/kernel"
    dpkg --remove pvrdmad-guest
    [ -z "$(ours)" ] || fail "left behind: $(ours)"
    not modprobe virtio_pvrdma || fail 'the module still loads'
}

check works works
check provider-abi on_server guards_the_provider_abi
check remove on_server remove
