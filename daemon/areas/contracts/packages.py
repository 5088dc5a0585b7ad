"""Taking in a verifier package, and registering it as a revision with its Implementations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pinfold.daemon.areas.checks.driver import image_of
from pinfold.daemon.areas.contracts import conformance
from pinfold.daemon.engine.engine import Engine
from pinfold.daemon.engine.jobs import Jobs
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.images.catalog import Images
from pinfold.daemon.services.schemas import SchemaValidator
from pinfold.daemon.services.tenants import Tenants
from pinfold.isolation.sharing.turns import in_bulk_thread
from pinfold.protocols.api.contracts import PackageRequest
from pinfold.protocols.limits import Shape
from pinfold.protocols.problems import FieldError, Problem
from pinfold.protocols.tfp.contract import PackageFile, contract_hash
from pinfold.protocols.tfp.lint import lint, named_files, named_schemas, refused
from pinfold.protocols.tfp.stages import Checker, Package
from pinfold.scheduler.shapes import smallest_covering
from pinfold.store import blobs as blob_rows
from pinfold.store import contracts, holds
from pinfold.store.blobs import Blob
from pinfold.store.db import Db


@dataclass(frozen=True, slots=True)
class StagedPackage:
    """A package without findings. Its files are staged, and its images are on their way."""

    package: Package
    #: The files' blobs, by path.
    blobs: dict[str, Blob]
    #: Runtime digests, by stage.
    runners: dict[str, str]

    def keep(self, db: Db, tenant: str, owner: str, seal: str | None) -> None:
        """Store the files under `owner`.

        A sealed file stops being an upload, or any of the tenant's runs could name it.
        """
        public = self.package.contract.public_paths()
        public_digests = {blob.digest for path, blob in self.blobs.items() if path in public}
        for blob in self.blobs.values():
            sealed = seal is not None and blob.digest not in public_digests
            blob_rows.refer(db, tenant, blob, owner, seal if sealed else None)
            if sealed:
                blob_rows.drop(db, tenant, blob_rows.UPLOAD, blob.digest)


class Packages:
    def __init__(
        self,
        engine: Engine,
        jobs: Jobs,
        blobs: Blobs,
        images: Images,
        tenants: Tenants,
        schemas: SchemaValidator,
        shape_table: Callable[[], Sequence[Shape]],
    ) -> None:
        self._engine = engine
        self._jobs = jobs
        self._blobs = blobs
        self._images = images
        self._tenants = tenants
        self._schemas = schemas
        self._shape_table = shape_table

    async def take(self, tenant: str, request: PackageRequest) -> StagedPackage:
        self._engine.check_room(tenant)
        named = await in_bulk_thread(named_files, request.contract)
        paths = sorted({path for _, path in named} & request.files.keys())
        taken = await self._blobs.take(tenant, {f"files.{path}": request.files[path] for path in paths})
        staged = dict(zip(paths, taken, strict=True))
        files = {path: PackageFile(content_hash=b.digest, size_bytes=b.size) for path, b in staged.items()}
        contract, findings = await in_bulk_thread(lint, request.contract, files)
        for place, schema in named_schemas(request.contract):
            findings += [
                FieldError(field=place, message=fault) for fault in await self._schemas.faults(tenant, schema)
            ]
        for index, stage in enumerate(contract.stages if contract else ()):
            try:
                if stage.implementation:
                    self._engine.scheduler.check_fits(smallest_covering(self._shape_table(), stage.limits))
            except Problem as problem:
                message = problem.detail.removeprefix("limits: ")
                findings.append(FieldError(field=f"stages[{index}].limits", message=message))
        if contract is None or findings:
            raise refused(findings)
        runners = {}
        for stage in contract.sandbox_stages:
            checker = Checker.of(stage, files)
            try:
                image = await self._images.register(
                    tenant, image_of(checker.implementation, checker.script), checker=True
                )
            except Problem as problem:
                problem.detail = f"stages[{contract.stages.index(stage)}].implementation: {problem.detail}"
                raise
            runners[stage.key] = image.runtime_digest
        return StagedPackage(Package(contract=contract, files=files), staged, runners)

    def register(self, db: Db, tenant: str, staged: StagedPackage) -> contracts.Revision:
        """Register a package, and return its revision. Registering the same package again changes nothing."""
        contract, files = staged.package.contract, staged.package.files
        revision = contracts.revise(db, tenant, staged.package, contract_hash(contract, files))
        staged.keep(db, tenant, revision.contract, revision.seal)
        for stage in contract.sandbox_stages:
            checker, runner = Checker.of(stage, files), staged.runners[stage.key]
            versions = contracts.of_stage(db, tenant, revision.id, stage.key)
            if next((version.checker for version in versions if not version.yanked_at), None) != checker:
                added = contracts.add_implementation(db, revision, stage.key, checker, runner)
                holds.hold(db, tenant, revision.contract, runner)
                conformance.begin(self._jobs, db, contracts.implementation(db, tenant, added))
        self._tenants.check_storage(db, tenant)
        return revision
