"""A bundle as a run. What an agent left in `.git` can make git run anything, so git gets a sandbox too."""

import json
from contextlib import suppress
from dataclasses import replace
from importlib import resources

from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.drivers import Driver, Report, RunRecord
from pinfold.daemon.engine.output import MAX_LOG_BYTES
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.disk import DiskSpace, Intake
from pinfold.daemon.services.workspaces import as_problems, lay_tar, max_bytes
from pinfold.daemon.workers.streams import download
from pinfold.protocols.acp.pins import WORKSPACE
from pinfold.protocols.api.repositories import BUNDLE_FILE, MAX_NAMES, SUMMARY_FILE, NewBundle
from pinfold.protocols.endings import Ending
from pinfold.protocols.limits import MB, Kind
from pinfold.protocols.model import Reply
from pinfold.protocols.worker.errors import BadFiles, NoSuchFile
from pinfold.protocols.worker.interface import Sandbox
from pinfold.protocols.worker.specs import File, FileContent, ProcessSpec, SandboxSpec, Scratch

TIMEOUT_SECONDS = 600
MAX_SUMMARY_BYTES = 4 * MB
MAX_FAILURE_BYTES = 4096
NO_REPOSITORY = (
    "The workspace has no git repository at its top. Open a session with --git or --repository, "
    "or take this one's changes as a patch."
)
_WORK = "/work"
_MOUNTS = (Scratch(WORKSPACE), Scratch(_WORK), Scratch("/tmp", mode=0o1777))


class BundleSpec(Reply):
    request: NewBundle
    #: The digest of a tar of the workspace, or of what its `.git` holds.
    tar: str
    only_git: bool = False
    #: The session could run only on a trusted worker, so its files go to no other.
    private: bool = False


class BundleDriver(Driver[BundleSpec]):
    name = "bundle"
    kind = Kind.COMMAND
    spec = BundleSpec

    def __init__(self, blobs: Blobs, disk: DiskSpace) -> None:
        self._blobs = blobs
        self._disk = disk

    @classmethod
    def needs_trust(cls, spec: BundleSpec) -> bool:
        return spec.private

    def sandbox(self, run: RunRecord, spec: BundleSpec) -> SandboxSpec:
        return SandboxSpec(run.tenant, run.runner, run.shape, _MOUNTS)

    async def run(self, attempt: Attempt, box: Sandbox, spec: BundleSpec) -> Report:
        await lay_tar(box, await attempt.source(spec.tar), attempt.run.shape)
        order = spec.request.model_dump() | {"max_names": MAX_NAMES, "no_repository": NO_REPOSITORY}
        order["git_dir"] = WORKSPACE if spec.only_git else f"{WORKSPACE}/.git"
        program = (resources.files("pinfold") / "daemon/areas/repositories/guest/bundle.py").read_bytes()
        await box.put(
            [File(_WORK, "order.json", json.dumps(order).encode()), File(_WORK, "main.py", program)]
        )
        argv = ("python3", "-IB", f"{_WORK}/main.py")
        guest = ProcessSpec(argv, {}, WORKSPACE, TIMEOUT_SECONDS, output_bytes=MAX_LOG_BYTES)
        exit = await attempt.follow(await attempt.spawn(box, guest))
        if exit.ending is not Ending.EXITED:
            return Report(exit)
        if exit.exit_code:
            with suppress(NoSuchFile, BadFiles):
                why = await box.read_file(_WORK, "failure.txt", MAX_FAILURE_BYTES)
                exit = replace(exit, detail=why.decode(errors="replace"))
            return Report(exit)
        evidence = []
        for name, most in ((SUMMARY_FILE, MAX_SUMMARY_BYTES), (BUNDLE_FILE, max_bytes(attempt.run.shape))):
            with as_problems(), suppress(NoSuchFile):
                async with download(box, _WORK, FileContent(name), most) as chunks:
                    blob = await self._blobs.stage_stream(Intake(self._disk, attempt.tenant).pass_on(chunks))
                evidence.append(attempt.keep(name, blob))
        return Report(exit, evidence=tuple(evidence))
