# shellcheck shell=sh
# Two guests have one address, and RDMA goes where a third one's Ethernet goes.

SHARED=192.0.2.100

is_third() { [ "$GUEST" = 3 ]; }

# As process $server.
start_server() {
    rping -s -V -C 10 -a $SHARED &
    server=$!
    await cm_listens
}

# The first guest takes the address, and the third connects to it there.
third_reaches_first() {
    if is_server; then
        add_address $SHARED 24
        start_server
    fi
    lab-barrier
    if is_third; then rping_client $SHARED; elif is_server; then wait "$server"; fi
    lab-barrier
}

# The first guest hangs, and the second takes over.
floating_address() {
    third_reaches_first
    if is_client; then
        add_address $SHARED 24
        start_server
    fi
    lab-barrier
    if is_third; then
        lab-pause 1
        ip neighbour flush dev lan0
        (busybox ping -c 1 -W 30 $SHARED && rping_client $SHARED) || failed=yes
        lab-resume 1
        [ -z "${failed-}" ] || fail 'the address did not follow'
    elif is_client; then
        wait "$server"
    fi
    lab-barrier
    is_third || remove_address $SHARED 24
    ip neighbour flush dev lan0
}

first_is_rebooting() { not has_gid $SHARED 1; }

# The second guest lies in wait. It answers no ARP request, as under a host's anti-spoofing rules.
rebooted_holder() {
    if [ "$BOOT" = 1 ]; then
        on_server add_address $SHARED 24
        lab-barrier
        if is_client; then
            echo 8 >/proc/sys/net/ipv4/conf/lan0/arp_ignore
            add_address $SHARED 24
            start_server
            received=$(lab-counter messages_received)
        elif is_third; then
            busybox ping -c 1 -W 30 $SHARED
            mac=$(ip -json neighbour show $SHARED | jq --raw-output '.[0].lladdr')
            ip neighbour replace $SHARED dev lan0 lladdr "$mac" nud permanent
        fi
        lab-barrier
        on_server lab-reboot
    fi
    if is_third; then
        await first_is_rebooting
        dropped=$(lab-counter dropped_datagrams)
        rping -c -C 1 -a $SHARED &
        await counter_reaches dropped_datagrams $((dropped + 1))
        kill -KILL $!
    fi
    lab-barrier
    third_reaches_first
    if is_client; then
        [ "$(lab-counter messages_received)" = "$received" ] || fail 'the wrong guest got messages'
    fi
}

check floating-address floating_address
check reboot rebooted_holder
