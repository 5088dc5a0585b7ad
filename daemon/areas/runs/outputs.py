"""A run's log, evidence and streams as replies. None is given while the run is sealed."""

import tarfile
from contextlib import suppress
from pathlib import PurePosixPath

from quart import Response

from pinfold.daemon.engine.output import read_log
from pinfold.daemon.http import streams
from pinfold.daemon.http.call import Call
from pinfold.daemon.services.blobs import Blobs
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.api.steps import MAX_STREAM_MB
from pinfold.protocols.problems import Problem, not_found
from pinfold.protocols.worker.steps import stream_name
from pinfold.store import runs
from pinfold.store.runs import RunRecord


async def _unsealed(call: Call, run_id: str) -> RunRecord:
    run = await call.read(lambda db: runs.get(db, call.tenant, run_id, spec=False))
    if run.withheld:
        raise Problem(
            403, "sealed", "This stage read sealed inputs. Its output is withheld until label release."
        )
    return run


async def log(call: Call, run_id: str) -> Response:
    await _unsealed(call, run_id)
    return streams.plain_text(await call.read(lambda db: read_log(db, call.tenant, run_id)))


async def evidence(call: Call, blobs: Blobs, run_id: str, path: str) -> Response:
    report = (await _unsealed(call, run_id)).report
    for file in report.evidence if report else ():
        if file.path == path:
            blob = await blobs.get(call.tenant, file.content_hash)
            return streams.download_blob(blobs, blob, PurePosixPath(path).name)
    raise not_found("evidence", path)


async def step_stream(
    call: Call, blobs: Blobs, run_id: str, index: str, name: str, *, of_interactor: bool = False
) -> Response:
    if (report := (await _unsealed(call, run_id)).report) is None:
        raise Problem(409, "not_finished", "A step's streams come with the run's outcome. Wait for that.")
    step = next((step for number, step in enumerate(report.steps) if str(number) == index), None)
    if (program := step.interactor if step and of_interactor else step) is None:
        raise not_found("interactor of step" if step else "step", index)
    if name not in ("stdout", "stderr"):
        raise not_found("stream", name)
    stream = program.stdout if name == "stdout" else program.stderr
    member = stream_name(int(index), name, of_interactor=of_interactor)
    if not stream.truncated:
        return streams.download(stream.head(), member)
    if not (stream.kept and report.streams):
        detail = f"A run keeps {MAX_STREAM_MB} MB of streams, and earlier steps took them. Use several runs."
        raise Problem(410, "stream_not_kept", detail)
    archive = await blobs.get(call.tenant, report.streams)

    def find() -> int:
        """The archive is as its worker sent it."""
        with suppress(tarfile.TarError), blobs.open(archive) as file, tarfile.TarFile(fileobj=file) as tar:
            for entry in tar:
                if entry.name == member and entry.offset_data + stream.size_bytes <= archive.size:
                    return entry.offset_data
        raise Problem(410, "stream_not_kept", "The run's worker did not send this stream. Run it again.")

    start = await in_thread(find)
    response = streams.download(blobs.chunks(archive, start, stream.size_bytes), member)
    response.content_length = stream.size_bytes
    return response
