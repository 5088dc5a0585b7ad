"""Reads the results of a plan's steps from a worker, which is dropped if they are not what was asked for."""

from pinfold.daemon.workers.client import drop_worker_of
from pinfold.protocols.endings import Exit
from pinfold.protocols.worker.interface import CHUNK_BYTES, Process
from pinfold.protocols.worker.link import BadMessage
from pinfold.protocols.worker.replies import StepLines
from pinfold.protocols.worker.specs import Output
from pinfold.protocols.worker.steps import Plan, StepResult


class PlanReader:
    """The worker holds every result to the end, so a new daemon can read them all again."""

    def __init__(self, process: Process, plan: Plan) -> None:
        self._process = process
        self._lines = StepLines(plan.steps, plan.head_bytes, plan.kept_bytes)
        self._offset = 0

    async def read(self, gather_seconds: float) -> tuple[list[StepResult], Exit | None]:
        """Wait for more output, and return the results that it completes. By the exit, each step has had one."""
        chunk = await self._process.read(Output.STDOUT, self._offset, CHUNK_BYTES, 0, gather_seconds)
        self._offset += len(chunk.data)
        try:
            return self._lines.take(chunk), chunk.exit
        except BadMessage as fault:
            raise drop_worker_of(self._process, str(fault)) from None
