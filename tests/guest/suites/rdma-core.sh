# shellcheck shell=sh
# rdma-core's own Python suite, on our device and on rxe in the same guest.

unpack_suite() {
    cp -R /usr/share/doc/rdma-core/tests /tmp
    # These are for other vendors' hardware, and take long to find that out.
    rm /tmp/tests/test_mlx5_* /tmp/tests/test_efa* /tmp/tests/test_cuda_*
    gunzip /tmp/tests/*.gz
    # pyverbs crashes, on rxe too, when Python collects an object after its context.
    sed -i '1a import gc; gc.disable()' /tmp/tests/run_tests.py
}

# Usage: run_suite DEVICE. Leaves the log in /tmp/DEVICE.log and prints the verdicts.
run_suite() {
    python3 /tmp/tests/run_tests.py --dev "$1" --gid 1 --verbose >/dev/null 2>"/tmp/$1.log" ||
        true
    awk -f /share/rdma-core/verdicts.awk "/tmp/$1.log" || fail "$(tail -n 30 "/tmp/$1.log")"
}

compare_with_rxe() {
    unpack_suite
    ours=$(lab-driver device)
    run_suite "$ours" >/tmp/ours
    sed -n '/^=====/,/^Ran /p' "/tmp/$ours.log"
    run_suite rxe0 >/tmp/rxe
    grep '' /tmp/ours /tmp/rxe
    awk -v transport="$TRANSPORT" -f /share/rdma-core/compare.awk \
        /share/rdma-core/expected /tmp/rxe /tmp/ours
}

check python-suite compare_with_rxe
