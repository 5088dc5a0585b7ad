"""Routes for the daemon itself."""

from pinfold.asks import Ask, Chunks, path
from pinfold.protocols.api.host import Health, HeldLease, QueuedRun, Restarting, SigningKey, Status
from pinfold.protocols.api.pages import Page
from pinfold.protocols.api.tenants import AuditEntry
from pinfold.resource import Resource, W, download, endpoint


class Host(Resource[W]):
    @endpoint
    def health(self) -> Ask[Health]:
        return Ask("GET", "/healthz", Health)

    @endpoint
    def status(self) -> Ask[Status]:
        return Ask("GET", path("status"), Status)

    @endpoint
    def leases(self, *, cursor: str | None = None, limit: int | None = None) -> Ask[Page[HeldLease]]:
        return Ask("GET", path("leases"), Page[HeldLease], query={"cursor": cursor, "limit": limit})

    @endpoint
    def queue(self) -> Ask[Page[QueuedRun]]:
        """The runs that are next in turn, with what each waits for."""
        return Ask("GET", path("queue"), Page[QueuedRun])

    @endpoint
    def signing_key(self) -> Ask[SigningKey]:
        return Ask("GET", path("signing-key"), SigningKey)

    @endpoint
    def audit(self, *, cursor: str | None = None, limit: int | None = None) -> Ask[Page[AuditEntry]]:
        return Ask("GET", path("audit"), Page[AuditEntry], query={"cursor": cursor, "limit": limit})

    @endpoint
    def metrics(self) -> Ask[bytes]:
        return Ask("GET", "/metrics", bytes)

    @endpoint
    def restart(self) -> Ask[Restarting]:
        """Restart the daemon, and leave its guests running.

        The restart is done once the status has a new `started_at`.
        """
        return Ask("POST", path("restart"), Restarting)

    @download
    def backup(self) -> Chunks:
        """Download a backup: a tar of the daemon's data folder as it is now."""
        return Chunks("POST", path("backup"), bytes)
