"""The operations of the file tool, which runs inside a sandbox, and the records that pass to and from it.

Its arguments are an operation, a path, and for some one more. A record is a fixed number of fields, each ended by
a NUL. It exits with 0, or with an errno, and then stderr has the path at fault. Its stdin and stdout are one socket,
which `Sandbox.stdio` gives.

    read PATH           gives the file's bytes
    write PATH          takes the bytes, makes missing folders, and gives an entry
    stat PATH           gives an entry; so do `mkdir PATH`, `remove PATH` and `move PATH TO`
    list PATH DEPTH     gives an entry for all that is beneath the folder
    pack PATH           gives the folder's entry, then all beneath it, each regular file's followed by its bytes
    unpack PATH         takes `unpack_record`s, each regular file's followed by its bytes, and gives an entry
    watch PATH DEPTH    gives an inotify mask and a path for each change, and first the mask 0
    connect / PORT      gives a NUL once it is connected, and then joins its stdin and stdout to that port
"""

import os
from collections.abc import Sequence
from typing import NamedTuple, Self

ENTRY_FIELDS, CHANGE_FIELDS = 9, 2
#: These operations store nothing, so they run even on a full disk.
HARMLESS = frozenset({"read", "stat", "list", "pack", "remove"})


class Entry(NamedTuple):
    mode: int
    #: For a link, the mode of its target. 0 if the link is broken.
    followed_mode: int
    size: int
    seconds: int
    nanoseconds: int
    owner: str
    group: str
    #: The path, with surrogate escapes for bytes that are not UTF-8.
    path: str
    target: str

    @classmethod
    def parse(cls, fields: Sequence[bytes]) -> Self:
        return cls._make([*map(int, fields[:5]), *map(os.fsdecode, fields[5:])])


def unpack_record(mode: int, size: int, seconds: int, path: str, target: str) -> bytes:
    """Encode one entry for `unpack`. A regular file with a `target` is a hard link to that target."""
    return b"%d\0%d\0%d\0%s\0%s\0" % (mode, size, seconds, os.fsencode(path), os.fsencode(target))
