#!/bin/sh
# Plays the host of another lab. See xtask/src/lab/nested.rs.
set -eu

# The inner guests use 192.0.2.0/24 themselves.
busybox ip address flush dev lan0
busybox ip address add 203.0.113.1/24 dev lan0
# Without either, the inner guests are emulated, which is slower still.
modprobe kvm_amd 2>/dev/null || modprobe kvm_intel 2>/dev/null || true
exec "$PROGRAMS/xtask" inner-lab "$PROGRAMS/lab.json"
