"""`pinfold restart`."""

import time
from contextlib import suppress

from pinfold.cli import terminal
from pinfold.cli.terminal import Json
from pinfold.client import Client
from pinfold.link import Unreachable
from pinfold.protocols.api.host import Status
from pinfold.protocols.problems import Problem

WAIT_SECONDS = 60
POLL_SECONDS = 0.1


def restart(as_json: Json = False) -> None:
    """Restart the daemon with the code that is now installed and the current config file.

    Commands, checks and sessions go on, and requests wait meanwhile. It needs an operator's token.
    """
    with Client() as client, terminal.progress("Restarting"):
        host = _await_successor(client, client.host.restart().started_at)
    terminal.show(host, as_json, version=host.version, started=terminal.moment(host.started_at))


def _await_successor(client: Client, old_start: str) -> Status:
    deadline = time.monotonic() + WAIT_SECONDS
    while time.monotonic() < deadline:
        with suppress(Unreachable):
            if (host := client.host.status()).started_at != old_start:
                return host
        time.sleep(POLL_SECONDS)
    detail = f"No new daemon has answered in {WAIT_SECONDS} seconds. The daemon's log says why."
    raise Problem(503, "cannot_start", detail)
