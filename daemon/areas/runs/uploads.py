"""Taking a request's body as a blob, within the tenant's quota."""

from collections.abc import AsyncIterator, Callable

from pinfold.daemon.config.host import QuotaSettings
from pinfold.daemon.http.call import Call
from pinfold.daemon.services.blobs import Blobs
from pinfold.daemon.services.readiness import Readiness
from pinfold.daemon.services.tenants import Tenants
from pinfold.protocols.api.files import StoredBlob
from pinfold.protocols.limits import MB
from pinfold.store import blobs as blob_rows
from pinfold.store.db import Db


class Uploads:
    def __init__(
        self, blobs: Blobs, tenants: Tenants, readiness: Readiness, quotas: Callable[[], QuotaSettings]
    ) -> None:
        self._blobs = blobs
        self._tenants = tenants
        self._readiness = readiness
        self._quotas = quotas

    async def take(self, call: Call) -> StoredBlob:
        room = await self._tenants.read_storage_left(call.tenant)

        async def admitted() -> AsyncIterator[bytes]:
            size = 0
            async for chunk in call.chunks(self._quotas().max_blob_mb * MB, "quotas.max_blob_mb sets it."):
                self._readiness.check_accepting()
                size += len(chunk)
                if max(size, call.request.content_length or 0) > room:
                    raise self._tenants.storage_full()
                yield chunk

        blob = await self._blobs.stage_stream(admitted())

        def keep(db: Db) -> StoredBlob:
            blob_rows.refer(db, call.tenant, blob, blob_rows.UPLOAD)
            self._tenants.check_storage(db, call.tenant)
            return StoredBlob(blob=blob.digest, size_bytes=blob.size)

        return await call.commit(keep)
