# shellcheck shell=sh
# Debian's perftest.

for verb in send write read; do
    check $verb-bw perftest ib_${verb}_bw 65536 --iters 500
    check $verb-lat perftest ib_${verb}_lat 2 --iters 200
done
check atomic-bw perftest ib_atomic_bw 8 --iters 500
check atomic-lat perftest ib_atomic_lat 8 --iters 200
check compare-swap perftest ib_atomic_bw 8 --iters 500 --atomic_type CMP_AND_SWAP
check send-bw-ud perftest ib_send_bw 1024 --iters 500 --connection UD --size 1024
check send-bw-srq perftest ib_send_bw 65536 --iters 500 --use-srq
check send-lat-events perftest ib_send_lat 2 --iters 200 --events
check send-bw-both-ways-all-sizes \
    perftest ib_send_bw 8388608 --iters 200 --bidirectional --all --tx-depth 128
