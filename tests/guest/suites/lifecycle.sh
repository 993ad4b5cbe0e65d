# shellcheck shell=sh
# Whatever ends a guest's use of the device frees what it held; a pause loses nothing.

# Usage: objects [GUEST]
objects() { lab-status "$@" | jq --compact-output .objects; }
objects_are() { [ "$(objects "${2:-$GUEST}")" = "$1" ]; }
holds_nothing() { lab-status | jq --exit-status '.objects | add == 0' >/dev/null; }

# Waits until the processes of earlier checks are gone, and notes what the kernel holds.
note_idle() {
    await counter_is_zero contexts "${1:-$GUEST}"
    idle=$(objects "$@")
}

counter_is_zero() { [ "$(lab-counter "$@")" = 0 ]; }

killed_process() {
    note_idle
    start_traffic
    not objects_are "$idle" || fail 'the device counts none of the objects of a process'
    stop_traffic
    await objects_are "$idle"
}

unloaded_module() {
    note_idle
    not holds_nothing || fail "the device counts none of the kernel's objects"
    lab-driver unload
    await holds_nothing
    lab-driver load
    await objects_are "$idle"
    lab-barrier
    pingpong rc --events
}

# The client resets under traffic. It forgets all, so the server does the comparing.
rebooted_guest() {
    [ -e /proc/sysrq-trigger ] || skip 'this kernel cannot reset at once'
    if [ "$BOOT" = 1 ]; then
        note_idle 2
        start_traffic
        on_client lab-reboot
    fi
    lab-barrier
    if is_server; then
        kill_traffic
        await objects_are "$idle" 2
    fi
    lab-barrier
    pingpong rc --events
}

paused_guest() {
    errors=$(lab-counter error_completions)
    start_traffic
    if is_server; then
        lab-pause 2
        # Only vhost-user tells the daemon of a pause.
        if [ "$TRANSPORT" = vhost-user ]; then await stands_still bytes_received 2; fi
        lab-resume 2
    fi
    lab-barrier
    await_traffic
    [ "$(lab-counter error_completions)" = "$errors" ] || fail 'work failed over the pause'
    stop_traffic
}

# Usage: stands_still COUNTER GUEST
stands_still() {
    before=$(lab-counter "$@")
    busybox sleep 1
    [ "$(lab-counter "$@")" = "$before" ]
}

check kill killed_process
check pause paused_guest
check unload unloaded_module
check reboot rebooted_guest
