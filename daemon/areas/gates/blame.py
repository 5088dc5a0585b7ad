"""Tells the host's troubles from the entry's, which alone may reach a transcript.

StorageUnavailable makes the attempt `lost`: it is tried again, and then the gate could not run.
"""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pinfold.daemon.engine.drivers import StorageUnavailable
from pinfold.isolation.files.space import DiskFloor
from pinfold.isolation.files.trees import BadTree
from pinfold.protocols.endings import Ending, Exit

_HOSTS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


@contextmanager
def writing() -> Iterator[None]:
    """Lets a BadTree through only if the tree is at fault."""
    try:
        yield
    except (BadTree, OSError) as fault:
        cause = fault if isinstance(fault, OSError) else fault.__context__
        if isinstance(cause, OSError) and cause.errno in _HOSTS:
            raise StorageUnavailable(cause.strerror) from None
        raise


def check_ending(exit: Exit, floor: DiskFloor, scratch_dir: Path) -> None:
    """Raises if the guest was stopped at the host's floor of free disk, or failed below it."""
    stopped = exit.ending is Ending.OUT_OF_DISK and "the host" in (exit.detail or "")
    failed = exit.ending is Ending.EXITED and exit.exit_code != 0
    if stopped or (failed and floor.reached(scratch_dir)):
        raise StorageUnavailable("less than sandbox.min_free_mb is free")
