#!/bin/sh
# Runs inside a tree that has pvrdmad-guest: packs a guest small enough to boot under libvirt in
# an emulated host. Its module and provider are the ones that the package installed.
# Usage: build.sh KERNEL_VERSION OUT
set -eu
root=$(mktemp -d)
cd "$root"
mkdir -p bin modules dev proc sys tmp etc/libibverbs.d
cp "$(dirname "$0")/init" .
cp /usr/bin/busybox bin/
cp /etc/libibverbs.d/virtio_pvrdma.driver etc/libibverbs.d/

modprobe --set-version "$1" --show-depends --all \
    virtio_pci virtio_net virtio_blk ib_uverbs rdma_ucm virtio_pvrdma |
    awk '$1 == "insmod" && !seen[$2]++ { print 100 + NR, $2 }' |
    while read -r number module; do
        xz --decompress --force --stdout "$module" >"modules/$number.ko"
    done

# The C library loads libgcc_s when rping cancels a thread.
for file in /usr/bin/rping /usr/bin/ibv_devinfo /usr/lib/*/libibverbs/libvirtio_pvrdma-* \
    /usr/lib/*/libgcc_s.so.1; do
    { echo "$file" && ldd "$file" | grep -o '/[^ ]*'; } |
        xargs cp --parents --dereference --target-directory .
done

find . | cpio --quiet --create --format newc >"$2/initramfs.cpio"
cp "/boot/vmlinuz-$1" "$2/vmlinuz"
