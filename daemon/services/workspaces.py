"""A tar that fills a sandbox's `/workspace`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from pinfold.daemon.services.blobs import Blob, Blobs
from pinfold.isolation.files import trees
from pinfold.isolation.files.faults import file_faults
from pinfold.isolation.sharing.turns import in_bulk_thread, in_thread
from pinfold.protocols.acp.pins import WORKSPACE
from pinfold.protocols.limits import MB, Shape
from pinfold.protocols.problems import Problem, invalid
from pinfold.protocols.worker.errors import BadFiles, HostFault, OverQuota
from pinfold.protocols.worker.interface import Sandbox
from pinfold.protocols.worker.specs import GUEST_USER, Source
from pinfold.store.store import StorageUnavailable

T = TypeVar("T")


def max_bytes(shape: Shape) -> int:
    """Return the limit on the files that go into a workspace."""
    return shape.disk_mb * MB


@contextmanager
def as_problems() -> Iterator[None]:
    try:
        yield
    except BadFiles as fault:
        raise invalid("workspace", str(fault), "bad_workspace") from None
    except OverQuota as fault:
        raise Problem(413, "too_large", f"workspace: {fault}") from None
    except HostFault as fault:
        raise StorageUnavailable(fault) from fault


async def blocking(work: Callable[[], T], *, bulk: bool = False) -> T:
    with as_problems(), file_faults():
        return await (in_bulk_thread(work) if bulk else in_thread(work))


async def check_tar(blobs: Blobs, tar: Blob, shape: Shape) -> None:
    with blobs.open(tar) as archive:
        await blocking(lambda: trees.check(archive, max_bytes=max_bytes(shape)), bulk=True)


async def lay_tar(box: Sandbox, archive: Source, shape: Shape, folder: str = WORKSPACE) -> None:
    with as_problems():
        await box.unpack(folder, archive, GUEST_USER, max_bytes(shape))
