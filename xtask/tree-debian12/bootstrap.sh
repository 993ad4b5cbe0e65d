#!/bin/bash
# Builds a Debian 12 tree, with the packages of the Debian 13 one, into the empty folder OUT.
# It has neither QEMU nor Linux's source. ../tree/bootstrap.sh has the reasons for the options.
# Usage: bootstrap.sh OUT
set -euo pipefail
packages=$(grep -vx linux-source "$(dirname "$0")/../tree/packages" | paste -s -d ,)

# shellcheck disable=SC2016 # the tree's shell expands it
export FETCH_RDMA_CORE='
    cd /usr/src
    apt-get source --download-only --tar-only \
        "rdma-core=$(dpkg-query --show --showformat "\${source:Version}" libibverbs1)"
    mkdir rdma-core
    tar --extract --file rdma-core_*.orig.tar.?z --directory rdma-core --strip-components 1
    rm rdma-core_*'
export INITRD=No

# shellcheck disable=SC2016 # mmdebstrap expands the hooks
mmdebstrap --variant=apt --architectures=amd64 --format=tar --include="$packages" \
    --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/'{man,locale}'/*' \
    --setup-hook='sed -i "/^deb /{p;s//deb-src /}" "$1/etc/apt/sources.list"' \
    --customize-hook='chroot "$1" sh -ec "$FETCH_RDMA_CORE"' \
    bookworm - | tar --extract --no-same-owner --exclude='./dev/*' --directory "$1"
