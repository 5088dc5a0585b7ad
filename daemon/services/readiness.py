"""Whether the daemon accepts work, and whether the disks have room to start it."""

from pinfold.daemon.services.disk import DiskSpace
from pinfold.protocols.problems import Problem
from pinfold.store.store import StorageUnavailable


class Readiness:
    def __init__(self, data: DiskSpace, scratch: DiskSpace) -> None:
        self.data = data
        self._scratch = scratch
        self.draining = False

    def check_not_draining(self) -> None:
        if self.draining:
            raise Problem(503, "draining", "The daemon is stopping. Retry when it is back.", retry_after=5)

    def check_accepting(self) -> None:
        """Refuse new work that the daemon could not see through."""
        self.check_not_draining()
        if cause := self.data.shortage():
            raise StorageUnavailable(cause)

    def reason_to_wait(self, tenant: str | None = None) -> str | None:
        """Why the tenant's runs should not start now or, without a tenant, why nobody's should."""
        if tenant is None:
            return _when_full(self.data)
        if self.data.is_overdrawn(tenant):
            return (
                "The host's disk is nearly full, and this tenant has added its share of what is left. "
                "Its runs start by themselves when there is room: delete blobs or images, or ask the operator."
            )
        return None

    def reason_to_avoid_host(self) -> str | None:
        """Why nobody's runs should start on the daemon's own host."""
        return _when_full(self._scratch)


def _when_full(disk: DiskSpace) -> str | None:
    cause = disk.shortage()
    return (
        f"The host's disk is full ({cause}). Runs start by themselves when there is room." if cause else None
    )
