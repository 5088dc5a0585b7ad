"""One stretch of a kept sandbox as a run: from its files going in to its files being saved."""

import logging
import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import trio

from pinfold.daemon.areas.sandboxes import archives, processes
from pinfold.daemon.areas.sandboxes.live import LiveSandbox, LiveSandboxes
from pinfold.daemon.areas.sandboxes.specs import StretchSpec
from pinfold.daemon.config.egress import EgressSettings
from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import Driver, Report, RunRecord, StorageUnavailable
from pinfold.daemon.services.blobs import INLINE_BYTES, Blobs
from pinfold.daemon.services.secrets import Secrets
from pinfold.daemon.workers.streams import download
from pinfold.protocols.acp.pins import WORKSPACE
from pinfold.protocols.addresses import AllowList
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.limits import MB, Kind
from pinfold.protocols.people import working_for
from pinfold.protocols.worker.errors import HostFault
from pinfold.protocols.worker.interface import Process, Sandbox
from pinfold.protocols.worker.specs import DEV_MOUNTS, ROOT, Hold, Layer, SandboxSpec, SecurityProfile
from pinfold.protocols.worker.steps import STREAMS

log = logging.getLogger(__name__)

#: The pause between tries at saving files on a full disk.
RETRY_SECONDS = 5
#: The key in a report's data of the saved files' digest.
SAVED = "saved"
_NOT_PROXIED = dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1,localhost,::1")


class SandboxDriver(Driver[StretchSpec]):
    name = "sandbox"
    kind = Kind.SANDBOX
    spec = StretchSpec
    resumable = True
    keeps_files = True

    def __init__(
        self,
        blobs: Blobs,
        secrets: Secrets,
        live: LiveSandboxes,
        egress: Callable[[], EgressSettings],
        is_active: Callable[[str], Awaitable[bool]],
    ) -> None:
        self._blobs = blobs
        self._secrets = secrets
        self._live = live
        self._egress = egress
        self._is_active = is_active

    @classmethod
    def needs_trust(cls, spec: StretchSpec) -> bool:
        return bool(spec.kept.secrets)

    def sandbox(self, run: RunRecord, spec: StretchSpec) -> SandboxSpec:
        return SandboxSpec(
            *(run.tenant, run.runner, run.shape, (*DEV_MOUNTS, STREAMS), SecurityProfile.DEV),
            user=0,
            keep_files=True,
            low_weight=True,
            saved_root=spec.saved,
            login=spec.kept.user,
        )

    async def run(self, attempt: Attempt, box: Sandbox, spec: StretchSpec) -> Report:
        live = await self._reach(attempt, box, spec)
        if spec.kept.workspace and not spec.saved:
            with self._blobs.open(await attempt.blob(spec.kept.workspace)) as tar:
                await archives.unpack(live, WORKSPACE, None, tar, attempt.run.shape.disk_mb * MB)
        return await self._serve(attempt, live, await attempt.spawn(box, Hold()))

    async def resume(
        self,
        attempt: Attempt,
        box: Sandbox,
        spec: StretchSpec,
        process: Process,
        checkpoint: Mapping[str, Any],
    ) -> Report:
        live = await self._reach(attempt, box, spec)
        async with trio.open_nursery() as nursery:
            await processes.adopt(box, nursery)
            report = await self._serve(attempt, live, process)
            nursery.cancel_scope.cancel()
        return report

    async def salvage(self, attempt: Attempt, box: Sandbox, spec: StretchSpec, exit: Exit) -> Report:
        return Report(exit, data={SAVED: await self._save(attempt, box, spec.sandbox)})

    async def _reach(self, attempt: Attempt, box: Sandbox, spec: StretchSpec) -> LiveSandbox:
        kept, tenant = spec.kept, attempt.tenant
        hosts = self._egress().sandbox_for(tenant)
        if kept.egress is not None:
            hosts = tuple(filter(AllowList(hosts).includes, kept.egress))
        plain = (await box.allow_egress(hosts, 0) | _NOT_PROXIED if hosts else {}) | kept.env

        async def environment() -> dict[str, str]:
            with working_for(attempt.run.opened_by):  # Whoever calls, the secrets are the opener's.
                return plain | await self._secrets.variables(tenant, kept.secrets)

        return LiveSandbox(spec.sandbox, tenant, attempt.run.shape, box, environment)

    async def _serve(self, attempt: Attempt, live: LiveSandbox, hold: Process) -> Report:
        attempt.allow(math.inf)
        await hold.status()  # Accept calls only once the hold has surely been spawned.
        with self._live.serving(live):
            attempt.resumed.set()
            exit = await hold.wait()
        if exit.ending is Ending.CANCELLED:  # That is how a stretch is meant to end.
            exit = replace(exit, ending=Ending.EXITED, exit_code=0)
        return Report(exit, data={SAVED: await self._save(attempt, live.box, live.id)})

    async def _save(self, attempt: Attempt, box: Sandbox, sandbox_id: str) -> str | None:
        """Save the files. There is no other copy, so on a full disk this waits for room, or the sandbox's removal."""

        async def layer() -> AsyncGenerator[bytes, None]:
            async with download(box, ROOT.path, Layer(), attempt.run.shape.disk_mb * MB) as chunks:
                async for chunk in chunks:
                    attempt.allow(0)
                    yield chunk
            # A worker fetches only blobs that are files, and a tar may end in any number of zeros.
            yield bytes(INLINE_BYTES)

        while await self._is_active(sandbox_id):
            attempt.allow(0)
            try:
                async with aclosing(layer()) as chunks:
                    attempt.kept.append(blob := await self._blobs.stage_stream(chunks))
                return blob.digest
            except (StorageUnavailable, HostFault):
                log.warning(
                    "waiting for the disk, to save a sandbox", extra={"fields": {"run": attempt.run.id}}
                )
                await trio.sleep(RETRY_SECONDS)
        return None
