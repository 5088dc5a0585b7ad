"""`npm ci` in a sandbox of its own, which sees the package files and reaches only the registry."""

import subprocess
from collections.abc import Callable
from contextlib import suppress

import trio

from pinfold.daemon.areas.gates.check import BELOW_THE_FLOOR
from pinfold.daemon.areas.gates.dependencies import MODULES, cache_key
from pinfold.daemon.config.gates import GateSettings
from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import Driver, Report, RunRecord
from pinfold.daemon.engine.output import MAX_LOG_BYTES
from pinfold.daemon.services.outbound import Outbound
from pinfold.daemon.workers.streams import egress
from pinfold.protocols.endings import Ending
from pinfold.protocols.gate.packages import registry_endpoint
from pinfold.protocols.gate.transcript import ENTRY_USER
from pinfold.protocols.limits import Kind
from pinfold.protocols.model import Reply
from pinfold.protocols.problems import Problem
from pinfold.protocols.worker.errors import BadFiles, HostFault
from pinfold.protocols.worker.interface import Sandbox
from pinfold.protocols.worker.specs import File, ProcessSpec, SandboxSpec, Scratch

DISK_MB = 4096
SECONDS = 600
ASK_NPM_SECONDS = 60

_PROJECT, _AUTHORITIES = "/work", "authorities.pem"
_MOUNTS = (Scratch(_PROJECT), Scratch("/tmp", mode=0o1777))
_NPM = (
    *("npm", "ci", "--ignore-scripts", "--include=dev", "--replace-registry-host=always", "--loglevel=error"),
    *("--no-audit", "--no-fund", "--no-update-notifier", "--cache=/tmp/npm"),
    # npm would wait over a minute for a registry that is down, and the whole install is tried twice.
    *("--fetch-retries=1", "--fetch-retry-mintimeout=1000"),
)


class InstallSpec(Reply):
    key: str
    registry: str
    #: Digests, by file name.
    files: dict[str, str]


async def npm_default_registry() -> str:
    with suppress(OSError, ValueError, subprocess.CalledProcessError), trio.move_on_after(ASK_NPM_SECONDS):
        asked = await trio.run_process(["npm", "config", "get", "registry"], capture_stdout=True, cwd="/")
        registry_endpoint(url := asked.stdout.decode().strip())
        return url
    detail = "The host has no npm that names a usable registry. Ask the operator to set [gate] registry."
    raise Problem(503, "no_registry", detail)


class InstallDriver(Driver[InstallSpec]):
    """Runs the install. If it exited cleanly but installed nothing, the report's `data` says why."""

    name = "gate-install"
    kind = Kind.GATE
    spec = InstallSpec

    def __init__(self, outbound: Outbound, settings: Callable[[], GateSettings]) -> None:
        self._outbound = outbound
        self._settings = settings

    def sandbox(self, run: RunRecord, spec: InstallSpec) -> SandboxSpec:
        return SandboxSpec(run.tenant, run.runner, run.shape, _MOUNTS, user=ENTRY_USER)

    async def run(self, attempt: Attempt, box: Sandbox, spec: InstallSpec) -> Report:
        files = [File(_PROJECT, name, await attempt.source(digest)) for name, digest in spec.files.items()]
        env = {"NO_PROXY": "", "no_proxy": ""}
        if authorities := await self._authorities():
            files.append(File("/tmp", _AUTHORITIES, authorities))
            env["NODE_EXTRA_CA_CERTS"] = f"/tmp/{_AUTHORITIES}"
        await attempt.put(box, files)

        def refused(endpoint: str) -> None:
            attempt.output.write(f"pinfold: an install reaches only the registry, not {endpoint}\n".encode())

        async with egress(box, [registry_endpoint(spec.registry)], refused) as proxy:
            argv = (*_NPM, f"--registry={spec.registry}")
            npm = ProcessSpec(argv, proxy | env, _PROJECT, SECONDS, output_bytes=MAX_LOG_BYTES)
            exit = await attempt.follow(await attempt.spawn(box, npm))
        if exit.host_fault:
            raise HostFault(BELOW_THE_FLOOR)
        if exit.ending is Ending.EXITED and exit.exit_code == 0:
            try:
                await box.save_cache(_PROJECT, MODULES, cache_key(attempt.tenant, spec.key), None)
            except BadFiles as fault:
                return Report(exit, data=str(fault))
        return Report(exit)

    async def _authorities(self) -> bytes:
        path = self._settings().ca_file
        try:
            return await self._outbound.bundle(path) if path else b""
        except OSError:
            detail = "The daemon cannot read its certificate authorities. Ask the operator to check [gate] ca_file."
            raise Problem(503, "authorities_unreadable", detail) from None
