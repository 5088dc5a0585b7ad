"""The certificate authorities that git hosts are checked against, by the daemon and by git alike."""

import ssl
from pathlib import Path

import trio

from pinfold.daemon.config.builds import BuildSettings
from pinfold.isolation.net import trust
from pinfold.protocols.problems import Problem


def bundle(settings: BuildSettings) -> Path:
    return trust.bundle(settings.ca_file)


async def context(settings: BuildSettings) -> ssl.SSLContext:
    try:
        return await trio.to_thread.run_sync(trust.bundle_context, bundle(settings))
    except OSError:
        detail = (
            "The daemon cannot read its certificate authorities. Ask the operator to check [builds] ca_file."
        )
        raise Problem(503, "authorities_unreadable", detail) from None
