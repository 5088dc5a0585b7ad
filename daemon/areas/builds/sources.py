"""Code shared by the runs that fetch a repository. Only their sandboxes ever see a credential."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from pydantic import ValidationError

from pinfold.daemon.areas.builds import ca_bundle, credentials
from pinfold.daemon.areas.builds.credentials import Access, Credential
from pinfold.daemon.areas.builds.guests import WORK, run_guest
from pinfold.daemon.areas.builds.specs import SourceSpec
from pinfold.daemon.config.builds import BuildSettings
from pinfold.daemon.config.egress import EgressSettings
from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import Blob, Driver, RunRecord
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.disk import DiskSpace, Intake
from pinfold.daemon.services.events import EventLog
from pinfold.daemon.services.outbound import Outbound
from pinfold.daemon.services.tenants import Tenants
from pinfold.daemon.workers.streams import download
from pinfold.protocols.api.runs import Failure
from pinfold.protocols.builds.transcript import Transcript
from pinfold.protocols.endings import Exit
from pinfold.protocols.limits import Kind
from pinfold.protocols.worker.errors import BadFiles, NoSuchFile
from pinfold.protocols.worker.interface import Sandbox
from pinfold.protocols.worker.specs import File, FileContent, SandboxSpec, Scratch

S = TypeVar("S", bound=SourceSpec)

MAX_FAILURE_BYTES = 16 * 1024
_MOUNTS = (Scratch(WORK), Scratch("/tmp", mode=0o1777))
_AUTHORITIES = "ca_bundle.pem"


def _git_environment(secrets: Sequence[Credential]) -> dict[str, str]:
    settings = [
        ("protocol.allow", "never"),
        ("protocol.http.allow", "always"),
        ("protocol.https.allow", "always"),
        ("core.hooksPath", "/dev/null"),
    ]
    for secret in secrets:
        plain = secret.repository.removesuffix(".git")
        for url in (plain, f"{plain}.git"):
            # git would send the header on to wherever a redirect led.
            settings += [(f"http.{url}.followRedirects", "false")]
            # An empty value first, or a binding for a path above this one would add a second header.
            settings += [
                (f"http.{url}.extraHeader", v) for v in ("", f"Authorization: Basic {secret.encoded}")
            ]
    env = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_TERMINAL_PROMPT": "0", "GIT_CONFIG_COUNT": str(len(settings))}
    env["GIT_SSL_CAINFO"] = f"{WORK}/{_AUTHORITIES}"
    for number, (key, value) in enumerate(settings):
        env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return env


async def failure_reason(box: Sandbox) -> Failure | None:
    try:
        return Failure.model_validate_json(await box.read_file(WORK, "failure.json", MAX_FAILURE_BYTES))
    except (NoSuchFile, BadFiles, ValidationError):
        return None


class SourceDriver(Driver[S]):
    kind = Kind.BUILD

    def __init__(
        self,
        blobs: Blobs,
        disk: DiskSpace,
        tenants: Tenants,
        events: EventLog,
        outbound: Outbound,
        settings: Callable[[], BuildSettings],
        egress: Callable[[], EgressSettings],
    ) -> None:
        self._blobs = blobs
        self._disk = disk
        self._tenants = tenants
        self._events = events
        self._outbound = outbound
        self._settings = settings
        self._egress = egress

    @classmethod
    def needs_trust(cls, spec: S) -> bool:
        return spec.url is not None and spec.private

    def sandbox(self, run: RunRecord, spec: S) -> SandboxSpec:
        return SandboxSpec(run.tenant, run.runner, run.shape, _MOUNTS)

    async def _fetch(
        self, attempt: Attempt, box: Sandbox, program: str, spec: S, order: Mapping[str, Any]
    ) -> tuple[Exit, Transcript]:
        """Run `guest/PROGRAM.py`. Without a `url`, it has no credential and no egress."""
        settings, url, access = self._settings(), spec.url, Access(spec.url)
        if url:
            await box.put([File(WORK, _AUTHORITIES, await ca_bundle.bundle(self._outbound, settings))])
        if url and spec.private:
            access = await credentials.access(
                self._outbound, settings, attempt.tenant, url, submodules=order["submodules"]
            )
        secrets = access.credentials
        order = {**order, "url": access.url, "spellings": access.spellings, "unusable": access.unusable}
        order |= {"commit": spec.commit, "max_mb": settings.max_source_mb}
        transcript = Transcript({text: "[redacted]" for s in secrets for text in (s.encoded, s.token)})
        env, timeout = _git_environment(secrets), settings.fetch_timeout_seconds
        reachable = self._egress().build if url else ()
        exit = await run_guest(
            attempt, box, self._events, program, order, env, timeout, transcript, reachable
        )
        return exit, transcript

    async def _stage(self, attempt: Attempt, box: Sandbox, name: str) -> Blob:
        """Stage a file that the guest left as a blob, if the tenant has room for it."""
        room = await self._tenants.read_storage_left(attempt.tenant)
        try:
            async with download(box, WORK, FileContent(name), max(0, room)) as chunks:
                return await self._blobs.stage_stream(Intake(self._disk, attempt.tenant).pass_on(chunks))
        except BadFiles:
            raise self._tenants.storage_full() from None
