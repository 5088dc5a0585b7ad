"""What a dead checker left in `/output`: its result and its evidence. All of it is hostile."""

import os

from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import Blob, Report
from pinfold.daemon.services.blobs import INLINE_BYTES, Blobs
from pinfold.daemon.services.schemas import SchemaValidator
from pinfold.daemon.workers.streams import download
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.api.runs import Result, ResultKind, Verdict
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.limits import MB
from pinfold.protocols.model import check_filename
from pinfold.protocols.schemas import Unusable
from pinfold.protocols.text import Unreadable, parse_json
from pinfold.protocols.tfp import verdicts
from pinfold.protocols.tfp.manifest import Check
from pinfold.protocols.worker.errors import BadFiles, NoSuchFile
from pinfold.protocols.worker.facts import FileInfo, FileKind
from pinfold.protocols.worker.interface import CHUNK_BYTES, Sandbox
from pinfold.protocols.worker.specs import (
    FileContent,
)

OUTPUT = "/output"
RESULT = "result.json"
EVIDENCE = "evidence"
SUMMARY = "summary.json"
MAX_EVIDENCE_ENTRIES = 1000
MAX_EVIDENCE_BYTES = 64 * MB
MAX_EVIDENCE_PATH_BYTES = 1024
MAX_SUMMARY_BYTES = 2 * MB


async def judge(
    attempt: Attempt, box: Sandbox, blobs: Blobs, schemas: SchemaValidator, check: Check, exit: Exit
) -> Report:
    if exit.ending in (Ending.LOST, Ending.CANCELLED):
        return Report(exit, verdicts.from_ending(exit))
    verdict = await _result(box, check.result_kind) if verdicts.ended_cleanly(exit) else None
    files: dict[str, Blob] = {}
    try:
        files = await _stage_evidence(box, blobs)
        fault = None
    except BadFiles as hostile:
        fault = f"The evidence cannot be kept: {hostile}."
    if verdict is not None and verdict.result is not Result.ERROR:
        if fault is None and check.evidence_schema is not None:
            fault = await _summary_fault(attempt, blobs, schemas, check, files.get(SUMMARY))
        if fault is not None:
            verdict = verdicts.error(fault)
    evidence = tuple(attempt.keep(path, blob) for path, blob in files.items())
    return Report(exit, verdict or verdicts.from_ending(exit), evidence)


async def _result(box: Sandbox, kind: ResultKind) -> Verdict:
    try:
        content = await box.read_file(OUTPUT, RESULT, verdicts.MAX_RESULT_BYTES)
    except NoSuchFile:
        return verdicts.error(f"The checker exited without writing {OUTPUT}/{RESULT}.")
    except BadFiles as hostile:
        return verdicts.error(f"The result cannot be read: {hostile}.")
    if len(content) <= INLINE_BYTES:
        return verdicts.from_result(content, kind)
    return await in_thread(verdicts.from_result, content, kind)


def _evidence_path(entry: FileInfo) -> str:
    """Return an evidence file's path. Raise BadFiles unless a URL, a JSON reply and a download can all carry it."""
    path = os.fsdecode(entry.path).removeprefix(f"{EVIDENCE}/")
    try:
        if len(path.encode()) > MAX_EVIDENCE_PATH_BYTES:
            raise ValueError(f"must be at most {MAX_EVIDENCE_PATH_BYTES} bytes with its folders")
        check_filename(path.rpartition("/")[2])
    except UnicodeEncodeError:
        raise BadFiles(f"the name {path[:200]!r} is not UTF-8") from None
    except ValueError as fault:
        raise BadFiles(f"the name {path[:200]!r} {fault}") from None
    return path


async def _stage_evidence(box: Sandbox, blobs: Blobs) -> dict[str, Blob]:
    try:
        entries = await box.list_files(OUTPUT, EVIDENCE, MAX_EVIDENCE_ENTRIES)
    except NoSuchFile:
        return {}
    sizes, total = {}, 0
    for entry in entries:
        path = _evidence_path(entry)
        if entry.kind is FileKind.OTHER:
            raise BadFiles(f"{path!r} is not a regular file")
        if entry.kind is FileKind.FILE:
            sizes[path], total = entry.size, total + entry.size
        if total > MAX_EVIDENCE_BYTES:
            raise BadFiles(f"it is larger than {MAX_EVIDENCE_BYTES} bytes")
    return {path: await _stage(box, blobs, f"{EVIDENCE}/{path}", size) for path, size in sizes.items()}


async def _stage(box: Sandbox, blobs: Blobs, path: str, size: int) -> Blob:
    if size <= CHUNK_BYTES:
        return await blobs.stage_bytes(await box.read_file(OUTPUT, path, size))
    async with download(box, OUTPUT, FileContent(path), size) as chunks:
        return await blobs.stage_stream(chunks)


async def _summary_fault(
    attempt: Attempt, blobs: Blobs, schemas: SchemaValidator, check: Check, summary: Blob | None
) -> str | None:
    name = f"{EVIDENCE}/{SUMMARY}"
    if summary is None:
        return f"The stage has an evidence_schema, but the checker did not write {OUTPUT}/{name}."
    if summary.size > MAX_SUMMARY_BYTES:
        return f"{name} is larger than {MAX_SUMMARY_BYTES} bytes."
    try:
        document = await in_thread(parse_json, await blobs.read(summary))
        violations = await schemas.violations(attempt.tenant, check.evidence_schema, document)
    except Unreadable as fault:
        return f"{name} {fault}."
    except Unusable as fault:
        return f"The evidence_schema {fault}."
    return f"{name} breaks the evidence_schema at {violations[0]}." if violations else None
