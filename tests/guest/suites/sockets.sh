# shellcheck shell=sh
# Sockets over RDMA: the kernel's RDS and SMC-R, and librdmacm's rsockets.

# Usage: echo_over rds|smc
echo_over() {
    [ -e /tmp/echo ] || gcc -Wall -Werror -o /tmp/echo /share/sockets/echo.c
    if is_server; then
        : >/tmp/echo.log
        /tmp/echo "$1" "$SERVER" >/tmp/echo.log &
        await busybox grep -q listening /tmp/echo.log
    fi
    lab-barrier
    on_client prints 'every byte came back' /tmp/echo "$1" "192.0.2.$GUEST" "$SERVER"
    if is_server; then wait $!; fi
    lab-barrier
}

rds() {
    modprobe rds_rdma
    moves 33000000 echo_over rds
}

# RoCE v2 takes version 2 of SMC-R, which both ends use only if they share a UEID.
smc() {
    modprobe smc
    gcc -Wall -Werror -o /tmp/add-ueid /share/sockets/add-ueid.c
    /tmp/add-ueid "$(genl ctrl get name SMC_GEN_NETLINK | busybox awk '$1 == "ID:" { print $2 }')"
    moves 33000000 echo_over smc
}

rstream_verified() {
    serve cm rstream -b "$SERVER" -T verify -S 65536 -C 10 -I 10
    connect prints '^custom +64k' rstream -s "$SERVER" -T verify -S 65536 -C 10 -I 10
}

check rds rds
check smc-r smc
check rstream moves 13000000 rstream_verified
