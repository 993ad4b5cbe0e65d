#!/bin/sh
# Runs inside the tree: packs busybox, `init` and the modules that mount the root into OUT.
# Usage: build.sh KERNEL_VERSION OUT
set -eu
root=$(mktemp -d)
mkdir "$root/bin" "$root/modules" "$root/disk-modules" "$root/tree" "$root/kit" "$root/changes" "$root/root"
cp /usr/bin/busybox "$root/bin/"
cp "$(dirname "$0")/init" "$root/"

# Numbered in dependency order, and unpacked here because an emulated guest is slow at it.
list() { modprobe --set-version "$version" --show-depends --all "$@"; }
version=$1
{
    list virtio_pci virtio_console virtio_net 9pnet_virtio 9p overlay ib_uverbs rdma_ucm
    echo disks
    list virtio_blk ext4
} | awk '$1 == "disks" { kind = "disk-" }
    $1 == "insmod" && !seen[$2]++ { print kind "modules/" 100 + NR, $2 }' |
    while read -r name module; do
        xz --decompress --force --stdout "$module" >"$root/$name.ko"
    done

cd "$root"
find . | cpio --quiet --create --format newc >"$2/initramfs.cpio"
