"""A repository with its history, as a tar. It is fetched like a build's source, in a sandbox of its own."""

from dataclasses import replace

from pinfold.daemon.areas.builds.sources import SourceDriver, failure_reason
from pinfold.daemon.areas.builds.specs import CloneSpec
from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import Report
from pinfold.protocols.api.repositories import CLONE_FILE
from pinfold.protocols.endings import Ending
from pinfold.protocols.worker.interface import Sandbox


class CloneDriver(SourceDriver[CloneSpec]):
    name = "clone"
    spec = CloneSpec

    async def run(self, attempt: Attempt, box: Sandbox, spec: CloneSpec) -> Report:
        exit, _ = await self._fetch(attempt, box, "clone", spec, spec.model_dump())
        if exit.ending is Ending.EXITED and exit.exit_code == 0:
            tar = await self._stage(attempt, box, CLONE_FILE)
            return Report(exit, evidence=(attempt.keep(CLONE_FILE, tar),))
        if exit.ending in (Ending.OUT_OF_DISK, Ending.OUT_OF_MEMORY, Ending.TIMEOUT):
            return Report(replace(exit, detail=f"{exit.detail or ''} Ask for a smaller depth.".strip()))
        if exit.ending is Ending.EXITED and (failure := await failure_reason(box)):
            return Report(replace(exit, detail=failure.detail))
        return Report(exit)
