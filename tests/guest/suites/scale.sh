# shellcheck shell=sh
# Thousands of connections, parallel users of one completion channel each, and endless rebinding.

CONNECTIONS=3000
MIGRATIONS='1 2 3 4'
RAM_BYTES=8388608
# A round takes half a minute where both guests, the daemon and rxe share one emulated processor.
if [ -z "${CRAWLING-}" ]; then REBINDS=50; else REBINDS=2; fi

# How many of this guest's messages the other has not received.
unreceived() { echo $(($(lab-counter messages_sent) - $(lab-counter messages_received $((3 - GUEST))))); }
unreceived_are() { [ "$(unreceived)" = "$1" ]; }

connections() {
    unreceived_before=$(unreceived) dropped_before=$(lab-counter dropped_datagrams)
    serve cm prints 'return status 0' ucmatose -c $CONNECTIONS -C 2
    connect prints 'return status 0' ucmatose -c $CONNECTIONS -C 2 -s "$SERVER"
    # The connection manager repeats what is lost, so success alone would not show this.
    await unreceived_are "$unreceived_before"
    [ "$(lab-counter dropped_datagrams)" = "$dropped_before" ] || fail 'the device dropped datagrams'
}

# Usage: pattern NUMBER. Bytes that differ in every page of every VM.
pattern() { busybox seq "${1}0000000" "${1}9999999" | busybox head -c $RAM_BYTES; }

# Usage: small_vm NUMBER OPTION... A stopped VM whose RAM is a file, with its monitor on stdin.
small_vm() {
    ram=/tmp/ram$1
    shift
    qemu-system-x86_64 -nodefaults -display none -S -monitor stdio \
        -machine none,memory-backend=ram \
        -object "memory-backend-file,id=ram,size=$RAM_BYTES,mem-path=$ram,share=on" "$@"
}

# Usage: ask_until_migrated NUMBER. Feeds a monitor whose output goes to /tmp/monitorNUMBER.
ask_until_migrated() {
    until busybox grep -Eqi 'status:\s+(completed|failed)' "/tmp/monitor$1"; do
        echo 'info migrate'
        busybox sleep 2
    done
    echo quit
}

listeners_are() { [ "$(rdma resource show cm_id | busybox grep -c 'state LISTEN')" = "$1" ]; }

# Usage: receive_vm NUMBER. It asks nothing until told that all is sent: in a nested guest, the
# programs that polling starts take most of the processor.
receive_vm() {
    { read -r _ <"/tmp/sent$1" && ask_until_migrated "$1"; } |
        small_vm "$1" -incoming "rdma:192.0.2.2:500$1" >"/tmp/monitor$1" 2>&1
}

# Usage: send_vm NUMBER. The monitor reads on only once the migration has ended.
send_vm() {
    printf '%s\n' "migrate rdma:192.0.2.2:500$1" 'info migrate' quit |
        small_vm "$1" >"/tmp/monitor$1" 2>&1
}

# QEMU's own RDMA migration waits on separate send and receive CQs through one channel.
migrations() {
    sent_before=$(lab-counter bytes_sent 1)
    for vm in $MIGRATIONS; do
        if is_client; then
            busybox mkfifo "/tmp/sent$vm"
            receive_vm "$vm" &
        else
            pattern "$vm" >"/tmp/ram$vm"
        fi
    done
    on_client await listeners_are 4
    lab-barrier
    echo 'the receivers listen'
    for vm in $MIGRATIONS; do
        if is_server; then send_vm "$vm" & fi
    done
    on_server wait
    lab-barrier
    echo 'the senders have ended'
    for vm in $MIGRATIONS; do
        if is_client; then echo >"/tmp/sent$vm"; fi
    done
    wait
    for vm in $MIGRATIONS; do
        prints '[Ss]tatus:\s+completed' busybox tail -n 40 "/tmp/monitor$vm"
        pattern "$vm" | busybox cmp - "/tmp/ram$vm"
    done
    # Not the receiver's count: on the verbs backend it misses RDMA writes.
    counter_reaches bytes_sent $((sent_before + 4 * RAM_BYTES)) 1 || fail 'the device sent too little'
    lab-barrier
}

rebinding() {
    device=$(busybox readlink -f "/sys/class/infiniband/$(lab-driver device)/device")
    driver=$(busybox readlink -f "$device/driver")
    for _ in $(busybox seq $REBINDS); do
        start_traffic
        on_client echo "${device##*/}" >"$driver/unbind"
        stop_traffic
        on_client echo "${device##*/}" >"$driver/bind"
        await has_gid "192.0.2.$GUEST"
        lab-barrier
    done
    rping_to "$SERVER"
}

check connections moves $((400 * CONNECTIONS)) connections
check migrations migrations
check rebinding rebinding
