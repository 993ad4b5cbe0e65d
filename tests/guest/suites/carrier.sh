# shellcheck shell=sh
# The virtio block device that carries ours under QEMU, on a board that has a spare one.

# shellcheck source=tests/guest/hot-plug.sh
. "$(dirname "$0")/hot-plug.sh"

pci_device() { echo "/sys/class/infiniband/$(lab-driver device)/device"; }

# What placement tools read, and a vector for the config space and for each virtqueue
pci_parent() {
    parent=$(pci_device)
    prints '/bus/pci$' busybox readlink "$parent/subsystem"
    prints '^(-1|[0-9]+)$' cat "$parent/numa_node"
    prints '^[0-9]' cat "$parent/local_cpulist"
    vectors=$(busybox grep -l msix "$parent"/msi_irqs/* | busybox wc -l)
    [ "$vectors" = 4 ] || fail "it has $vectors MSI-X vectors"
}

disk_list() {
    for disk in /sys/block/vd*; do
        [ ! -e "$disk" ] || printf '%s=%s ' "${disk##*/}" "$(cat "$disk/serial")"
    done
}

# A board with disks has loaded virtio_blk before our module, and any other does so now.
only_real_disks() {
    modprobe virtio_blk
    expected=${LAB_DISKS:+vda=boot vdb=data }
    [ "$(disk_list)" = "$expected" ] || fail "the disks are: $(disk_list)"
    carriers=$(busybox grep -l 0x0002 /sys/bus/virtio/devices/*/device | busybox wc -l)
    [ "$carriers" = $((${LAB_DISKS:+2} + 1)) ] || fail "$carriers virtio block devices"
    [ -z "$LAB_DISKS" ] || prints '55 aa' od -An -tx1 -j510 -N2 /dev/vda
    [ -n "$LAB_DRIVER" ] || return 0

    # Offered again, to virtio_blk alone
    parent=$(busybox readlink -f "$(pci_device)")
    lab-driver unload
    echo "${parent##*/}" >/sys/bus/pci/drivers/virtio-pci/unbind
    echo "${parent##*/}" >/sys/bus/pci/drivers/virtio-pci/bind
    [ "$(disk_list)" = "$expected" ] || fail "without our module the disks are: $(disk_list)"
    lab-driver load
    lab-barrier
    pingpong rc --events
}

hot_plug() {
    for _ in first again; do
        plug_spare virtio_pvrdma1
        pingpong rc --events --ib-dev virtio_pvrdma1
        moves 1000000 pingpong rc --events --ib-dev virtio_pvrdma0
        unplug_spare
    done
}

check pci-parent pci_parent
check disks only_real_disks
check hot-plug hot_plug
