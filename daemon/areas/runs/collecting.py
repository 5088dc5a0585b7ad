"""Keeps the files that a command's `outputs` match as its evidence.

A file that cannot be kept does not affect others.
"""

from collections.abc import Sequence

from pinfold.daemon.areas.runs.specs import WORKSPACE
from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.services.blobs import INLINE_BYTES, Blob, Blobs
from pinfold.daemon.workers.streams import download
from pinfold.protocols.api.runs import Evidence, MissingOutput
from pinfold.protocols.limits import MB
from pinfold.protocols.model import check_path
from pinfold.protocols.worker.facts import FileInfo, FileKind
from pinfold.protocols.worker.interface import Sandbox
from pinfold.protocols.worker.specs import FileContent

#: The limits for one run.
MAX_FILES, MAX_MB = 1000, 256


async def collect(
    attempt: Attempt, box: Sandbox, blobs: Blobs, patterns: Sequence[str]
) -> tuple[tuple[Evidence, ...], tuple[MissingOutput, ...]]:
    """Collect the outputs once the guest is dead. Earlier patterns have the first claim on the room."""
    kept: list[Evidence] = []
    missing: list[MissingOutput] = []
    seen: set[bytes] = set()
    room = MAX_MB * MB
    for pattern in dict.fromkeys(patterns):
        if not (found := await box.find_files(WORKSPACE, [pattern], MAX_FILES + 1)):
            missing.append(MissingOutput(path=pattern, code="not_found", detail="No file matches it."))
        for file in (file for file in found if file.path not in seen):
            if len(seen) == MAX_FILES:
                detail = f"A run keeps at most {MAX_FILES} files. Pack them in one."
                missing.append(MissingOutput(path=pattern, code="too_many", detail=detail))
                break
            seen.add(file.path)
            path = file.path.decode(errors="replace")
            if fault := _fault(file, room):
                missing.append(MissingOutput(path=path[:1024], code=fault[0], detail=fault[1]))
            else:
                kept.append(attempt.keep(path, await _stage(box, blobs, path, file.size)))
                room -= file.size
    return tuple(kept), tuple(missing)


def _fault(file: FileInfo, room: int) -> tuple[str, str] | None:
    try:
        check_path(file.path.decode())
    except ValueError as error:
        reason = "must be UTF-8" if isinstance(error, UnicodeError) else error
        return "bad_name", f"Its path {reason}."
    if file.kind is not FileKind.FILE:
        return "not_a_file", "It is a link or a special file. Only regular files are kept."
    if file.size > room:
        return "too_large", f"It has {file.size:,} bytes, and {room:,} were left of a run's {MAX_MB} MB."
    return None


async def _stage(box: Sandbox, blobs: Blobs, path: str, size: int) -> Blob:
    if size <= INLINE_BYTES:
        return await blobs.stage_bytes(await box.read_file(WORKSPACE, path, size))
    async with download(box, WORKSPACE, FileContent(path), size) as chunks:
        return await blobs.stage_stream(chunks)
