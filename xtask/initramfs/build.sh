#!/bin/sh
# Runs inside the tree: packs busybox, `init` and the modules that mount the root into OUT.
# Usage: build.sh KERNEL_VERSION OUT
set -eu
root=$(mktemp -d)
mkdir "$root/bin" "$root/modules" "$root/tree" "$root/kit" "$root/changes" "$root/root"
cp /usr/bin/busybox "$root/bin/"
cp "$(dirname "$0")/init" "$root/"

# Numbered in dependency order, and unpacked here because an emulated guest is slow at it.
modprobe --set-version "$1" --show-depends --all \
    virtio_pci virtio_console virtio_net 9pnet_virtio 9p overlay ib_uverbs rdma_ucm |
    awk '$1 == "insmod" && !seen[$2]++ { print 100 + NR, $2 }' |
    while read -r number module; do
        xz --decompress --force --stdout "$module" >"$root/modules/$number.ko"
    done

cd "$root"
find . | cpio --quiet --create --format newc >"$2/initramfs.cpio"
