#!/bin/bash
# Builds the Debian tree that this folder describes into the empty folder OUT.
# Usage: bootstrap.sh OUT
set -euo pipefail
recipe=$(dirname "$0")

# The hooks travel as text: without root, mmdebstrap may be unable to read the checkout.
ADD_SOURCES=$(cat "$recipe/add-sources.sh")
CUSTOMIZE=$(cat "$recipe/customize.sh")
export ADD_SOURCES CUSTOMIZE
# The lab makes its own initramfs.
export INITRD=No

# Through tar, so that the caller owns every file and can delete the tree.
# shellcheck disable=SC2016 # mmdebstrap expands the hooks
mmdebstrap --variant=apt --architectures=amd64 --format=tar \
    --include="$(paste -s -d , "$recipe/packages")" \
    --dpkgopt=force-unsafe-io \
    --dpkgopt='path-exclude=/usr/share/man/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' \
    --setup-hook='sh -c "$ADD_SOURCES" sh "$1"' \
    --customize-hook='chroot "$1" sh -c "$CUSTOMIZE"' \
    trixie - | tar --extract --no-same-owner --exclude='./dev/*' --directory "$1"
