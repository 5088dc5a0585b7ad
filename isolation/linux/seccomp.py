"""The system calls that a guest may make.

Programs decide by the error whether to go on, so a refusal reads as it would under Podman, or on a kernel that
lacks the feature. A call that is not named here fails with ENOSYS, so that libraries fall back.
"""

import base64
import ctypes
import errno
import os
import socket
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from pinfold.isolation.linux import syscalls
from pinfold.protocols.worker.specs import SecurityProfile

# Names that a processor lacks are skipped. Calls that need a capability are left to the kernel's own check.
_FILES = """
access chdir chmod chown close close_range copy_file_range creat dup dup2 dup3 faccessat faccessat2 fadvise64
fchdir fchmod fchmodat fchmodat2 fchown fchownat fcntl fdatasync fgetxattr flistxattr flock fremovexattr
fsetxattr fstat fstatfs fsync ftruncate futimesat getcwd getdents getdents64 getxattr inotify_add_watch
inotify_init inotify_init1 inotify_rm_watch lchown lgetxattr link linkat listxattr llistxattr lremovexattr
lseek lsetxattr lstat mkdir mkdirat mknod mknodat newfstatat open openat openat2 pipe pipe2 pread64 preadv
preadv2 pwrite64 pwritev pwritev2 read readahead readlink readlinkat readv removexattr rename renameat
renameat2 rmdir setxattr stat statfs statx symlink symlinkat sync sync_file_range syncfs tee truncate
umask unlink unlinkat utime utimensat utimes write writev
"""
_MEMORY = """
brk get_mempolicy madvise membarrier memfd_create mincore mlock mlock2 mlockall mmap mprotect mremap msync
munlock munlockall munmap pkey_alloc pkey_free pkey_mprotect
"""
_PROCESSES = """
arch_prctl capget capset execve execveat exit exit_group fork get_robust_list getcpu getegid geteuid getgid
getgroups getpgid getpgrp getpid getppid getpriority getrandom getresgid getresuid getrlimit getrusage getsid
gettid getuid ioprio_get landlock_add_rule landlock_create_ruleset landlock_restrict_self pidfd_open prctl
process_vm_readv process_vm_writev ptrace riscv_flush_icache rseq sched_get_priority_max
sched_get_priority_min sched_getaffinity sched_getattr sched_getparam sched_getscheduler sched_rr_get_interval
sched_setaffinity sched_setattr sched_setparam sched_setscheduler sched_yield seccomp set_robust_list
set_tid_address setfsgid setfsuid setgid setgroups setpgid setpriority setregid setresgid setresuid setreuid
setrlimit setsid setuid sysinfo times uname vfork wait4 waitid
"""
_SIGNALS_AND_TIME = """
alarm clock_getres clock_gettime clock_nanosleep getitimer gettimeofday kill nanosleep pause pidfd_send_signal
restart_syscall rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo rt_sigreturn rt_sigsuspend
rt_sigtimedwait rt_tgsigqueueinfo setitimer sigaltstack signalfd signalfd4 tgkill time timer_create
timer_delete timer_getoverrun timer_gettime timer_settime timerfd_create timerfd_gettime timerfd_settime tkill
"""
_COMMUNICATION = """
accept accept4 bind connect epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd
eventfd2 futex futex_waitv getpeername getsockname getsockopt listen mq_getsetattr mq_notify mq_open
mq_timedreceive mq_timedsend mq_unlink msgctl msgget msgrcv msgsnd poll ppoll pselect6 recvfrom recvmmsg
recvmsg select semctl semget semop semtimedop sendmmsg sendmsg sendto setsockopt shmat shmctl shmdt shmget
shutdown
"""
#: What a build may do besides, and only inside namespaces of its own: it lacks CAP_SYS_ADMIN over ours.
_NAMESPACES = """
chroot fsconfig fsmount fsopen fspick mount mount_setattr move_mount open_tree pivot_root setdomainname
sethostname setns umount2 unshare
"""
#: Programs know these as forbidden rather than missing, and say so.
_FORBIDDEN = """
acct add_key adjtimex bpf clock_adjtime clock_settime delete_module fanotify_init fanotify_mark finit_module
init_module io_pgetevents io_uring_setup ioperm iopl ioprio_set kcmp kexec_file_load kexec_load keyctl
lookup_dcookie migrate_pages move_pages nfsservctl open_by_handle_at perf_event_open pidfd_getfd
process_madvise query_module quotactl reboot request_key settimeofday swapoff swapon sysfs syslog
uselib userfaultfd ustat vhangup vmsplice
"""

