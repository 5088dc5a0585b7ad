"""Reads a gate's two tars without unpacking them. The functions that are not async block."""

import io
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, TypeVar

import trio

from pinfold.daemon.engine.drivers import Blob
from pinfold.daemon.services.blobs import Blobs
from pinfold.isolation.files import trees
from pinfold.isolation.sharing.turns import in_bulk_thread
from pinfold.protocols.gate.packages import PACKAGE_FILES, Package, Uninstallable, package_to_install
from pinfold.protocols.gate.rounds import CHECKS_FOLDER, Check, harness_digest, select_checks
from pinfold.protocols.keyed import ByKey
from pinfold.protocols.limits import MB
from pinfold.protocols.problems import invalid
from pinfold.protocols.sharing import current_tenant

T = TypeVar("T")

#: The size of the runner's `/work`.
MAX_ENTRY_BYTES = 1024 * MB
#: The checks and the base's package files together. They are held in memory to be hashed in order.
MAX_BASE_BYTES = 256 * MB
MAX_PACKAGE_FILE_BYTES = 32 * MB

#: Each reader may hold a whole base in memory. A tenant has at most one reader.
_readers = trio.CapacityLimiter(2)
_reading = ByKey[str, trio.Lock](trio.Lock)


@dataclass(frozen=True, slots=True)
class Plan:
    harness_digest: str
    checks: list[Check]
    #: The entry's package and then the base's, each keyed by the name that messages use for it.
    packages: dict[str, Package | None]
    #: Why the packages cannot be installed.
    refusal: str | None = None


def _package_file(name: str, size: int, content: trees.Source) -> bytes:
    if size > MAX_PACKAGE_FILE_BYTES:
        raise trees.BadTree(f"{name} is over {MAX_PACKAGE_FILE_BYTES:,} bytes; trim it.")
    return content.read(size)


def entry_package_files(archive: IO[bytes]) -> dict[str, bytes]:
    """Read the entry's package files. A link is never followed: as in git, its content is its target's path."""
    files = {}
    for member, content in trees.members(archive, trees.TreeLimits(MAX_ENTRY_BYTES)):
        name = "/".join(trees.parts(member.name))
        if name in PACKAGE_FILES and member.isreg():
            files[name] = _package_file(name, member.size, content)
        elif name in PACKAGE_FILES and member.issym():
            files[name] = member.linkname.encode(errors="replace")
    return files


def base_members(archive: IO[bytes]) -> Iterator[tuple[str, int, trees.Source]]:
    """Each file's repository path, size and content."""
    for member, content in trees.members(archive, trees.TreeLimits(MAX_BASE_BYTES)):
        name = "/".join(trees.parts(member.name))
        if member.isdir():
            continue
        if not member.isreg() or name.encode(errors="replace").decode() != name:
            raise trees.BadTree(f"{name[:200]!r} must be a regular file that is named in UTF-8.")
        yield name, member.size, content


def _base_files(archive: IO[bytes]) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """The checks and the package files, each by repository path."""
    checks, packages = {}, {}
    for name, size, content in base_members(archive):
        if name in PACKAGE_FILES:
            packages[name] = _package_file(name, size, content)
        elif name.startswith(f"{CHECKS_FOLDER}/"):
            checks[name] = content.read(size)
    return checks, packages


def _plan(blobs: Blobs, entry: Blob, base: Blob, current: int) -> Plan:
    def read(field: str, blob: Blob, reader: Callable[[IO[bytes]], T]) -> T:
        try:
            with blobs.open(blob) as tar:
                return reader(tar)
        except trees.BadTree as fault:
            raise invalid(field, str(fault), "bad_tree") from None

    files, tools = read("base_tar", base, _base_files)
    if not files:
        raise invalid("base_tar", f"has no checks under {CHECKS_FOLDER}; commit them first", "no_checks")
    digest, checks = harness_digest(files), select_checks(files, current)
    given = {
        "the entry's dependencies": read("entry_tar", entry, entry_package_files),
        "the base's tools": tools,
    }
    packages = {}
    for whose, package_files in given.items():
        try:
            packages[whose] = package_to_install(package_files)
        except Uninstallable as fault:
            return Plan(digest, checks, {}, f"{whose}: {fault}")
    return Plan(digest, checks, packages)


async def read_plan(blobs: Blobs, entry: Blob, base: Blob, current: int) -> Plan:
    """What a gate of round `current` has to do. Raises Problem for a tar that cannot be used."""
    async with _reading[current_tenant.get()], _readers:
        return await in_bulk_thread(_plan, blobs, entry, base, current)


def _pack_checks(blobs: Blobs, base: Blob) -> bytes:
    with blobs.open(base) as archive, io.BytesIO() as packed:
        with tarfile.open(fileobj=packed, mode="w") as tar:
            for path, content in _base_files(archive)[0].items():
                member = tarfile.TarInfo(path.removeprefix(f"{CHECKS_FOLDER}/"))
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
        return packed.getvalue()


async def checks_tar(blobs: Blobs, base: Blob) -> Blob:
    """A tar of what the harness digest covers, and no more: the checks' names and bytes, without their modes."""
    async with _reading[current_tenant.get()], _readers:
        return await blobs.stage_bytes(await in_bulk_thread(_pack_checks, blobs, base))
