"""The images that each tenant may run, and the ways that they get there: built in, pulled, or brought.

Knowing a digest proves nothing. A tenant gains an image only by showing its bytes, or a registry that
shows them to everyone or to that tenant's login.
"""

import contextlib
import io
from collections import Counter
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import trio

from pinfold.daemon.config.images import ImagesConfig
from pinfold.daemon.services.disk import DiskSpace
from pinfold.daemon.services.images import builtin, registries
from pinfold.daemon.services.images.archive import ArchiveReader
from pinfold.daemon.services.images.blob_store import ImageBlobStore
from pinfold.daemon.services.images.loader import ImageLoader
from pinfold.daemon.services.images.logins import Logins
from pinfold.daemon.services.images.provisioner import Origin, Progress, as_problems
from pinfold.daemon.services.images.repository import NOT_FOUND, NOT_PUBLIC, UNAVAILABLE, Login
from pinfold.daemon.services.outbound import Outbound
from pinfold.daemon.services.readiness import Readiness
from pinfold.daemon.services.tasks import Tasks
from pinfold.daemon.services.tenants import Tenants
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.api.images import ImageState, ImageView, Source
from pinfold.protocols.keyed import ByKey
from pinfold.protocols.limits import MB
from pinfold.protocols.model import timestamp
from pinfold.protocols.oci import manifests, references
from pinfold.protocols.oci.images import ImageDefaults
from pinfold.protocols.oci.manifests import Manifest
from pinfold.protocols.oci.references import BUILTIN, LOCAL, Reference
from pinfold.protocols.problems import Problem, invalid, not_found
from pinfold.protocols.worker.interface import Worker
from pinfold.store import image_names, images
from pinfold.store.db import Db
from pinfold.store.store import Store

#: The runs of a failed pull end within a commit or two.
AWAITED_PAUSE_SECONDS = 0.05
#: A registry hides a private repository behind either of the first two errors, and rate-limits anonymous callers
#: sooner.
_WORTH_A_LOGIN = (NOT_PUBLIC, NOT_FOUND, UNAVAILABLE)


