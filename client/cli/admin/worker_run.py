"""`pinfold worker run`, which makes this host a worker of a daemon on another."""

import logging
import os
from pathlib import Path
from typing import Annotated

import typer

from pinfold.cli.admin.daemon import ConfigFile, StateFolder, refusals, state_folder
from pinfold.protocols.problems import Problem

DEFAULT_CACHE_MB = 20 * 1024
#: A token takes about 2,000.
MAX_TOKEN_BYTES = 64 * 1024


def run(
    join_file: Annotated[
        Path, typer.Option(metavar="FILE", help="Holds the join token that `pinfold worker add` gave.")
    ],
    state_dir: StateFolder = None,
    config: ConfigFile = None,
    cache_mb: Annotated[
        int,
        typer.Option(min=0, metavar="MB", help="Disk for unused content: half for blobs, half for layers."),
    ] = DEFAULT_CACHE_MB,
    as_json: Annotated[bool, typer.Option("--json", help="Report a bad token or config as JSON.")] = False,
) -> None:
    """Run sandboxes here for a daemon on another host. SIGTERM stops it, and ends its guests.

    Of the config it reads only the sandbox section.
    """
    from pinfold.daemon.config import load
    from pinfold.daemon.state import StateDir
    from pinfold.daemon.workers.keeper import keep_worker
    from pinfold.daemon.workers.process import REFUSED, RemoteOptions, WorkerProcess
    from pinfold.isolation.linux import hierarchy
    from pinfold.protocols.fleet.join import BadJoinToken, JoinToken

    try:
        with join_file.open("rb") as file:
            token = JoinToken.decode(file.read(MAX_TOKEN_BYTES).decode(errors="replace"))
    except OSError as error:
        raise Problem(
            503, "cannot_start", f"The join file {join_file} cannot be read: {error.strerror}."
        ) from None
    except BadJoinToken as error:
        raise Problem(503, "cannot_start", f"{join_file} holds no join token. {error}") from None
    with refusals():
        hierarchy.take_over()
        settings = load(config).sandbox
        state = StateDir(state_folder(state_dir), settings.scratch_dir)
        os.umask(0o022)
        state.lock()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    options = RemoteOptions(state.cache, state.scratch, settings.runtime, settings.min_free_mb, cache_mb)
    if not keep_worker(WorkerProcess(state.root), options, token):
        raise typer.Exit(REFUSED)
