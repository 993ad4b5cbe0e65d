# shellcheck shell=sh
# UCX, libfabric and Open MPI, each allowed no path but the device, whose counters confirm it.

# shellcheck source=tests/guest/mpi.sh
. "$(dirname "$0")/mpi.sh"

# Usage: ucx TRANSPORTS OPTION...
ucx() {
    UCX_NET_DEVICES=$(lab-driver device):1
    export UCX_NET_DEVICES UCX_TLS="$1" UCX_IB_GID_INDEX=1
    shift
    # Debian's ucx_perftest starts MPI, which has no part in this.
    export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self OMPI_MCA_osc=sm
    pair tcp '^Final:' ucx_perftest -P 0 -n 200 -w 10 "$@"
}

# Usage: libfabric PROVIDER ENDPOINT SIZE. With -c it checks the data.
libfabric() {
    pair tcp '^[0-9]+k? +200 +=200 ' fi_pingpong -p "$1" -e "$2" -S "$3" -I 200 -c
}

# rc_verbs sets up its connections over ud_verbs.
check ucx-rc-tag moves 13000000 ucx rc_verbs,ud_verbs -t tag_bw -s 65536
check ucx-rc-latency moves 25000 ucx rc_verbs,ud_verbs -t tag_lat -s 64
check ucx-rc-put moves 13000000 ucx rc_verbs,ud_verbs -t ucp_put_bw -s 65536
check ucx-ud-tag moves 13000000 ucx ud_verbs -t tag_bw -s 65536
check libfabric-msg moves 26000000 libfabric verbs msg 65536
check libfabric-rdm moves 26000000 libfabric 'verbs;ofi_rxm' rdm 65536
check libfabric-dgram moves 400000 libfabric verbs dgram 1024
check mpi-all-reduce moves 10000000 all_reduce
