"""`npm ci` in a sandbox of its own, which sees the package files and reaches only the registry."""

import ssl
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import trio

from pinfold.daemon.areas.gates import blame
from pinfold.daemon.areas.gates.cache import DependencyCache
from pinfold.daemon.config.gates import GateSettings
from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import Driver, Report
from pinfold.daemon.services.blobs import Blobs
from pinfold.isolation.files.space import DiskFloor
from pinfold.isolation.files.trees import BadTree
from pinfold.isolation.linux.layout import Folder, Layout
from pinfold.isolation.net.proxy import proxy_environment, serve_proxy
from pinfold.protocols.addresses import AllowList
from pinfold.protocols.endings import Ending
from pinfold.protocols.gate.packages import registry_endpoint
from pinfold.protocols.gate.transcript import ENTRY_USER
from pinfold.protocols.limits import Kind
from pinfold.protocols.model import Reply
from pinfold.protocols.problems import Problem

DISK_MB = 4096
SECONDS = 600
ASK_NPM_SECONDS = 60

_PROJECT, _AUTHORITIES = "/work", "authorities.pem"
_LAYOUT = Layout((Folder(_PROJECT), Folder("/tmp", mode=0o1777)), user=ENTRY_USER)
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
    """The report's `data` is why a clean exit still installed nothing, if it did not."""

    name = "gate-install"
    kind = Kind.GATE
    spec = InstallSpec

    def __init__(
        self,
        blobs: Blobs,
        cache: DependencyCache,
        floor: DiskFloor,
        scratch_dir: Path,
        settings: Callable[[], GateSettings],
    ) -> None:
        self._blobs = blobs
        self._cache = cache
        self._floor = floor
        self._scratch_dir = scratch_dir
        self._settings = settings

    async def run(self, attempt: Attempt, spec: InstallSpec) -> Report:
        box = await attempt.sandbox(_LAYOUT)
        for name, digest in spec.files.items():
            await self._blobs.copy(await attempt.blob(digest), box.folder(_PROJECT) / name)
        door = await box.door()
        env = proxy_environment(door) | {"NO_PROXY": "", "no_proxy": ""}
        if authorities := await self._authorities():
            await trio.Path(box.folder("/tmp"), _AUTHORITIES).write_bytes(authorities)
            env["NODE_EXTRA_CA_CERTS"] = f"/tmp/{_AUTHORITIES}"

        def refused(endpoint: str) -> None:
            attempt.output.write(f"pinfold: an install reaches only the registry, not {endpoint}\n".encode())

        async with trio.open_nursery() as nursery:
            nursery.start_soon(serve_proxy, door, AllowList([registry_endpoint(spec.registry)]), refused)
            exit = await attempt.execute([*_NPM, f"--registry={spec.registry}"], env, _PROJECT, SECONDS)
            nursery.cancel_scope.cancel()
        blame.check_ending(exit, self._floor, self._scratch_dir)
        if exit.ending is Ending.EXITED and exit.exit_code == 0:
            keep = self._cache.keep
            try:
                with blame.writing():
                    await trio.to_thread.run_sync(
                        keep, attempt.tenant, spec.key, box.folder(_PROJECT), ENTRY_USER
                    )
            except BadTree as fault:
                return Report(exit, data=str(fault))
        return Report(exit)

    async def _authorities(self) -> bytes:
        path = self._settings().ca_file or ssl.get_default_verify_paths().cafile
        try:
            return await trio.to_thread.run_sync(Path(path).read_bytes) if path else b""
        except OSError:
            detail = "The daemon cannot read its certificate authorities. Ask the operator to check [gate] ca_file."
            raise Problem(503, "authorities_unreadable", detail) from None
