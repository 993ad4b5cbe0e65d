# shellcheck shell=sh
# GIDs follow the addresses of the guest's NIC.

change_under_traffic() {
    errors=$(lab-counter error_completions)
    start_traffic
    for round in 1 2 3; do
        add_address "192.0.2.$round$GUEST" 24
        add_address "2001:db8::$round$GUEST" 64
        await_traffic
        remove_address "192.0.2.$round$GUEST" 24
        remove_address "2001:db8::$round$GUEST" 64
        await_traffic
    done
    [ "$(lab-counter error_completions)" = "$errors" ] || fail 'work failed meanwhile'
    stop_traffic
}

clash() {
    mark_log
    on_server add_address 192.0.2.100 24
    lab-barrier
    if is_client; then
        ip address add 192.0.2.100/24 dev lan0
        await logged 'guest2.*192\.0\.2\.100.*guest1'
        has_gid 192.0.2.100 1 || fail 'the first guest lost its GID'
        ip address delete 192.0.2.100/24 dev lan0
        add_address 192.0.2.101 24
        has_gid 192.0.2.100 1 || fail 'the second guest took the GID with it'
    fi
    lab-barrier
    serve cm rping -s -V -C 10 -a 192.0.2.100
    connect rping_client 192.0.2.100 -I 192.0.2.101
    remove_address 192.0.2.$((99 + GUEST)) 24
}

check change-under-traffic change_under_traffic
check clash clash
