#!/bin/sh
# Runs inside a tree with Debian's kernel source: builds that with `config`, and makes it the tree's kernel.
set -eu
wanted=$(dirname "$0")/config
mkdir /var/tmp/linux
cd /var/tmp/linux
tar --extract --strip-components 1 --no-same-owner --file /usr/src/linux-source-*.tar.xz
make KCONFIG_ALLCONFIG="$wanted" alldefconfig
if grep '^CONFIG' "$wanted" | grep --invert-match '=n$' | grep -Fxv --file .config; then
    echo 'this kernel does not take those options'
    exit 1
fi
make --jobs "$(nproc)" bzImage modules

version=$(make --silent kernelrelease)
make modules_install
make run-command KBUILD_RUN_COMMAND="scripts/package/install-extmod-build /usr/src/linux-headers-$version"
cp .config "/usr/src/linux-headers-$version"
ln --symbolic --force --no-dereference "/usr/src/linux-headers-$version" "/lib/modules/$version/build"
cp arch/x86/boot/bzImage "/boot/vmlinuz-$version"
ln --symbolic --force "boot/vmlinuz-$version" /vmlinuz
rm -rf /var/tmp/linux