_NEW_NAMESPACES = sum(value for name, value in vars(syscalls).items() if name.startswith("CLONE_NEW"))
_FAMILIES = (int(socket.AF_UNIX), int(socket.AF_INET), int(socket.AF_INET6))
_NETLINK = int(socket.AF_NETLINK)
#: Every address family that Linux has fits in these bits, and so does every netlink protocol.
_FAMILY_BITS, _NETLINK_PROTOCOL_BITS = 0x3F, 0x1F
#: The default, a 32-bit `uname`, no address randomisation (debuggers and sanitisers), and the query.
_PERSONALITIES = (0, 0x0008, 0x0040000, 0xFFFFFFFF)
_PID_BITS = (1 << 22) - 1
_ALL_BITS = (1 << 32) - 1


@dataclass(frozen=True, slots=True)
class Rule:
    names: tuple[str, ...]
    #: Fail with this. None allows the call.
    error: int | None = None
    #: (argument, mask, value): the rule holds only if each `argument & mask == value`.
    when: tuple[tuple[int, int, int], ...] = ()
    #: The rule holds only if this argument is not 0.
    nonzero: int | None = None

    def comparisons(self) -> list[tuple[int, str, int, int]]:
        tests = [(index, "SCMP_CMP_MASKED_EQ", mask, value) for index, mask, value in self.when]
        return tests if self.nonzero is None else [*tests, (self.nonzero, "SCMP_CMP_NE", 0, 0)]


def _other_than(argument: int, mask: int, *values: int) -> list[tuple[int, int, int]]:
    """Return disjoint tests that match all but `values`. A filter can test masked bits only for equality."""
    tests, seen = [], 0
    for bit in (1 << shift for shift in reversed(range(mask.bit_length())) if mask >> shift & 1):
        seen |= bit
        taken = {value & seen for value in values}
        tests += [(argument, seen, start ^ bit) for start in sorted(taken) if start ^ bit not in taken]
    return tests


def _refuse_one(name: str, error: int, argument: int, mask: int, value: int) -> Iterator[Rule]:
    yield Rule((name,), error, ((argument, mask, value),))
    for test in _other_than(argument, mask, value):
        yield Rule((name,), when=(test,))


def _socket_rules() -> Iterator[Rule]:
    for family in _FAMILIES:
        yield Rule(("socket", "socketpair"), when=((0, _ALL_BITS, family),))
    for test in _other_than(0, _FAMILY_BITS, *_FAMILIES, _NETLINK):
        yield Rule(("socket", "socketpair"), errno.EAFNOSUPPORT, (test,))
    # getaddrinfo and Node's os.networkInterfaces list addresses this way.
    netlink = (0, _ALL_BITS, _NETLINK)
    yield Rule(("socket",), when=(netlink, (2, _ALL_BITS, socket.NETLINK_ROUTE)))
    # useradd, su and PAM go on without an audit socket only if the kernel seems to have none.
    for test in _other_than(2, _NETLINK_PROTOCOL_BITS, socket.NETLINK_ROUTE):
        yield Rule(("socket",), errno.EPROTONOSUPPORT, (netlink, test))


