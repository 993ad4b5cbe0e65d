#!/bin/sh
# Runs inside the new tree, once its packages are installed.
set -eu

# Debian 13's own QEMU has neither vhost-user-test-device-pci nor vfio-user-pci.
apt-get install --yes --target-release trixie-backports qemu-system-x86

# A provider uses the private ABI of libibverbs, so it needs this very version's source.
cd /usr/src
version=$(dpkg-query --show --showformat '${source:Version}' libibverbs1)
apt-get source --download-only --tar-only "rdma-core=$version"
mkdir rdma-core
tar --extract --file rdma-core_*.orig.tar.?z --directory rdma-core --strip-components 1
rm rdma-core_*

# Debian builds no vmw_pvrdma module, so the lab does.
mkdir linux
tar --extract --file linux-source-*.tar.xz --directory linux --strip-components 1 \
    --wildcards '*/drivers/infiniband' '*/drivers/net/vmxnet3'
rm linux-source-*.tar.xz
