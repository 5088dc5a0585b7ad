"""What a dead checker left in `/output`: its result and its evidence. All of it is hostile."""

import os
from pathlib import Path

import trio

from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import Blob, Report
from pinfold.daemon.services.blobs import INLINE_BYTES, Blobs
from pinfold.daemon.services.schemas import SchemaValidator
from pinfold.isolation.files import safe_paths
from pinfold.isolation.files.safe_paths import UnsafePath
from pinfold.protocols.api.runs import Result, ResultKind, Verdict
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.limits import MB
from pinfold.protocols.model import check_filename
from pinfold.protocols.schemas import Unusable
from pinfold.protocols.text import Unreadable, parse_json
from pinfold.protocols.tfp import verdicts
from pinfold.protocols.tfp.manifest import Check

OUTPUT = "/output"
RESULT = "result.json"
EVIDENCE = "evidence"
SUMMARY = "summary.json"
MAX_EVIDENCE_ENTRIES = 1000
MAX_EVIDENCE_BYTES = 64 * MB
MAX_EVIDENCE_PATH_BYTES = 1024
MAX_SUMMARY_BYTES = 2 * MB


async def judge(
    attempt: Attempt, blobs: Blobs, schemas: SchemaValidator, check: Check, exit: Exit, output: Path
) -> Report:
    if exit.ending in (Ending.LOST, Ending.CANCELLED):
        return Report(exit, verdicts.from_ending(exit))
    verdict = await _result(output, check.result_kind) if verdicts.ended_cleanly(exit) else None
    files: dict[str, Blob] = {}
    try:
        # Most checkers leave none, and so need no thread.
        if os.path.lexists(output / EVIDENCE):
            files = await trio.to_thread.run_sync(_stage_evidence, output, blobs)
        fault = None
    except UnsafePath as hostile:
        fault = f"The evidence cannot be kept: {hostile}."
    if verdict is not None and verdict.result is not Result.ERROR:
        if fault is None and check.evidence_schema is not None:
            fault = await _summary_fault(attempt, blobs, schemas, check, files.get(SUMMARY))
        if fault is not None:
            verdict = verdicts.error(fault)
    evidence = tuple(attempt.keep(path, blob) for path, blob in files.items())
    return Report(exit, verdict or verdicts.from_ending(exit), evidence)


async def _result(output: Path, kind: ResultKind) -> Verdict:
    try:
        with safe_paths.open_file(output, RESULT, verdicts.MAX_RESULT_BYTES) as file:
            if os.fstat(file.fileno()).st_size <= INLINE_BYTES:
                return verdicts.from_result(file.read(), kind)
            return await trio.to_thread.run_sync(lambda: verdicts.from_result(file.read(), kind))
    except FileNotFoundError:
        return verdicts.error(f"The checker exited without writing {OUTPUT}/{RESULT}.")
    except UnsafePath as hostile:
        return verdicts.error(f"The result cannot be read: {hostile}.")


def _evidence_path(entry: safe_paths.Entry) -> str:
    """A name that a URL, a JSON reply and a download can all carry."""
    path = entry.path.removeprefix(f"{EVIDENCE}/")
    try:
        if len(path.encode()) > MAX_EVIDENCE_PATH_BYTES:
            raise ValueError(f"must be at most {MAX_EVIDENCE_PATH_BYTES} bytes with its folders")
        check_filename(path.rpartition("/")[2])
    except UnicodeEncodeError:
        raise UnsafePath(f"the name {path[:200]!r} is not UTF-8") from None
    except ValueError as fault:
        raise UnsafePath(f"the name {path[:200]!r} {fault}") from None
    return path


def _stage_evidence(output: Path, blobs: Blobs) -> dict[str, Blob]:
    found, size = {}, 0
    for entry in safe_paths.walk(output, EVIDENCE, MAX_EVIDENCE_ENTRIES):
        path = _evidence_path(entry)
        if entry.is_folder:
            continue
        if not entry.is_file:
            raise UnsafePath(f"{path!r} is not a regular file")
        if (size := size + entry.status.st_size) > MAX_EVIDENCE_BYTES:
            raise UnsafePath(f"it is larger than {MAX_EVIDENCE_BYTES} bytes")
        found[path] = entry.path
    staged = {}
    for path, source in found.items():
        with safe_paths.open_file(output, source) as file:
            staged[path] = blobs.folder.stage(file)
    return staged


async def _summary_fault(
    attempt: Attempt, blobs: Blobs, schemas: SchemaValidator, check: Check, summary: Blob | None
) -> str | None:
    name = f"{EVIDENCE}/{SUMMARY}"
    if summary is None:
        return f"The stage has an evidence_schema, but the checker did not write {OUTPUT}/{name}."
    if summary.size > MAX_SUMMARY_BYTES:
        return f"{name} is larger than {MAX_SUMMARY_BYTES} bytes."
    try:
        document = await trio.to_thread.run_sync(parse_json, await blobs.read(summary))
        violations = await schemas.violations(attempt.tenant, check.evidence_schema, document)
    except Unreadable as fault:
        return f"{name} {fault}."
    except Unusable as fault:
        return f"The evidence_schema {fault}."
    return f"{name} breaks the evidence_schema at {violations[0]}." if violations else None
