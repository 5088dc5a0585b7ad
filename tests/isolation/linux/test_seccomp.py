"""crun gets the filter compiled and runc gets it as a document. They must be the same filter."""

import base64
import ctypes
import errno
import json
import struct
from pathlib import Path

import pytest

from pinfold.isolation.linux import seccomp
from pinfold.protocols.worker.specs import SecurityProfile

ALLOW, ERRNO = 0x7FFF0000, 0x00050000
LOAD, AND, JUMP, RETURN = 0x20, 0x54, 0x05, 0x06
TESTS = {0x15: int.__eq__, 0x25: int.__gt__, 0x35: int.__ge__}
LIBRARY = ctypes.CDLL("libseccomp.so.2")
#: Address families, netlink protocols, a flag of clone, and a pointer.
ARGUMENTS = [(0, 0, 1 << 32), (0, 0, 0), (2, 0, 0), (16, 0, 0), (16, 0, 9), (40, 0, 0), (0x10000000, 0, 0)]


def by_program(program, number, arguments):
    call = struct.pack("iIQ3Q24x", number, LIBRARY.seccomp_arch_native() & 0xFFFFFFFF, 0, *arguments)
    place = value = 0
    while True:
        code, if_true, if_false, constant = struct.unpack_from("HBBI", program, 8 * place)
        place += 1
        if code == RETURN:
            return constant
        if code == LOAD:
            (value,) = struct.unpack_from("I", call, constant)
        elif code == AND:
            value &= constant
        elif code == JUMP:
            place += constant
        else:
            place += if_true if TESTS[code](value, constant) else if_false


def holds(test, arguments):
    value = arguments[test["index"]]
    return (
        value != test["value"] if test["op"] == "SCMP_CMP_NE" else value & test["value"] == test["valueTwo"]
    )


def by_document(document, numbers, number, arguments):
    for entry, named in zip(document["syscalls"], numbers, strict=True):
        tests = entry.get("args", ())
        if number in named and all(holds(test, arguments) for test in tests):
            return ERRNO | entry["errnoRet"] if "errnoRet" in entry else ALLOW
    return ERRNO | document["defaultErrnoRet"]


@pytest.mark.parametrize("profile", SecurityProfile)
def test_the_compiled_filter_answers_every_call_as_the_document_does(profile):
    program, document = base64.b64decode(seccomp.compiled(profile)), seccomp.document(profile)
    numbers = [
        {LIBRARY.seccomp_syscall_resolve_name(name.encode()) for name in entry["names"]}
        for entry in document["syscalls"]
    ]
    for number in range(600):
        for arguments in ARGUMENTS:
            expected = by_document(document, numbers, number, arguments)
            assert by_program(program, number, arguments) == expected, (number, arguments)


def answer(profile, name, *arguments):
    """The error that the call gets, or None if it is allowed."""
    number = LIBRARY.seccomp_syscall_resolve_name(name.encode())
    arguments = (*arguments, 0, 0, 0)[:3]
    found = by_program(base64.b64decode(seccomp.compiled(profile)), number, arguments)
    return None if found == ALLOW else found ^ ERRNO


@pytest.mark.parametrize("profile", SecurityProfile)
def test_a_refused_socket_reads_as_one_that_the_kernel_lacks(profile):
    for family in range(46):
        expected = None if family in (1, 2, 10, 16) else errno.EAFNOSUPPORT
        assert answer(profile, "socket", family) == expected, family
    assert {answer(profile, "socket", 16, 3, protocol) for protocol in range(1, 32)} == {
        errno.EPROTONOSUPPORT
    }
    assert all(answer(profile, "socket", 16, 3, 1 << bit) for bit in range(32))


def test_a_call_that_is_refused_for_its_arguments_does_not_read_as_missing():
    strict = SecurityProfile.STRICT
    assert [answer(strict, "ioctl", 0, kind << 8 | 40) for kind in range(256)] == [
        errno.ENOTTY if kind == ord("X") else None for kind in range(256)
    ]
    assert [answer(strict, "prlimit64", pid) for pid in (0, 1, 2, 3, 257)] == [None, errno.EPERM, *[None] * 3]
    assert answer(strict, "clone", 0x3D0F00) is None
    for flags in (0x20000, 0x10000000, 0x10020000, 0x7E020000):
        assert answer(strict, "clone", flags | 17) == errno.EPERM


#: Podman calls these missing. Docker forbids them, as Pinfold does.
FORBIDDEN = {"add_key", "io_uring_setup", "request_key"}
#: Later profiles forbid these. They are so new that every program copes with a kernel that lacks them.
NEW = {"cachestat", "futex_requeue", "futex_wait", "futex_wake", "map_shadow_stack", "quotactl_fd"}


@pytest.mark.parametrize("profile", SecurityProfile)
def test_a_call_that_podman_refuses_too_gets_the_same_error(profile):
    podman = json.loads(Path("/usr/share/containers/seccomp.json").read_text())
    named = {name for entry in podman["syscalls"] for name in entry["names"]}
    ours = {name for entry in seccomp.document(profile)["syscalls"] for name in entry["names"]}
    expected = dict.fromkeys(ours - named, podman["defaultErrnoRet"])
    for entry in podman["syscalls"]:
        if "errnoRet" in entry and not entry.get("args"):
            expected |= dict.fromkeys(entry["names"], entry["errnoRet"])
    native = [name for name in expected if LIBRARY.seccomp_syscall_resolve_name(name.encode()) >= 0]
    assert len(native) > 30
    assert {name for name in native if answer(profile, name) not in (None, expected[name])} <= FORBIDDEN | NEW
