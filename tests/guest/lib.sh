# shellcheck shell=sh
# What the guest scripts share. Guest 1 is the server and guest 2 the client.

SERVER=192.0.2.1

fail() {
    echo "$*" >&2
    exit 1
}

skip() {
    echo "@skip $*"
    exit 77
}

# Usage: needs_own_driver REASON
needs_own_driver() { [ "$TRANSPORT" = vhost-user ] || skip "$1"; }

is_server() { [ "$GUEST" = 1 ]; }
is_client() { [ "$GUEST" = 2 ]; }

# Usage: on_server COMMAND...
on_server() { if is_server; then "$@"; fi; }
on_client() { if is_client; then "$@"; fi; }

# Usage: await COMMAND... Repeats COMMAND until it succeeds, for a minute or more.
await() {
    tries=0
    until "$@"; do
        tries=$((tries + 1))
        [ $tries -lt 600 ] || fail "gave up waiting for: $*"
        busybox sleep 0.1
    done
}

not() { ! "$@"; }

# Usage: prints PATTERN COMMAND... The command succeeds, and a line of its output matches.
prints() {
    pattern=$1
    shift
    output=$(busybox mktemp)
    # Debian 12's dash has no pipefail.
    { ("$@") 2>&1 || echo $? >"$output.failed"; } | busybox tee "$output"
    [ ! -e "$output.failed" ] || fail "exit status $(cat "$output.failed"): $*"
    busybox grep -Eq -e "$pattern" "$output" || fail "no line matches: $pattern"
}

tcp_listens() { busybox grep -q ':0000 0A ' /proc/net/tcp /proc/net/tcp6; }
# Only a process counts, since an earlier check may have left a server in the kernel.
cm_listens() { rdma resource show cm_id | busybox grep -q 'state LISTEN.* pid '; }

# Usage: serve tcp|cm COMMAND...
# Starts COMMAND in the server guest, as process $server. Returns, in all, once it listens.
serve() {
    listens=${1}_listens
    shift
    if is_server; then
        "$@" &
        server=$!
        await server_listens
    fi
    lab-barrier
}

server_listens() {
    "$listens" && return
    kill -0 "$server" 2>/dev/null || fail 'the server ended before it listened'
    return 1
}

# Usage: connect COMMAND... Runs COMMAND in the client guest, and waits for the server's end.
connect() {
    if is_server; then wait "$server"; else "$@"; fi
    lab-barrier
}

# Usage: pair tcp|cm PATTERN COMMAND...
# For a program that is a client when given an address. The client's output must match.
pair() {
    kind=$1 expected=$2
    shift 2
    serve "$kind" "$@"
    connect prints "$expected" "$@" $SERVER
}

# Usage: pingpong rc|ud|srq OPTION... With -c these report bad data, but still exit with 0.
pingpong() {
    program=ibv_$1_pingpong
    shift
    pair tcp '^200 iters in' without_bad_data "$program" --gid-idx 1 --iters 200 --chk "$@"
}

without_bad_data() {
    report=$("$@") || fail "$report"
    printf '%s\n' "$report"
    case $report in *'invalid data'*) fail 'the data arrived damaged' ;; esac
}

# Usage: perftest PROGRAM SIZE OPTION... The client must print a row for messages of SIZE.
perftest() {
    program=$1 row="^ *$2 +[0-9]+ "
    shift 2
    case " $* " in
    *' --rdma_cm '*) pair cm "$row" "$program" --CPU-freq "$@" ;;
    *) pair tcp "$row" "$program" --CPU-freq --gid-index 1 "$@" ;;
    esac
}

# Usage: rping_to ADDRESS. Ten rounds of send, read and write, with the data compared.
rping_to() {
    serve cm rping -s -V -C 10 -a "$1"
    connect rping_client "$1"
}

rping_client() { prints 'rdma-ping-9:' rping -c -v -V -C 10 -a "$@"; }

# Usage: add_address ADDRESS PREFIX_LENGTH. Returns once the daemon has the GID.
add_address() {
    busybox ip address add "$1/$2" dev lan0
    await has_gid "$1"
}

remove_address() {
    busybox ip address del "$1/$2" dev lan0
    await not has_gid "$1"
}

# Usage: has_gid ADDRESS [GUEST]
has_gid() {
    device_status=$(lab-status "${2:-$GUEST}") || fail 'the daemon gave no status'
    case $device_status in *[:\"]"$1"\"*) ;; *) return 1 ;; esac
}

# Starts RDMA writes both ways, as process $traffic, and returns once they flow. They
# outlast a silent peer by minutes.
start_traffic() {
    set -- ib_write_bw --CPU-freq --gid-index 1 --bidirectional --run_infinitely \
        --qp-timeout 23 --size 4096
    serve tcp "$@"
    if is_client; then "$@" $SERVER & fi
    traffic=$!
    await_traffic
    lab-barrier
}

# More messages than a send queue holds, so the program is both reaping and posting.
await_traffic() {
    await counter_reaches messages_sent $(($(lab-counter messages_sent) + 300))
}

stop_traffic() {
    lab-barrier
    kill_traffic
    lab-barrier
}

kill_traffic() {
    # It may have ended already, with its peer.
    kill -KILL "$traffic" 2>/dev/null || true
    wait "$traffic" || true
}

# Usage: counter_reaches NAME VALUE [GUEST]
counter_reaches() { [ "$(lab-counter "$1" "${3:-$GUEST}")" -ge "$2" ]; }

# Usage: moves BYTES COMMAND... At least BYTES enter or leave this guest's device meanwhile.
moves() {
    least=$1
    shift
    bytes_before=$(device_bytes)
    lab-barrier
    "$@"
    moved=$(($(device_bytes) - bytes_before))
    echo "the device moved $moved bytes"
    [ $moved -ge "$least" ] || fail "expected at least $least"
}

device_bytes() { echo $(($(lab-counter bytes_sent) + $(lab-counter bytes_received))); }

# Prints the wake-ups of this guest's device, and the messages that it sent, for one
# ib_write_bw. Only the client's figures mean anything.
count_wakeups() {
    wakeups=$(lab-counter wakeups) messages=$(lab-counter messages_sent)
    perftest ib_write_bw 65536 --iters 50000 --ib-dev "$(lab-driver device)" >&2
    echo $(($(lab-counter wakeups) - wakeups)) $(($(lab-counter messages_sent) - messages))
}

# Marks the end of the daemon's log; `logged` looks only at what comes later.
mark_log() { log_mark=$(lab-log | busybox wc -l); }
logged() { lab-log | busybox tail -n +$((log_mark + 1)) | busybox grep -E -e "$1"; }
