"""`pinfold worker run`, which makes this host a worker for a daemon on another host."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pinfold.cli.admin.daemon import ConfigFile, StateFolder, refusals, state_folder
from pinfold.protocols.decoding import Unreadable, decode_text
from pinfold.protocols.problems import Problem

if TYPE_CHECKING:
    from pinfold.protocols.fleet.join import JoinToken

DEFAULT_CACHE_MB = 20 * 1024
#: A join token is about 2,000 bytes long.
MAX_TOKEN_BYTES = 64 * 1024


def read_join_file(path: Path) -> "JoinToken":
    from pinfold.protocols.fleet.join import BadJoinToken, JoinToken

    try:
        with path.open("rb") as file:
            return JoinToken.decode(decode_text(file.read(MAX_TOKEN_BYTES)))
    except OSError as error:
        detail = f"The join file {path} cannot be read: {error.strerror}."
    except Unreadable as error:
        detail = f"{path} holds no join token. It {error}."
    except BadJoinToken as error:
        detail = f"{path} holds no join token. {error}"
    raise Problem(503, "cannot_start", detail)


def run(
    join_file: Annotated[
        Path, typer.Option(metavar="FILE", help="A file that holds the join token from `pinfold worker add`.")
    ],
    state_dir: StateFolder = None,
    config: ConfigFile = None,
    cache_mb: Annotated[
        int,
        typer.Option(
            min=0,
            metavar="MB",
            help="Disk space for caching content that is not in use: half for blobs, half for layers.",
        ),
    ] = DEFAULT_CACHE_MB,
    as_json: Annotated[bool, typer.Option("--json", help="Report a bad token or config as JSON.")] = False,
) -> None:
    """Run sandboxes here for a daemon on another host. SIGTERM stops the worker and ends its guests.

    Of the config file, only the sandbox section and the network section's proxy and no_proxy are used.
    """
    from pinfold.daemon.config import load
    from pinfold.daemon.state import CannotStart, StateDir
    from pinfold.daemon.workers.keeper import keep_worker
    from pinfold.daemon.workers.process import REFUSED, RemoteOptions, WorkerProcess
    from pinfold.isolation.linux import hierarchy

    token = read_join_file(join_file)
    with refusals():
        hierarchy.take_over()
        loaded = load(config)
        settings = loaded.sandbox
        state = StateDir(state_folder(state_dir), settings.scratch_dir)
        # Or it would end the guests of a daemon that is restarting, and trim that daemon's layers.
        if os.path.exists(state.database):
            raise CannotStart(
                f"{state.root} is a daemon's state directory. Give the worker its own --state-dir."
            )
        os.umask(0o022)
        state.lock()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    options = RemoteOptions(state.cache, state.scratch, settings.runtime, settings.min_free_mb, cache_mb)
    if not keep_worker(WorkerProcess(state.root), options, token, loaded.network.upstream):
        raise typer.Exit(REFUSED)
