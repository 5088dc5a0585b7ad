"""Deletes files in the background. A guest may leave a million, and neither a start nor a stop waits for that."""

import logging
import math
import time
from pathlib import Path

import trio

from pinfold.isolation.files import safe_paths

log = logging.getLogger(__name__)

#: What a worker that is told to stop cannot delete in this time, it leaves to the next.
STOP_SECONDS = 1.0


class Patience:
    def __init__(self) -> None:
        self._deadline = math.inf

    def run_out(self) -> None:
        self._deadline = time.monotonic() + STOP_SECONDS

    def check(self) -> None:
        """Raise once the time is up. Pass this to `safe_paths.remove`."""
        if time.monotonic() > self._deadline:
            raise InterruptedError("the worker is stopping")


async def remove_all(paths: list[Path]) -> None:
    """Delete the paths in a thread, and log any failure. Run this as a background task."""
    for path in paths:
        try:
            await trio.to_thread.run_sync(
                safe_paths.remove if path.is_dir() else Path.unlink, path, abandon_on_cancel=True
            )
        except OSError as error:
            log.warning("could not delete %s: %s", path, error)
