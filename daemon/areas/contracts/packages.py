"""Taking in a verifier package, and registering it as a revision with its Implementations."""

from dataclasses import dataclass

import trio

from pinfold.daemon.areas.checks.driver import image_of
from pinfold.daemon.areas.contracts import conformance
from pinfold.daemon.core import Core
from pinfold.daemon.services.schemas import schema_faults
from pinfold.protocols.api.contracts import PackageRequest
from pinfold.protocols.problems import FieldError, Problem
from pinfold.protocols.tfp.contract import PackageFile, contract_hash
from pinfold.protocols.tfp.lint import lint, named_files, named_schemas, refused
from pinfold.protocols.tfp.stages import Checker, Package
from pinfold.scheduler.shapes import smallest_covering
from pinfold.store import blobs, contracts, holds
from pinfold.store.blobs import Blob
from pinfold.store.db import Db


@dataclass(frozen=True, slots=True)
class StagedPackage:
    """A package without findings. Its files are staged, and its images are on their way."""

    package: Package
    #: By path.
    blobs: dict[str, Blob]
    #: Runtime digests, by stage.
    runners: dict[str, str]

    def keep(self, db: Db, tenant: str, owner: str, seal: str | None) -> None:
        """A sealed file stops being an upload, or any run of the tenant's could name it."""
        public = self.package.contract.public_paths()
        public_digests = {blob.digest for path, blob in self.blobs.items() if path in public}
        for blob in self.blobs.values():
            sealed = seal is not None and blob.digest not in public_digests
            blobs.refer(db, tenant, blob, owner, seal if sealed else None)
            if sealed:
                blobs.drop(db, tenant, blobs.UPLOAD, blob.digest)


async def take(core: Core, tenant: str, request: PackageRequest) -> StagedPackage:
    core.engine.check_room(tenant)
    named = await trio.to_thread.run_sync(named_files, request.contract)
    paths = sorted({path for _, path in named} & request.files.keys())
    taken = await core.blobs.take(tenant, {f"files.{path}": request.files[path] for path in paths})
    staged = dict(zip(paths, taken, strict=True))
    files = {path: PackageFile(content_hash=b.digest, size_bytes=b.size) for path, b in staged.items()}
    contract, findings = await trio.to_thread.run_sync(lint, request.contract, files)
    for place, schema in named_schemas(request.contract):
        findings += [FieldError(field=place, message=fault) for fault in await schema_faults(tenant, schema)]
    for index, stage in enumerate(contract.stages if contract else ()):
        try:
            if stage.implementation:
                core.engine.scheduler.check_fits(smallest_covering(core.config.shape_table, stage.limits))
        except Problem as problem:
            message = problem.detail.removeprefix("limits: ")
            findings.append(FieldError(field=f"stages[{index}].limits", message=message))
    if contract is None or findings:
        raise refused(findings)
    runners = {}
    for stage in contract.sandbox_stages:
        checker = Checker.of(stage, files)
        try:
            image = await core.images.register(tenant, image_of(checker.implementation, checker.script))
        except Problem as problem:
            problem.detail = f"stages[{contract.stages.index(stage)}].implementation: {problem.detail}"
            raise
        runners[stage.key] = image.runtime_digest
    return StagedPackage(Package(contract=contract, files=files), staged, runners)


def register(core: Core, db: Db, tenant: str, staged: StagedPackage) -> contracts.Revision:
    """The same package again changes nothing."""
    contract, files = staged.package.contract, staged.package.files
    revision = contracts.revise(db, tenant, staged.package, contract_hash(contract, files))
    staged.keep(db, tenant, revision.contract, revision.seal)
    for stage in contract.sandbox_stages:
        checker, runner = Checker.of(stage, files), staged.runners[stage.key]
        versions = contracts.of_stage(db, tenant, revision.id, stage.key)
        if next((version.checker for version in versions if not version.yanked_at), None) != checker:
            added = contracts.add_implementation(db, revision, stage.key, checker, runner)
            holds.hold(db, tenant, revision.contract, runner)
            conformance.begin(core, db, contracts.implementation(db, tenant, added))
    core.tenants.check_storage(db, tenant)
    return revision
