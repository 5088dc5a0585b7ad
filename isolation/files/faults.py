"""Tells a fault of the files, which a guest or a user made, from a fault of the host."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from pinfold.isolation.files.safe_paths import UnsafePath
from pinfold.isolation.files.trees import BadTree
from pinfold.protocols.worker.errors import BadFiles, HostDiskFull, HostFault, HostUnavailable, NoSuchFile

_FULL = (errno.ENOSPC, errno.EDQUOT)
#: What no file, image or guest causes, but only the state of the host.
HOST_ERRORS = (*_FULL, errno.EIO, errno.EROFS, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)


def host_fault(error: OSError) -> HostFault:
    """Convert an OSError to a HostFault, whose message has none of the host's paths."""
    kind = (
        HostDiskFull if error.errno in _FULL else HostUnavailable if error.errno in HOST_ERRORS else HostFault
    )
    return kind(error.strerror or "an unknown error")


def blame_host(error: BaseException) -> BaseException:
    """Convert a shortage, which can strike any line of code, to HostUnavailable. Return any other error as it is."""
    if isinstance(error, OSError) and error.errno in HOST_ERRORS:
        return host_fault(error)
    if isinstance(error, MemoryError) or (type(error), str(error)) == (
        RuntimeError,
        "can't start new thread",
    ):
        return HostUnavailable("it has no memory or thread left")
    return error


@contextmanager
def file_faults() -> Iterator[None]:
    try:
        yield
    except (BadTree, UnsafePath) as fault:
        if isinstance(cause := fault.__cause__, OSError) and cause.errno in HOST_ERRORS:
            raise host_fault(cause) from fault
        raise BadFiles(str(fault)) from fault
    except FileNotFoundError as error:
        raise NoSuchFile("There is no such file or folder.") from error
    except OSError as error:
        raise host_fault(error) from error
