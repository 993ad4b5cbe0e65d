# shellcheck shell=sh
# A registration beyond 1 GiB, in a guest that has the RAM for it.

# Left to itself, perftest fills its buffer with random bytes, which takes an emulated guest minutes.
perftest_of_2_gib() {
    printf 0x01020304 >/tmp/payload
    perftest ib_write_bw 8388608 --size 8388608 --qp 128 --iters 5 --payload_file_path /tmp/payload
}

check mr-of-4-gib on_client verbs-large-mr 4096
check perftest-of-2-gib perftest_of_2_gib
