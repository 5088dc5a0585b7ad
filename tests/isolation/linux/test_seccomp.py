"""crun gets the filter compiled and runc gets it as a document. They must be the same filter."""

import base64
import ctypes
import struct

import pytest

from pinfold.isolation.linux import seccomp
from pinfold.protocols.worker.specs import SecurityProfile

ALLOW, ERRNO = 0x7FFF0000, 0x00050000
LOAD, AND, JUMP, RETURN = 0x20, 0x54, 0x05, 0x06
TESTS = {0x15: int.__eq__, 0x25: int.__gt__, 0x35: int.__ge__}
LIBRARY = ctypes.CDLL("libseccomp.so.2")
#: Address families, netlink protocols, and a flag of clone.
ARGUMENTS = [(0, 0, 0), (2, 0, 0), (16, 0, 0), (16, 0, 9), (40, 0, 0), (0x10000000, 0, 0)]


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


def by_document(document, numbers, number, arguments):
    for entry, named in zip(document["syscalls"], numbers, strict=True):
        tests = entry.get("args", ())
        if number in named and all(arguments[t["index"]] & t["value"] == t["valueTwo"] for t in tests):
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
