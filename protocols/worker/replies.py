"""The limits on a worker's answer to each call. The daemon drops a worker that breaks them."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec

from pinfold.protocols.endings import Exit
from pinfold.protocols.limits import MB
from pinfold.protocols.worker.facts import Chunk, FileInfo, Pieces, ProcessInfo, ProcessStatus, WorkerInfo
from pinfold.protocols.worker.interface import CHUNK_BYTES
from pinfold.protocols.worker.link import BadMessage, decode
from pinfold.protocols.worker.specs import Export, FileContent
from pinfold.protocols.worker.steps import STREAMS, Step, StepResult
from pinfold.protocols.worker.wire import MAX_MESSAGE_BYTES

#: The size limit of every answer, except a guest's file or a list of its files or processes.
USUAL_BYTES = 4 * MB
#: The bytes that an answer takes beside its value.
ENVELOPE_BYTES = 64
#: An archive or a patch may be this many times the limit on its files, and have this much more for its headers.
DOWNLOAD_FACTOR, HEADERS_BYTES = 4, 2048 * MB
#: The archive of a plan's streams has at most four files for each step, and the guest chooses none of their names.
STREAM_HEADERS_BYTES = 16 * MB
MAX_ERROR_CHARACTERS = 100_000
#: A worker cuts the detail of a step's result to this.
MAX_DETAIL_CHARACTERS = 2000
MAX_LOG_RECORDS, MAX_LOG_CHARACTERS = 50, 8000
#: The daemon does some work for each of these, so a worker must not be able to invent them without end.
MAX_SANDBOXES, MAX_REFUSALS = 16_384, 100
MAX_VCPU, MAX_MEMORY_MB = 2**16, 2**30
#: Leaves room to add up many in a 64-bit column.
MAX_USAGE = 2**52
MAX_NAME_CHARACTERS = 64

_A_STEP_RESULT = msgspec.json.Decoder(StepResult)


def max_bytes(method: str, arguments: Sequence[Any]) -> int:
    """Return the size limit of the whole message that answers this call."""
    if method == "read_file":
        return int(min(USUAL_BYTES + arguments[-1], MAX_MESSAGE_BYTES))
    return MAX_MESSAGE_BYTES if method in ("list_files", "find_files", "list_processes") else USUAL_BYTES


def max_download_bytes(folder: str, export: Export, max_bytes: int) -> int:
    """Return a download's size limit. For an archive or a patch, names and headers are allowed on top of the files."""
    if folder == STREAMS.path:
        return max_bytes + STREAM_HEADERS_BYTES
    return max_bytes if isinstance(export, FileContent) else DOWNLOAD_FACTOR * max_bytes + HEADERS_BYTES


def check(method: str, arguments: Sequence[Any], value: Any) -> None:
    """Raise BadMessage if an answer is too long or impossible. `value` already has the method's declared type."""
    if not (_is_within(method, arguments, value) and _is_possible(value)):
        raise BadMessage(f"an answer to `{method}` that is too long or cannot be true")
    if not _has_news(method, arguments, value):
        raise BadMessage(f"an answer to `{method}` with nothing new, where it was to wait")


def _has_news(method: str, arguments: Sequence[Any], value: Any) -> bool:
    """Whether a call that waits for news has some. Its caller asks again at once, so it would spin without."""
    match method:
        case "read":
            return bool(value.data or value.exit)
        case "follow":
            end = arguments[0]
            for piece in value.pieces:
                if not 0 < len(piece.data) <= piece.end - end:
                    return False
                end = piece.end
            return bool(value.pieces or value.exit)
        case "refused":
            return bool(value or not arguments[1])
    return True


def _is_within(method: str, arguments: Sequence[Any], value: Any) -> bool:
    match method:
        case "read":
            return bool(len(value.data) <= min(arguments[2], CHUNK_BYTES))
        case "receive":
            return len(value) <= CHUNK_BYTES
        case "read_file" | "list_files" | "find_files":
            return bool(len(value) <= arguments[-1])
        case "renew":
            return len(value) <= MAX_SANDBOXES
        case "refused":
            return not value or arguments[0] + len(value) <= MAX_REFUSALS
        case "logs":
            return len(value) <= MAX_LOG_RECORDS
    return True


def _is_possible(value: object) -> bool:
    match value:
        case Chunk(exit=exit) | Pieces(exit=exit) | ProcessInfo(exit=exit):
            return _is_possible(exit)
        case Exit() | StepResult():
            codes = (value.exit_code or 0, value.signal or 0)
            used = (value.usage.wall_ms, value.usage.cpu_ms, value.usage.peak_memory_bytes)
            return all(0 <= n < 256 for n in codes) and max(map(abs, used)) < MAX_USAGE
        case ProcessStatus():
            return math.isfinite(value.seconds_since_start) and not math.isnan(value.seconds_left)
        case WorkerInfo():
            fits = 0 < value.vcpu <= MAX_VCPU and 0 < value.memory_mb <= MAX_MEMORY_MB
            return fits and value.id.isprintable() and 0 < len(value.id) <= MAX_NAME_CHARACTERS
        case FileInfo():
            return value.size >= 0
        case [ProcessInfo() | FileInfo(), *_]:
            return all(map(_is_possible, value))
    return True


class StepLines:
    """Splits a plan's output into results, and holds each to what its step asked for."""

    def __init__(self, steps: Sequence[Step], head_bytes: int, kept_bytes: int) -> None:
        self._steps, self._head_bytes, self._room = steps, head_bytes, kept_bytes
        # For each of two programs: two heads in base64, a detail that is all escapes, and the other fields.
        self._max_line_bytes = 2 * (3 * head_bytes + 6 * MAX_DETAIL_CHARACTERS + 1000)
        self._line = bytearray()
        self._count = 0

    def take(self, chunk: Chunk) -> list[StepResult]:
        """Return the results that the chunk completes. Raises BadMessage."""
        results = []
        for piece in chunk.data.splitlines(keepends=True):
            self._line += piece
            if self._count == len(self._steps):
                raise BadMessage("more results than the plan has steps")
            if len(self._line) > self._max_line_bytes:
                raise BadMessage("a step's result that is too long")
            if piece.endswith(b"\n"):
                results.append(self._checked(decode(_A_STEP_RESULT, self._line), self._steps[self._count]))
                self._line, self._count = bytearray(), self._count + 1
        if chunk.exit and self._count < len(self._steps):
            raise BadMessage("fewer results than the plan has steps")
        return results

    def _checked(self, result: StepResult, step: Step) -> StepResult:
        programs = [result, result.interactor] if result.interactor else [result]
        streams = [stream for program in programs for stream in (program.stdout, program.stderr)]
        self._room -= sum(stream.size for stream in streams if stream.in_file)
        if not (
            self._room >= 0
            and all(len(stream.head) <= self._head_bytes for stream in streams)
            and all(len(stream.head) <= stream.size <= step.output_bytes for stream in streams)
            and all(
                len(each.detail or "") <= MAX_DETAIL_CHARACTERS and _is_possible(each) for each in programs
            )
            and (result.interactor is None or (step.interactor and result.interactor.interactor is None))
        ):
            raise BadMessage("a step's result that has more than was asked for, or cannot be true")
        return result
