"""A run's log and evidence as replies. Neither is given while the run is sealed."""

from pathlib import PurePosixPath

from quart import Response

from pinfold.daemon.engine.output import read_log
from pinfold.daemon.http import streams
from pinfold.daemon.http.call import Call
from pinfold.daemon.services.blobs import Blobs
from pinfold.protocols.problems import Problem, not_found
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
