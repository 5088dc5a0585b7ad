"""The floor of free disk. Guests stop at it, and uploads well above it, so that the database has room."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from pinfold.protocols.limits import MB


@dataclass(frozen=True, slots=True)
class DiskFloor:
    #: The setting `sandbox.min_free_mb`.
    mb: int

    def spare_bytes(self, path: Path | str) -> int:
        """What is free above the floor on the filesystem that holds `path`. Negative below it."""
        return shutil.disk_usage(path).free - self.mb * MB

    def capacity_bytes(self, path: Path | str) -> int:
        """What would be free above the floor if the filesystem were empty."""
        return shutil.disk_usage(path).total - self.mb * MB

    def reached(self, path: Path | str) -> bool:
        return self.spare_bytes(path) < 0
