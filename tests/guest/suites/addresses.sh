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

has_clash() { lab-status | jq --exit-status --arg ip "$1" 'any(.clashes[]; .address == $ip)' >/dev/null; }

clash() {
    mark_log
    on_server add_address 192.0.2.100 24
    lab-barrier
    on_client add_address 192.0.2.100 24
    await logged 'guest2.*192\.0\.2\.100.*guest1'
    await has_clash 192.0.2.100
    lab-barrier
    if is_client; then
        ip address delete 192.0.2.100/24 dev lan0
        add_address 192.0.2.101 24
    fi
    await not has_clash 192.0.2.100
    serve cm rping -s -V -C 10 -a 192.0.2.100
    connect rping_client 192.0.2.100 -I 192.0.2.101
    remove_address 192.0.2.$((99 + GUEST)) 24
}

vlan() {
    needs_own_driver 'the stock driver takes no VLAN from a completion'
    ip link add link lan0 name lan0.7 up type vlan id 7
    ip address add "203.0.113.$GUEST/24" dev lan0.7
    await has_gid "203.0.113.$GUEST"
    lab-barrier
    rping_to 203.0.113.1
    serve cm prints 'return status 0' udaddy -C 20 -b 203.0.113.1
    connect prints 'return status 0' udaddy -C 20 -s 203.0.113.1
    rping_to "$SERVER"
    ip link delete lan0.7
}

port_is() { busybox grep -q "$1" /sys/class/infiniband/*/ports/1/state; }

# An operator fences the server by taking its NIC down, under writes in both directions.
link_down() {
    needs_own_driver 'the stock driver does not tell the device that its NIC is down'
    start_traffic
    if is_server; then
        ip link set lan0 down
        await port_is DOWN
        before=$(device_bytes)
        busybox sleep 2
        [ "$(device_bytes)" = "$before" ] || fail 'data moved through a port that is down'
        ip link set lan0 up
        await port_is ACTIVE
    fi
    lab-barrier
    # Their QPs are patient enough to carry on.
    await_traffic
    stop_traffic
}

check change-under-traffic change_under_traffic
check clash clash
check vlan vlan
check link-down link_down
