//! seccomp: the system calls that the daemon may make. Any other fails with ENOSYS, which
//! libraries take as a reason to try an older one.

use std::collections::BTreeMap;

use libc::{c_int, c_long};
use seccompiler::SeccompCmpArgLen::Dword;
use seccompiler::SeccompCmpOp::MaskedEq;
use seccompiler::{BpfProgram, SeccompAction, SeccompCondition, SeccompFilter, SeccompRule};

use super::Needs;

const ALWAYS: &[c_long] = &[
    // Descriptors that are open already, or that a VMM passes.
    libc::SYS_read,
    libc::SYS_pread64,
    libc::SYS_readv,
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_close,
    libc::SYS_fstat,
    libc::SYS_newfstatat,
    libc::SYS_statx,
    libc::SYS_fstatfs,
    libc::SYS_lseek,
    // Connections to the sockets that listen already.
    libc::SYS_accept4,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_getsockname,
    libc::SYS_getsockopt,
    libc::SYS_setsockopt,
    libc::SYS_shutdown,
    // Waiting and waking.
    libc::SYS_epoll_create1,
    libc::SYS_epoll_ctl,
    libc::SYS_epoll_pwait,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_epoll_wait,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_poll,
    libc::SYS_ppoll,
    libc::SYS_eventfd2,
    libc::SYS_futex,
    libc::SYS_sched_yield,
    libc::SYS_getcpu,
    libc::SYS_clock_gettime,
    libc::SYS_clock_nanosleep,
    libc::SYS_restart_syscall,
    // The allocator.
    libc::SYS_brk,
    libc::SYS_madvise,
    libc::SYS_mremap,
    libc::SYS_munmap,
    // Which pages of a guest exist, and whether the kernel would say.
    libc::SYS_mincore,
    libc::SYS_geteuid,
    // The start and end of threads, and hash tables' keys.
    libc::SYS_rseq,
    libc::SYS_set_robust_list,
    libc::SYS_sched_getaffinity,
    libc::SYS_getrandom,
    libc::SYS_getpid,
    libc::SYS_gettid,
    libc::SYS_exit,
    libc::SYS_exit_group,
    // Signals.
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_sigaltstack,
];

const TO_REMOVE_SOCKETS: &[c_long] = &[
    #[cfg(target_arch = "x86_64")]
    libc::SYS_unlink,
    libc::SYS_unlinkat,
];

const FOR_PEERS: &[c_long] = &[libc::SYS_bind, libc::SYS_connect, libc::SYS_getpeername];

/// For providers that find a neighbour's MAC address themselves.
const FOR_VERBS: &[c_long] = &[
    libc::SYS_bind,
    libc::SYS_connect,
    libc::SYS_getpeername,
    libc::SYS_getdents64,
    libc::SYS_pselect6,
    libc::SYS_timerfd_create,
    libc::SYS_timerfd_settime,
];

/// An ioctl's family is in its second byte.
const IOCTL_FAMILY: c_int = 0xff00;
const RDMA_IOCTLS: c_int = 0x1b00;

fn is(argument: u8, value: c_int) -> SeccompCondition {
    masked(argument, !0, value)
}

/// Holds if the bits of `mask` in one argument of a call equal `value`.
fn masked(argument: u8, mask: c_int, value: c_int) -> SeccompCondition {
    let [mask, value] = [mask, value].map(|bits| bits.cast_unsigned().into());
    SeccompCondition::new(argument, Dword, MaskedEq(mask), value).expect("the argument exists")
}

/// Calls that are allowed with some arguments only. One that is listed again has alternatives.
fn conditional(needs: &Needs, has_landlock: bool) -> Vec<(c_long, Vec<SeccompCondition>)> {
    let (process, this_thread) = (std::process::id().cast_signed(), 0);
    let no_code = || vec![masked(2, libc::PROT_EXEC, 0)];
    let thread = masked(0, libc::CLONE_THREAD, libc::CLONE_THREAD);
    let mut calls = vec![
        (libc::SYS_mmap, no_code()),
        (libc::SYS_mprotect, no_code()),
        (libc::SYS_clone, vec![thread]),
        (libc::SYS_prctl, vec![is(0, libc::PR_SET_NAME)]),
        (libc::SYS_sched_setaffinity, vec![is(0, this_thread)]),
        (libc::SYS_sched_getattr, vec![is(0, this_thread)]),
        (libc::SYS_sched_setattr, vec![is(0, this_thread)]),
        // The daemon reads its limits to stay within them, and to name the one that it has met.
        (libc::SYS_prlimit64, vec![is(0, this_thread)]),
        (libc::SYS_kill, vec![is(0, process)]),
        (libc::SYS_tgkill, vec![is(0, process)]),
        (libc::SYS_ioctl, vec![is(1, libc::FIONBIO as c_int)]),
    ];
    let commands = [
        libc::F_DUPFD_CLOEXEC,
        libc::F_GETFD,
        libc::F_SETFD,
        libc::F_GETFL,
        libc::F_SETFL,
    ];
    calls.extend(commands.map(|command| (libc::SYS_fcntl, vec![is(1, command)])));
    if needs.peers {
        let flags = libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        let tcp = |family| {
            vec![
                is(0, family),
                masked(1, !flags, libc::SOCK_STREAM),
                masked(2, !libc::IPPROTO_TCP, 0),
            ]
        };
        calls.extend([libc::AF_INET, libc::AF_INET6].map(|family| (libc::SYS_socket, tcp(family))));
    }
    if needs.verbs {
        let changes = libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC;
        let netlink = |protocol| vec![is(0, libc::AF_NETLINK), is(2, protocol)];
        calls.extend([
            (libc::SYS_ioctl, vec![masked(1, IOCTL_FAMILY, RDMA_IOCTLS)]),
            (libc::SYS_ioctl, vec![is(1, libc::SIOCGIFINDEX as c_int)]),
            (libc::SYS_openat, vec![masked(2, changes, libc::O_RDONLY)]),
            (libc::SYS_socket, vec![is(0, libc::AF_INET)]),
            (libc::SYS_socket, vec![is(0, libc::AF_INET6)]),
            (libc::SYS_socket, netlink(libc::NETLINK_ROUTE)),
            (libc::SYS_socket, netlink(libc::NETLINK_RDMA)),
        ]);
        // Only Landlock keeps this to the host's RDMA devices.
        if needs.later_devices && has_landlock {
            calls.push((libc::SYS_openat, vec![masked(2, changes, libc::O_RDWR)]));
        }
    }
    calls
}

pub(super) fn restrict(needs: &Needs, has_landlock: bool) -> anyhow::Result<()> {
    let groups = [
        (ALWAYS, true),
        (TO_REMOVE_SOCKETS, !needs.socket_folders.is_empty()),
        (FOR_PEERS, needs.peers),
        (FOR_VERBS, needs.verbs),
        (&[libc::SYS_memfd_create], needs.handover),
    ];
    let needed = groups.into_iter().filter(|&(_, needed)| needed);
    let mut rules: BTreeMap<_, _> = needed
        .flat_map(|(calls, _)| calls.iter().map(|&call| (call, Vec::new())))
        .collect();
    for (call, conditions) in conditional(needs, has_landlock) {
        let alternatives = rules.entry(call).or_default();
        alternatives.push(SeccompRule::new(conditions)?);
    }
    let refusal = SeccompAction::Errno(libc::ENOSYS as u32);
    let architecture = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(rules, refusal, SeccompAction::Allow, architecture)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}
