# shellcheck shell=sh
# The warning about a program that polls an empty CQ.

# The program posts 5 receives, completes 2 and then spins.
names_missing_completions() {
    mark_log
    warnings=$(lab-counter watchdog_warnings)
    verbs-cq-spin 100 &
    await logged "guest$GUEST.*CQ [0-9]+.* [0-9]+ consecutive empty polls.* 3 missing CQEs"
    await counter_reaches watchdog_warnings $((warnings + 1))
}

check missing-completions on_client names_missing_completions
