"""The first run of a build: from a commit or an upload to a context. The only one that sees a credential."""

from collections.abc import Callable, Sequence

from pydantic import ValidationError

from pinfold.daemon.areas.builds import ca_bundle, credentials
from pinfold.daemon.areas.builds.credentials import Access, Credential
from pinfold.daemon.areas.builds.guests import WORK, run_guest
from pinfold.daemon.areas.builds.specs import BuildFailure, BuildSpec, Fetched
from pinfold.daemon.config.builds import BuildSettings
from pinfold.daemon.config.egress import EgressSettings
from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import Driver, Report, RunRecord, StorageUnavailable
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.disk import DiskSpace, Intake
from pinfold.daemon.services.events import EventLog
from pinfold.daemon.services.outbound import Outbound
from pinfold.daemon.services.tenants import Tenants
from pinfold.daemon.workers.streams import download
from pinfold.protocols.api.runs import Failure
from pinfold.protocols.builds.dockerfile import MAX_DOCKERFILE_BYTES
from pinfold.protocols.builds.transcript import Transcript
from pinfold.protocols.endings import Ending
from pinfold.protocols.limits import Kind
from pinfold.protocols.problems import Problem
from pinfold.protocols.worker.errors import BadFiles, NoSuchFile
from pinfold.protocols.worker.interface import Sandbox
from pinfold.protocols.worker.specs import File, FileContent, SandboxSpec, Scratch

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


async def _failure_reason(box: Sandbox) -> Failure | None:
    try:
        return Failure.model_validate_json(await box.read_file(WORK, "failure.json", MAX_FAILURE_BYTES))
    except (NoSuchFile, BadFiles, ValidationError):
        return None


class FetchDriver(Driver[BuildSpec]):
    name = "build-fetch"
    kind = Kind.BUILD
    spec = BuildSpec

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

    def sandbox(self, run: RunRecord, spec: BuildSpec) -> SandboxSpec:
        return SandboxSpec(run.tenant, run.runner, run.shape, _MOUNTS)

    async def run(self, attempt: Attempt, box: Sandbox, spec: BuildSpec) -> Report:
        settings, access = self._settings(), Access(spec.url)
        if spec.folder:
            await box.put([File(WORK, "source.tar", await attempt.source(spec.folder))])
        elif spec.url:
            await box.put([File(WORK, _AUTHORITIES, await ca_bundle.bundle(self._outbound, settings))])
            access = await credentials.access(
                self._outbound, settings, attempt.tenant, spec.url, submodules=spec.recipe.submodules
            )
        secrets = access.credentials
        order = spec.recipe.model_dump(include={"context", "dockerfile", "submodules"})
        order |= {"url": access.url, "spellings": access.spellings, "unusable": access.unusable}
        order |= {"commit": spec.commit, "max_mb": settings.max_source_mb}
        transcript = Transcript({text: "[redacted]" for s in secrets for text in (s.encoded, s.token)})
        env, timeout = _git_environment(secrets), settings.fetch_timeout_seconds
        reachable = self._egress().build if spec.url else ()
        exit = await run_guest(
            attempt, box, self._events, "fetch", order, env, timeout, transcript, reachable
        )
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
            failure = await _failure_reason(box)
        return Report(exit, data=BuildFailure(failure=failure, output=transcript.output).model_dump())

    async def _collect(self, attempt: Attempt, box: Sandbox) -> Fetched:
        buildah = (await box.read_file(WORK, "buildah-version", MAX_FAILURE_BYTES)).decode(errors="replace")
        room = await self._tenants.read_storage_left(attempt.tenant)
        dockerfile = await self._blobs.stage_bytes(
            await box.read_file(WORK, "Dockerfile", MAX_DOCKERFILE_BYTES)
        )
        try:
            async with download(box, WORK, FileContent("context.tar"), max(0, room)) as chunks:
                context = await self._blobs.stage_stream(Intake(self._disk, attempt.tenant).pass_on(chunks))
        except BadFiles:
            raise self._tenants.storage_full() from None
        attempt.keep("Dockerfile", dockerfile)
        attempt.keep("context.tar", context)
        return Fetched(dockerfile=dockerfile.digest, context=context.digest, filtered=True, buildah=buildah)
