#!/bin/sh
# Runs the checks named in CHECKS, as SUITE/NAME, in step with the other guests.
# After each it prints `@result SUITE/NAME STATUS`, which `cargo xtask test` reads.

# Changes when the kernel warns. lockdep is not counted there, but turns itself off.
count_warnings() {
    read -r warnings </sys/kernel/warn_count
    read -r taint </proc/sys/kernel/tainted
    warnings="$warnings $((taint & 512))"
    [ ! -e /proc/lockdep_stats ] || warnings="$warnings $(grep debug_locks /proc/lockdep_stats)"
}

for check in $CHECKS; do
    # Only a check of this name reboots a guest, so that is where a guest carries on.
    if [ "$BOOT" -gt 1 ] && [ -z "${resumed-}" ]; then
        [ "${check#*/}" = reboot ] || continue
        resumed=yes
    fi

    count_warnings
    warnings_before=$warnings
    # `timeout` leads a process group, which holds whatever the check leaves running.
    timeout --kill-after 5 "$CHECK_SECONDS" sh /share/check.sh "${check%%/*}" "${check#*/}" &
    wait $!
    status=$?
    kill -KILL -$! 2>/dev/null
    [ $status -ne 124 ] || echo "timed out after $CHECK_SECONDS s"

    count_warnings
    if [ "$warnings" != "$warnings_before" ]; then
        dmesg | tail -n 150
        echo 'the kernel warned'
        status=1
    fi
    echo "@result $check $status"
    lab-call checkpoint || exit
done
