"""The first run of a build: from a commit or an upload to a context."""

from pinfold.daemon.areas.builds.guests import WORK
from pinfold.daemon.areas.builds.sources import MAX_FAILURE_BYTES, SourceDriver, failure_reason
from pinfold.daemon.areas.builds.specs import BuildFailure, BuildSpec, Fetched
from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import Report, StorageUnavailable
from pinfold.protocols.api.runs import Failure
from pinfold.protocols.builds.dockerfile import MAX_DOCKERFILE_BYTES
from pinfold.protocols.endings import Ending
from pinfold.protocols.problems import Problem
from pinfold.protocols.worker.errors import BadFiles
from pinfold.protocols.worker.interface import Sandbox
from pinfold.protocols.worker.specs import File


class FetchDriver(SourceDriver[BuildSpec]):
    name = "build-fetch"
    spec = BuildSpec

    async def run(self, attempt: Attempt, box: Sandbox, spec: BuildSpec) -> Report:
        if spec.folder:
            await box.put([File(WORK, "source.tar", await attempt.source(spec.folder))])
        order = spec.recipe.model_dump(include={"context", "dockerfile", "submodules"})
        exit, transcript = await self._fetch(attempt, box, "fetch", spec, order)
        if exit.ending is Ending.EXITED and exit.exit_code == 0:
            try:
                return Report(exit, data=(await self._collect(attempt, box)).model_dump())
            except BadFiles:
                detail = f"The Dockerfile is over {MAX_DOCKERFILE_BYTES} bytes. Move its data to other files."
                failure: Failure | None = Failure(code="invalid_dockerfile", detail=detail)
            except StorageUnavailable:
                raise
            except Problem as problem:
                failure = Failure(code=problem.code, detail=problem.detail)
        elif exit.ending is Ending.OUT_OF_DISK:
            detail = "The source does not fit the build's disk. Leave large files out, or use a larger shape."
            failure = Failure(code="source_too_large", detail=detail)
        else:
            failure = await failure_reason(box)
        return Report(exit, data=BuildFailure(failure=failure, output=transcript.output).model_dump())

    async def _collect(self, attempt: Attempt, box: Sandbox) -> Fetched:
        buildah = (await box.read_file(WORK, "buildah-version", MAX_FAILURE_BYTES)).decode(errors="replace")
        dockerfile = await self._blobs.stage_bytes(
            await box.read_file(WORK, "Dockerfile", MAX_DOCKERFILE_BYTES)
        )
        context = await self._stage(attempt, box, "context.tar")
        attempt.keep("Dockerfile", dockerfile)
        attempt.keep("context.tar", context)
        return Fetched(dockerfile=dockerfile.digest, context=context.digest, filtered=True, buildah=buildah)
