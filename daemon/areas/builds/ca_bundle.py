"""The certificate authorities that git hosts are checked against, by the daemon and by git alike."""

import functools
import ssl
from pathlib import Path

import certifi
import trio

from pinfold.daemon.config.builds import BuildSettings
from pinfold.protocols.problems import Problem


def bundle(settings: BuildSettings) -> Path:
    return settings.ca_file or Path(ssl.get_default_verify_paths().cafile or certifi.where())


@functools.lru_cache(maxsize=1)
def _load(path: Path, modified: int) -> ssl.SSLContext:
    """Cached until the file changes: parsing a whole bundle takes longer than resolving a ref."""
    return ssl.create_default_context(cafile=path)


async def context(settings: BuildSettings) -> ssl.SSLContext:
    path = bundle(settings)
    try:
        return await trio.to_thread.run_sync(lambda: _load(path, path.stat().st_mtime_ns))
    except OSError:
        detail = (
            "The daemon cannot read its certificate authorities. Ask the operator to check [builds] ca_file."
        )
        raise Problem(503, "authorities_unreadable", detail) from None
