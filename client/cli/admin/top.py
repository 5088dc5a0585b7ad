"""`pinfold top`: the console's first page, in a terminal."""

import sys
import time
from collections import Counter
from datetime import UTC, datetime
from typing import Annotated

import typer

from pinfold.cli import terminal
from pinfold.cli.admin.status import status_lines
from pinfold.cli.runs.runs import summary
from pinfold.cli.terminal import Json, table_lines
from pinfold.client import Client
from pinfold.protocols.api.host import HeldLease, Status
from pinfold.protocols.api.pages import MAX_PAGE
from pinfold.protocols.api.runs import Run

QUEUED_ROWS = 10


def _look(client: Client) -> tuple[Status, list[HeldLease], list[Run]]:
    queued = client.runs.list(state="queued", limit=QUEUED_ROWS).items
    return client.host.status(), client.host.leases(limit=MAX_PAGE).items, queued


def _age(since: str) -> str:
    return f"{max(0, (datetime.now(UTC) - datetime.fromisoformat(since)).total_seconds()):.0f} s"


def _screen(host: Status, leases: list[HeldLease], queued: list[Run]) -> str:
    held = Counter(lease.tenant for lease in leases)
    tables: list[tuple[tuple[str, ...], list[tuple[object, ...]]]] = [
        (
            ("TENANT", "LEASES", "QUEUED"),
            [(name, held[name], count) for name, count in host.queued.items() if count or held[name]],
        ),
        (
            ("RUNNING", "TENANT", "KIND", "SHAPE", "POOL", "RUNNER", "FOR"),
            [(x.run, x.tenant, x.kind, x.shape, x.pool, x.runner[7:19], _age(x.leased_at)) for x in leases],
        ),
        (
            ("QUEUED", "KIND", "SHAPE", "FOR", "WAITS FOR"),
            [(r.id, r.kind, r.shape, _age(r.created_at), summary(r)) for r in queued],
        ),
    ]
    parts = [status_lines(host), *(table_lines(headings, rows) for headings, rows in tables if rows)]
    return "\n\n".join("\n".join(lines) for lines in parts)


def top(
    interval: Annotated[float, typer.Option(min=0.1, metavar="SECONDS")] = 1,
    as_json: Json = False,
) -> None:
    """Watch capacity, leases and the queue until Ctrl-C. Outside a terminal, print them once."""
    with Client() as client:
        if as_json:
            return terminal.print_json(dict(zip(("status", "leases", "queued"), _look(client), strict=True)))
        if not sys.stdout.isatty():
            return print(_screen(*_look(client)))
        from rich.live import Live
        from rich.text import Text

        with Live(screen=True, auto_refresh=False) as live:
            while True:
                live.update(Text(_screen(*_look(client)), no_wrap=True, overflow="ellipsis"), refresh=True)
                time.sleep(interval)
