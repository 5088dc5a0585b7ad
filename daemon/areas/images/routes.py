"""Routes for images."""

from collections.abc import AsyncIterator, Callable

from quart import Response

from pinfold.daemon.config.images import ImagesConfig
from pinfold.daemon.http import streams
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import OPERATOR, Routes
from pinfold.daemon.services.images import export, registries
from pinfold.daemon.services.images.catalog import Images
from pinfold.daemon.services.images.chunk_file import as_file
from pinfold.daemon.services.images.provisioner import as_problems
from pinfold.daemon.services.outbound import Outbound
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.api.images import (
    ImageState,
    ImageView,
    ImportQuery,
    LoginRequest,
    NewImage,
    Push,
    Pushed,
    RegistryLogin,
    Retried,
)
from pinfold.protocols.api.pages import Page, PageQuery, WaitQuery
from pinfold.protocols.limits import MB
from pinfold.protocols.oci.references import BUILTIN, LOCAL, is_digest, parse_name, parse_registry
from pinfold.protocols.problems import Problem, invalid, not_found
from pinfold.store import images as image_rows
from pinfold.store.db import Db


def routes(images: Images, outbound: Outbound, settings: Callable[[], ImagesConfig]) -> Routes:
    api = Routes("Images")

    async def _await_image(call: Call, view: ImageView, query: WaitQuery) -> ImageView:
        return await images.status(call.tenant, view.image, query.wait)

    async def _available(call: Call, image: str) -> ImageView:
        view = await images.status(call.tenant, image)
        if view.state is not ImageState.AVAILABLE:
            raise Problem(
                409, "image_not_available", f"The image is {view.state}, so it has no layers to give."
            )
        return view

    @api.post("/v1/images", refresh=_await_image)
    async def register_image(call: Call, body: NewImage, query: WaitQuery) -> ImageView:
        """Start to pull a pinned reference or a tag. The tag then means that image until it is pulled again.

        A pull that needs the tenant's login is finished before the reply.
        """
        name = parse_name(body.image)
        if name.movable and name.registry != LOCAL:
            view = await images.pull(call.tenant, name, keep_name=True)
        else:
            view = await images.register(call.tenant, await images.pin(call.tenant, body.image))
        return await _await_image(call, await call.commit(lambda db: view), query)

    @api.post("/v1/images/import", upload=streams.OCTET_STREAM)
    async def import_image(call: Call, query: ImportQuery) -> ImageView:
        """Import an OCI archive or a `docker save` file, plain or compressed."""
        # Tar's own headers come on top of the image.
        chunks = call.chunks((settings().max_size_mb + 16) * MB, "images.max_size_mb sets it.")
        view = await images.add(call.tenant, as_file(chunks), query.name)
        async for _ in chunks:
            pass  # The padding is part of the request that an idempotency key stands for.
        return view

    @api.get("/v1/images")
    async def list_images(call: Call, query: PageQuery) -> Page[ImageView]:
        """List images, newest first."""
        found, following = await call.read(
            lambda db: image_rows.page(db, call.tenant, query.cursor, query.limit)
        )
        return Page(items=[images.with_progress(view) for view in found], next_cursor=following)

    @api.get("/v1/images/<path:image>")
    async def get_image(call: Call, image: str, query: WaitQuery) -> ImageView:
        """Get an image by its pinned reference, a name or its digest."""
        return await images.status(call.tenant, image, query.wait)

    @api.delete("/v1/images/<path:image>")
    async def remove_image(call: Call, image: str) -> ImageView:
        """Remove a reference, or one of its several tags.

        The layers go once no tenant and no unfinished run needs them.
        """
        view = await images.status(call.tenant, image)

        def remove(db: Db) -> ImageView:
            images.remove(db, call.tenant, view, image)
            return view

        return await call.commit(remove)

    @api.get("/v1/images/<path:image>/archive", download="application/x-tar")
    async def export_image(call: Call, image: str) -> Response:
        """Download an image as an OCI archive."""
        view = await _available(call, image)
        digest, name = view.runtime_digest, parse_name(view.image)
        label = f"{LOCAL}/{name.repository}" if name.registry == BUILTIN else name.name

        async def pieces() -> AsyncIterator[bytes]:
            async with images.loader.pinned([digest, *blobs]):
                archive = export.archive(images.blob_store, digest, f"{label}:latest")
                while (piece := await in_thread(next, archive, None)) is not None:
                    yield piece

        with as_problems():
            blobs = images.blob_store.manifest(digest).blobs
        return streams.download(pieces(), f"{name.repository.rpartition('/')[2]}.tar", "application/x-tar")

    @api.post("/v1/images/<path:image>/push", status=200)
    async def push_image(call: Call, image: str, body: Push) -> Pushed:
        """Push an image to a registry, with the tenant's login or with a password that is never stored."""
        digest = (await _available(call, image)).runtime_digest
        target = parse_name(body.destination)
        if target.registry in (BUILTIN, LOCAL) or target.digest:
            raise invalid("destination", "must be REGISTRY/REPOSITORY or REGISTRY/REPOSITORY:TAG")
        given = (body.username, body.password or "") if body.username else None
        login = given or await call.read(lambda db: images.logins.find(db, call.tenant, target.registry))
        with as_problems():
            manifest = images.blob_store.manifest(digest)
            async with (
                images.loader.pinned([digest, *manifest.blobs]),
                registries.for_push(outbound, settings(), target, login) as repository,
            ):
                for blob, size in manifest.blobs.items():
                    await repository.upload(blob, size, images.blob_store.blob(blob))
                await repository.publish(images.blob_store.blob(digest).read_bytes(), manifest.media_type)
        pushed = target.pinned(digest)
        try:
            async with registries.for_pull(outbound, settings(), pushed) as repository:
                await repository.resolve()
        except Problem as problem:
            if problem.status >= 500:
                raise
            return Pushed(image=str(pushed), public=False)
        return Pushed(image=str(pushed), public=True)

    @api.post("/v1/images/<path:image>/retry", status=200, scopes=OPERATOR)
    async def retry_image(call: Call, image: str) -> Retried:
        """Provision a failed image again, for every tenant that uses it."""
        digest = image if is_digest(image) else parse_name(image).digest
        digest = digest or (await images.status(call.tenant, image)).runtime_digest

        def retry(db: Db) -> Retried:
            if not (runtime := digest and image_rows.runtime_digest(db, digest)):
                raise not_found("image", image)
            images.retry(db, runtime)
            row = image_rows.state(db, runtime)
            assert row is not None
            return Retried(runtime_digest=runtime, state=row["state"])

        return await call.commit(retry)

    # Not a POST, whose idempotency record would hold a hash of the password.
    @api.put("/v1/registry-logins/<path:registry>")
    async def log_in(call: Call, registry: str, body: LoginRequest) -> RegistryLogin:
        """Try a login at a registry, and keep it as a secret for the tenant's pulls and pushes."""
        host, login = parse_registry(registry), (body.username, body.password)
        await registries.check_login(outbound, settings(), host, login)
        return await call.commit(lambda db: images.logins.set(db, call.tenant, host, login))

    @api.delete("/v1/registry-logins/<path:registry>")
    async def log_out(call: Call, registry: str) -> RegistryLogin:
        """Forget a login. The images that it pulled stay."""
        host = parse_registry(registry)
        return await call.commit(lambda db: images.logins.remove(db, call.tenant, host))

    return api