class Images:
    def __init__(
        self,
        store: Store,
        tenants: Tenants,
        readiness: Readiness,
        tasks: Tasks,
        outbound: Outbound,
        settings: Callable[[], ImagesConfig],
        blob_store: ImageBlobStore,
        worker: Worker,
        disk: DiskSpace,
        logins: Logins,
        programs: Mapping[str, Path],
    ) -> None:
        self._store = store
        self._tenants = tenants
        self._readiness = readiness
        self._tasks = tasks
        self._outbound = outbound
        self._settings = settings
        self._programs = programs
        self.blob_store = blob_store
        self.logins = logins
        # What a failed pull has written counts against no quota, so it goes at once.
        tidy = partial(tasks.spawn, self.collect)
        self.loader = ImageLoader(outbound, settings, store, blob_store, worker, disk, tidy)
        self._builtins: dict[str, str] = {}
        #: Runtime digests, and whether a login opened each. An entry is made and dropped as its row is committed.
        self._known: dict[tuple[str, Reference], tuple[str, bool]] = {}
        #: The (tenant, runtime digest) pairs that were used since the last collection.
        self._used: set[tuple[str, str]] = set()
        self._assembling = ByKey[str, trio.Lock](trio.Lock)
        self._pulling = ByKey[tuple[str, Reference], trio.Lock](trio.Lock)
        self._arriving: Counter[str] = Counter()

    async def pin(self, tenant: str, text: str) -> str:
        """Return the pinned reference that `text` means now, for work that may use tags. No registry is asked."""
        if not (name := references.parse_name(text)).movable:
            return text
        if view := await self._store.read(lambda db: images.named(db, tenant, text)):
            return view.image
        how = "Import or build it" if name.registry == LOCAL else f"Get it with `pinfold image pull {text}`"
        detail = f"You have no image named {text!r}. {how}, or pin an image by its digest."
        raise Problem(422, "image_not_pinned", detail)

    async def admit(self, tenant: str, reference: str, *, checker: bool = False) -> str:
        """The runtime digest of a reference that the tenant may use. A known one costs no I/O."""
        if digest := self._builtins.get(reference):
            return digest
        digest, login = self._known.get((tenant, references.parse_reference(reference)), ("", False))
        if digest and not (checker and login) and (self.get(digest) or self.loader.progress(digest)):
            self._used.add((tenant, digest))
            return digest
        return (await self.register(tenant, reference, checker=checker)).runtime_digest

    def confirm(self, db: Db, tenant: str, reference: str, digest: str) -> None:
        """Check that the tenant still has an image from `admit`. Call this in the transaction that stores its use.

        A failed pull's reference is dropped when another tenant imports that digest.
        """
        if reference not in self._builtins and not images.has(db, tenant, digest):
            raise _missing(reference)

    def get(self, digest: str) -> ImageDefaults | None:
        """The image, if it can run at once."""
        return self.loader.loaded.get(digest)

    async def ready(self, digest: str) -> ImageDefaults:
        """Wait for the image. Raises Problem if it cannot be provisioned."""
        if not self.get(digest):
            # If the restore fails, so does the loader, which knows whether to wait.
            with contextlib.suppress(Problem):
                await self.restore(digest)
        return await self.loader.ready(digest)

    def setback(self, digest: str) -> str | None:
        """Return the host's fault that has held up the image's provisioning, if any."""
        return progress.setback if (progress := self.loader.progress(digest)) else None

    def with_progress(self, view: ImageView) -> ImageView:
        progress = None if view.state.settled else self.loader.progress(view.runtime_digest)
        return view.model_copy(update={"progress": progress.view()}) if progress else view

    async def status(self, tenant: str, text: str, wait: float = 0) -> ImageView:
        """Get an image by pinned reference, name or bare digest. Wait up to `wait` seconds for it to settle."""

        def look(db: Db) -> ImageView:
            if references.is_digest(text):
                view = next(iter(images.by_digest(db, tenant, text)), None)
            elif (reference := references.parse_name(text)).movable:
                view = images.named(db, tenant, text)
            else:
                view = images.find(db, tenant, reference)
            if view is None:
                raise not_found("image", text)
            return view

        if text in builtin.RECIPES:
            await self._builtin(text)
        view = await self._store.read(look)
        if wait and not view.state.settled:
            with trio.move_on_after(wait):
                await self.loader.idle(view.runtime_digest)
            view = await self._store.read(look)
        return self.with_progress(view)

    async def _builtin(self, name: str) -> None:
        if name not in builtin.RECIPES:
            raise invalid("image", f"the built-in images are {', '.join(builtin.RECIPES)}")
        async with self._assembling[name]:
            with as_problems():
                if not (digest := self._builtins.get(name)):
                    stamp = await in_thread(builtin.stamp, self._programs)
                    digest = await self._store.read(lambda db: images.builtin(db, name, stamp))
                whole = digest is not None and await in_thread(self.blob_store.is_whole, digest)
                if digest is None or not whole:
                    digest = await self._pack(name)
        await self.loader.ready(digest)
        self._builtins[name] = digest

    async def _pack(self, name: str) -> str:
        """Pack a built-in image. Its digest is the same as before, unless the host's programs have changed."""
        stamp = await in_thread(builtin.stamp, self._programs)
        async with self.loader.lock:
            digest = await in_thread(builtin.pack, name, self.blob_store, self._programs)
            blobs = self.blob_store.manifest(digest).blobs
            await self._store.write(lambda db: images.set_builtin(db, name, stamp, digest, blobs))
        if self._builtins.get(name) != digest:
            self._builtins.pop(name, None)
        return digest

    async def restore(self, digest: str) -> bool:
        """Repack a built-in image whose layers are missing. Return whether it is built in, and now has its layers."""
        if not (name := await self._store.read(lambda db: images.builtin_name(db, digest))):
            return False
        async with self._assembling[name]:
            with as_problems():
                return await in_thread(self.blob_store.is_whole, digest) or await self._pack(name) == digest

    @contextlib.contextmanager
    def _arrival(self, tenant: str, unsettled: int) -> Iterator[None]:
        self._readiness.check_accepting()
        if unsettled + self._arriving[tenant] >= (most := self._settings().max_pending):
            detail = f"The tenant has {most} images on their way, which is images.max_pending. Retry later."
            raise Problem(429, "too_many_images", detail, retry_after=5)
        self._arriving[tenant] += 1
        try:
            yield
        finally:
            self._arriving[tenant] -= 1

    async def register(self, tenant: str, text: str, *, checker: bool = False) -> ImageView:
        """Give the tenant a pinned reference. This resolves it, once ever, and leaves the pull running.

        Others must be able to repeat a verdict, so a `checker` is never an image that only a login opens.
        """
        reference = references.parse_reference(text)
        if reference.registry == BUILTIN:
            await self._builtin(reference.name)
        store = self._store

        def recall(db: Db) -> ImageView | None:
            view = images.find(db, tenant, reference)
            if view and not (checker and view.login) and not images.worth_retrying(db, view.runtime_digest):
                images.touch(db, tenant, view.runtime_digest)
                db.on_commit(partial(self._remember, tenant, reference, view))
                return view
            return None

        if view := await store.write(recall):
            return self.with_progress(view)
        if reference.registry in (BUILTIN, LOCAL):
            raise _missing(str(reference))
        async with self._pulling[tenant, reference]:
            view = await store.write(recall) or await self._pull(tenant, reference, (), checker)
        return self.with_progress(view)

    def _remember(self, tenant: str, reference: Reference, view: ImageView) -> None:
        if view.person is None:
            self._known[tenant, reference] = view.runtime_digest, view.login
        if view.state is not ImageState.PROVISIONING_FAILED:
            self.loader.start(view.runtime_digest)

    async def _resolve(self, reference: Reference, login: Login | None) -> tuple[Reference, bytes, Manifest]:
        if known := await self._store.read(lambda db: images.resolved(db, reference)):
            with contextlib.suppress(FileNotFoundError):  # It was collected just now.
                return reference, self.blob_store.blob(known).read_bytes(), self.blob_store.manifest(known)
        async with registries.for_pull(
            self._outbound, self._settings(), reference, login, known_public=bool(known)
        ) as source:
            digest, text, manifest = await source.resolve()
        return reference.pinned(digest), text, manifest

    async def pull(self, tenant: str, named: Reference, *, keep_name: bool = False) -> ImageView:
        """Like `register`, but for a tag in a registry, which is pinned to what it means now.

        Only with `keep_name` does the tag come to mean that image in the tenant's commands.
        """
        names = [replace(named, tag=named.version)] if keep_name else []
        async with self._pulling[tenant, named]:
            return self.with_progress(await self._pull(tenant, named, names))

    async def _pull(
        self, tenant: str, named: Reference, names: Sequence[Reference], checker: bool = False
    ) -> ImageView:
        """Pull anonymously first, so that a public image is shared and can be a checker, whoever is logged in."""
        unsettled = await self._store.read(lambda db: images.count_unsettled(db, tenant, but=named.digest))
        with self._arrival(tenant, unsettled), as_problems():
            try:
                return await self._pull_public(tenant, named, names)
            except Problem as problem:
                if checker and problem.code == NOT_PUBLIC:
                    problem.detail = (
                        f"The registry {named.registry} does not show {named.repository} to everyone. A checker "
                        "is never pulled with a login; publish it, or use `pinfold image import`."
                    )
                if checker or problem.code not in _WORTH_A_LOGIN:
                    raise
                if not (
                    login := await self._store.read(lambda db: self.logins.find(db, tenant, named.registry))
                ):
                    raise
            return await self._pull_private(tenant, named, names, login)

    async def _pull_public(self, tenant: str, named: Reference, names: Sequence[Reference]) -> ImageView:
        loader = self.loader

        def refer(db: Db) -> ImageView | None:
            if images.is_private(db, digest) and not images.has(db, tenant, digest, by_login=False):
                return None
            images.enqueue(db, digest, manifest.blobs)
            images.refer(db, tenant, reference, digest, "registry", names)
            self._tenants.check_storage(db, tenant)
            view = images.find(db, tenant, reference)
            assert view is not None
            db.on_commit(partial(self._remember, tenant, reference, view))
            return view

        reference, text, manifest = await self._resolve(named, None)
        loader.provisioner.check_size(manifest)
        digest = manifests.digest_of(text)
        if not self.get(digest):
            loader.provisioner.check_room(manifest)
        async with loader.pinned([digest, *manifest.blobs]):
            await in_thread(self.blob_store.put, text)
            while (view := await self._store.write(refer)) is None:
                await loader.provisioner.provision(digest, manifest, Origin(reference), Progress())
        return view

    async def _pull_private(
        self, tenant: str, named: Reference, names: Sequence[Reference], login: Login
    ) -> ImageView:
        """Pull with a login, to the end.

        This bypasses the loader, whose pull anyone who named the digest could join.
        """
        reference, text, manifest = await self._resolve(named, login)
        self.loader.provisioner.check_size(manifest)
        owned, room = await self._store.read(
            lambda db: (images.usable_blobs(db, tenant), self._tenants.storage_left(db, tenant))
        )
        if sum(size for blob, size in manifest.blobs.items() if blob not in owned) > room:
            raise self._tenants.storage_full()
        digest = manifests.digest_of(text)
        async with self._arriving_files(digest, manifest):
            await in_thread(self.blob_store.put, text)
            origin = Origin(reference, login, owned)
            return await self._keep(tenant, reference, names, digest, manifest, "registry", origin)

    async def add(
        self, tenant: str, source: io.BufferedReader, name: str | None, origin: Source = "import"
    ) -> ImageView:
        """Take an archive, as NAME[:TAG] or else under its own name. The image is available when this returns."""
        unsettled, owned, room = await self._store.read(
            lambda db: (
                images.count_unsettled(db, tenant),
                images.usable_blobs(db, tenant),
                self._tenants.storage_left(db, tenant),
            )
        )
        if name is not None:
            references.local_name(name)

        def check(size: int) -> None:
            self.loader.provisioner.check_room()
            if size > room + sum(owned.values()):
                raise self._tenants.storage_full()

        contents = ArchiveReader(self.blob_store, owned, self._settings().max_size_mb * MB, check)
        # A build holds a lease, which bounds it already, and lets it finish while the daemon drains.
        arrival = contextlib.nullcontext() if origin == "build" else self._arrival(tenant, unsettled)
        with arrival, as_problems():
            try:
                # A limiter of its own: a slow upload must not hold one of the threads that runs need.
                found = await trio.to_thread.run_sync(  # noqa: TID251
                    contents.read, source, name, limiter=trio.CapacityLimiter(1)
                )
                names, digest = _names(name or found.name), found.runtime_digest
                async with self._arriving_files(digest, found.manifest):
                    for draft in found.drafts:
                        await in_thread(draft.keep)
                    reference = names[0].pinned(found.digest)
                    return await self._keep(tenant, reference, names, digest, found.manifest, origin)
            finally:
                with trio.CancelScope(shield=True):
                    await in_thread(contents.close)

    async def extend(self, tenant: str, base: str, layer: AsyncIterable[bytes], name: str) -> ImageView:
        """Make a new image for the tenant, by adding an uncompressed layer to one that it holds."""
        names, store = references.names_given(name), self.blob_store
        unsettled, room = await self._store.read(
            lambda db: (images.count_unsettled(db, tenant), self._tenants.storage_left(db, tenant))
        )
        with self._arrival(tenant, unsettled), as_problems(), contextlib.closing(store.draft()) as draft:
            async for chunk in layer:
                self.loader.provisioner.check_room()
                if draft.size + len(chunk) > room:
                    raise self._tenants.storage_full()
                await in_thread(draft.write, chunk)
            below = store.manifest(base)
            config, text = manifests.extended(
                below, store.blob(below.config.digest).read_bytes(), draft.digest, draft.size
            )
            digest, manifest = manifests.digest_of(text), manifests.parse_manifest(text)
            assert isinstance(manifest, Manifest)
            self.loader.provisioner.check_size(manifest)
            async with self._arriving_files(digest, manifest):
                await in_thread(draft.keep)
                for document in (config, text):
                    await in_thread(store.put, document)
                return await self._keep(
                    tenant, names[0].pinned(digest), names, digest, manifest, "build", snapshot=True
                )

    @contextlib.asynccontextmanager
    async def _arriving_files(self, digest: str, manifest: Manifest) -> AsyncIterator[None]:
        """Keep the files of an image that has no row yet, and delete them if it gets none."""
        try:
            async with self.loader.pinned([digest, *manifest.blobs]):
                yield
        except BaseException:
            self._tasks.spawn(self.collect)
            raise

    async def _keep(
        self,
        tenant: str,
        reference: Reference,
        names: Sequence[Reference],
        digest: str,
        manifest: Manifest,
        source: Source,
        private: Origin | None = None,
        *,
        snapshot: bool = False,
    ) -> ImageView:
        """Provision an image whose bytes only this tenant has shown, and then record it."""

        def refer(db: Db) -> ImageView | None:
            if images.is_awaited(db, digest):
                return None  # Whoever waits for that pull must get its outcome, not this tenant's bytes.
            if images.drop_unproven(db, digest):
                db.on_commit(self._known.clear)
            images.enqueue(db, digest, manifest.blobs)
            images.succeed(db, digest, done.sizes)
            images.refer(
                db, tenant, reference, digest, source, names, login=private is not None, snapshot=snapshot
            )
            self._tenants.check_storage(db, tenant)
            db.on_commit(partial(self.loader.loaded.setdefault, digest, done.image))
            return images.find(db, tenant, reference)

        done = await self.loader.provisioner.provision(digest, manifest, private, Progress())
        while (view := await self._store.write(refer)) is None:
            await trio.sleep(AWAITED_PAUSE_SECONDS)
            await self.loader.idle(digest)
        return view

    def remove(self, db: Db, tenant: str, view: ImageView, text: str) -> None:
        """Remove a tenant's image, in the caller's transaction. Runs that are already queued keep it.

        If `text`, by which it was found, is one of its several tags, only that tag is removed.
        """
        by_name = not references.is_digest(text) and references.parse_name(text).movable
        if by_name and image_names.take_away(db, tenant, references.names_meant(text)):
            return
        if view.source == "builtin":
            raise Problem(409, "image_in_use", "A built-in image cannot be removed.")
        if holders := images.holders(db, tenant, view.runtime_digest):
            detail = f"The image is in use by {', '.join(holders[:5])}, so it stays."
            raise Problem(409, "image_in_use", detail)
        images.remove(db, tenant, view)
        db.on_commit(self._known.clear)
        db.on_commit(partial(self._tasks.spawn, self.collect))

    def retry(self, db: Db, digest: str) -> None:
        """Inside the caller's transaction: give a failed image another try."""
        if images.state(db, digest) is None:
            raise not_found("image", digest)
        images.enqueue(db, digest, self.blob_store.manifest(digest).blobs)
        db.on_commit(partial(self.loader.start, digest))

    async def collect(self) -> None:
        def expire(db: Db, unused_since: str) -> None:
            for tenant, digest in used:
                images.touch(db, tenant, digest)
            if images.expire(db, unused_since):
                db.on_commit(self._known.clear)

        used, self._used = self._used, set()
        since = datetime.now(UTC) - timedelta(days=self._settings().keep_unused_days)
        await self._store.write(lambda db: expire(db, timestamp(since)))
        await self.loader.collect()


def _missing(reference: str) -> Problem:
    detail = f"You have no image {reference}. `pinfold image list` shows those that you have."
    return Problem(422, "image_not_found", detail)


def _names(text: str | None) -> list[Reference]:
    # A layout's own name is often only a tag, or not a name at all.
    if text and text != "latest":
        with contextlib.suppress(Problem):
            return references.names_given(text)
    return references.names_given("image")
