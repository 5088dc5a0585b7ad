"""The one use of aiosqlite's internals. It has no public way to run a whole function on a connection's thread."""

from collections.abc import Callable

import aiosqlite


def run_on_thread(connection: aiosqlite.Connection, function: Callable[[], object]) -> None:
    """Queue `function` behind the connection's other work, and return at once. What it raises is dropped."""
    # No future: aiosqlite would answer it through an asyncio loop, which costs two more thread switches.
    connection._tx.put_nowait((None, function))
