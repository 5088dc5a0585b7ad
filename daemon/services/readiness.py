"""Whether the daemon accepts work."""

from pathlib import Path

from pinfold.isolation.files.space import DiskFloor
from pinfold.protocols.problems import Problem
from pinfold.store.store import StorageUnavailable


class Readiness:
    def __init__(self, data_dir: Path, floor: DiskFloor) -> None:
        self._data_dir = data_dir
        self._floor = floor
        self.draining = False

    def check_not_draining(self) -> None:
        if self.draining:
            raise Problem(503, "draining", "The daemon is stopping. Retry when it is back.", retry_after=5)

    def check_accepting(self) -> None:
        """Refuse new work that the daemon could not see through."""
        self.check_not_draining()
        if self._floor.reached(self._data_dir):
            raise StorageUnavailable(f"less than sandbox.min_free_mb, {self._floor.mb} MB, is free")
