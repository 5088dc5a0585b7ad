"""Tells a fault of the files, which a guest or a user made, from a fault of the host."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from pinfold.isolation.files.safe_paths import UnsafePath
from pinfold.isolation.files.trees import BadTree
from pinfold.protocols.worker.errors import BadFiles, HostDiskFull, HostFault, NoSuchFile

_FULL = (errno.ENOSPC, errno.EDQUOT)
_HOSTS = (*_FULL, errno.EIO, errno.EROFS, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def host_fault(error: OSError) -> HostFault:
    """Its message has no path of the host's in it."""
    return (HostDiskFull if error.errno in _FULL else HostFault)(error.strerror or "an unknown error")


@contextmanager
def file_faults() -> Iterator[None]:
    try:
        yield
    except (BadTree, UnsafePath) as fault:
        if isinstance(cause := fault.__cause__, OSError) and cause.errno in _HOSTS:
            raise host_fault(cause) from fault
        raise BadFiles(str(fault)) from fault
    except FileNotFoundError as error:
        raise NoSuchFile("There is no such file or folder.") from error
    except OSError as error:
        raise host_fault(error) from error
