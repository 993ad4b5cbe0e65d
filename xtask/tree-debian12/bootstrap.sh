#!/bin/bash
# Builds a Debian 12 tree, with the packages of the Debian 13 one, into the empty folder OUT.
# It has no QEMU and no sources. ../tree/bootstrap.sh has the reasons for the options.
# Usage: bootstrap.sh OUT
set -euo pipefail
packages=$(grep -vx linux-source "$(dirname "$0")/../tree/packages" | paste -s -d ,)
export INITRD=No

# shellcheck disable=SC2016 # mmdebstrap expands the hook
mmdebstrap --variant=apt --architectures=amd64 --format=tar --include="$packages" \
    --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/'{man,locale}'/*' \
    --setup-hook='sed -i "/^deb /{p;s//deb-src /}" "$1/etc/apt/sources.list"' \
    bookworm - | tar --extract --no-same-owner --exclude='./dev/*' --directory "$1"
