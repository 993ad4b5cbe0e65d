# shellcheck shell=sh
# An Open MPI job on both guests, over UCX, which is allowed no path but the device.

# Usage: all_reduce [FILE]. With FILE, it goes on until guest 1 has that.
all_reduce() {
    mpicc -Wall -Werror -o /tmp/all-reduce /share/mpi/all-reduce.c
    # The guests have no sshd, so mpirun's remote shell is a netcat on the lab's LAN.
    if is_client; then
        busybox nc -l -p 5000 -e sh &
        await tcp_listens
    fi
    lab-barrier
    on_server prints '^all-reduce: 2 ranks agree' mpirun --allow-run-as-root \
        --host guest1,guest2 --prtemca plm_ssh_agent /share/mpi/remote-shell \
        --mca pml ucx --mca btl self --mca pml_ucx_tls any --mca pml_ucx_devices any \
        -x UCX_TLS=rc_verbs,ud_verbs,self -x UCX_IB_GID_INDEX=1 /tmp/all-reduce "$@"
    lab-barrier
}