def _rules(profile: SecurityProfile) -> Iterator[Rule]:
    yield Rule(tuple((_FILES + _MEMORY + _PROCESSES + _SIGNALS_AND_TIME + _COMMUNICATION).split()))
    yield Rule(tuple(_FORBIDDEN.split()), errno.EPERM)
    # Either would take any amount of disk between two looks of the watch. The ioctls of type 'X' include
    # FS_IOC_RESVSP, which is fallocate by another name.
    yield Rule(("fallocate",), errno.EOPNOTSUPP)
    yield from _refuse_one("ioctl", errno.ENOTTY, 1, 0xFF00, ord("X") << 8)
    # A guest that lowered the init's limits could make its own ending look like the machinery's fault.
    yield from _refuse_one("prlimit64", errno.EPERM, 0, _PID_BITS, 1)
    # These wait on a socket with a pipe's lock held, and the worker would hang on its end of that pipe. With an
    # offset, sendfile reads only files. Programs take EINVAL to mean that they must read and write instead.
    yield Rule(("splice",), errno.EINVAL)
    yield Rule(("sendfile",), errno.EINVAL, ((2, (1 << 64) - 1, 0),))
    yield Rule(("sendfile",), nonzero=2)
    for personality in _PERSONALITIES:
        yield Rule(("personality",), when=((0, _ALL_BITS, personality),))
    yield from _socket_rules()
    if profile is SecurityProfile.BUILD:
        yield Rule(("clone", "clone3", *_NAMESPACES.split()))
    else:
        # clone3 is left out because its flags are behind a pointer, where a filter cannot see them.
        yield Rule(("clone",), when=((0, _NEW_NAMESPACES, 0),))
        for test in _other_than(0, _NEW_NAMESPACES, 0):
            yield Rule(("clone",), errno.EPERM, (test,))
        yield Rule(tuple(_NAMESPACES.split()), errno.EPERM)


def document(profile: SecurityProfile) -> dict[str, Any]:
    """The filter as `linux.seccomp` of an OCI configuration. It admits the native architecture only."""
    entries = []
    for rule in _rules(profile):
        entry: dict[str, Any] = {"names": rule.names, "action": "SCMP_ACT_ALLOW"}
        if rule.error:
            entry |= {"action": "SCMP_ACT_ERRNO", "errnoRet": rule.error}
        if tests := rule.comparisons():
            entry["args"] = [dict(zip(("index", "op", "value", "valueTwo"), t, strict=True)) for t in tests]
        entries.append(entry)
    return {"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": errno.ENOSYS, "syscalls": entries}


_SCMP_ACT_ALLOW = 0x7FFF0000
_SCMP_ACT_ERRNO = 0x00050000
_OPERATORS = {"SCMP_CMP_NE": 1, "SCMP_CMP_MASKED_EQ": 7}
_SCMP_FLTATR_CTL_OPTIMIZE, _BINARY_TREE = 8, 2


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("arg", ctypes.c_uint),
        ("op", ctypes.c_int),
        ("datum_a", ctypes.c_uint64),
        ("datum_b", ctypes.c_uint64),
    )


@cache
def compiled(profile: SecurityProfile) -> str | None:
    """The same filter as base64 BPF, which spares crun compiling it for every sandbox.

    None where the runtime is linked statically and the host has no libseccomp.
    """
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        return None
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(_SCMP_ACT_ERRNO | errno.ENOSYS))
    try:
        # The kernel runs a new filter once for every call number, which is slow if it is one long list.
        library.seccomp_attr_set(context, _SCMP_FLTATR_CTL_OPTIMIZE, _BINARY_TREE)
        _add_rules(library, context, _rules(profile))
        with open(os.memfd_create("seccomp"), "rb") as file:
            _check(library.seccomp_export_bpf(context, file.fileno()))
            file.seek(0)
            return base64.b64encode(file.read()).decode()
    finally:
        library.seccomp_release(context)


def _add_rules(library: ctypes.CDLL, context: ctypes.c_void_p, rules: Iterable[Rule]) -> None:
    for rule in rules:
        action = _SCMP_ACT_ERRNO | rule.error if rule.error else _SCMP_ACT_ALLOW
        tests = [_Comparison(index, _OPERATORS[op], a, b) for index, op, a, b in rule.comparisons()]
        array = (_Comparison * len(tests))(*tests)
        for name in rule.names:
            number = library.seccomp_syscall_resolve_name(name.encode())
            if number >= 0:
                _check(library.seccomp_rule_add_array(context, action, number, len(tests), array))


def _check(result: int) -> None:
    if result < 0:
        raise OSError(-result, f"libseccomp: {os.strerror(-result)}")
