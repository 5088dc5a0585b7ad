"""Starts a private daemon for a command when no other daemon is running.

The daemon keeps its state and images in the user's cache. Commands that overlap share it. Each holds a shared lock on
one file, and the daemon stops once no command holds the lock, however they ended.
"""

import fcntl
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pinfold import link
from pinfold.cli.terminal import note
from pinfold.client import Client
from pinfold.protocols.places import SOCKET_NAME
from pinfold.protocols.problems import Problem

POLL_SECONDS = 0.01
#: A private daemon serves its one user, so it takes builds too.
_CONFIG = """\
[server]
drain_seconds = 0

[scheduler]
spare_sandboxes = 0

[pools.default]
kinds = ["command", "check", "session", "gate", "build", "sandbox"]

[retention]
days = 1
"""
#: The config that earlier releases wrote. If the user has not changed that file, it is brought up to date.
_EARLIER_CONFIG = _CONFIG.replace(', "sandbox"', "")


def state_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "pinfold" / "private"


@contextmanager
def connect() -> Iterator[Client]:
    """Connect to the running daemon, or start a private one if there is none."""
    if found := link.find():
        with Client(found.url, found.token) as client:
            yield client
        return
    folder = state_dir()
    note(f"pinfold: no daemon is running, so this command starts a private one in {folder}")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (folder / "users").open("a") as users:
        fcntl.flock(users, fcntl.LOCK_SH)
        process = _start(folder)
        try:
            with Client(f"unix:{folder / SOCKET_NAME}", link.read_token(folder)) as client:
                yield client
        finally:
            # The last command to leave waits for the daemon to stop, so that no process is left behind.
            with suppress(BlockingIOError):
                fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
                users.close()
                if process is not None:
                    process.wait()


def _start(folder: Path) -> subprocess.Popen[bytes] | None:
    """Start the private daemon. Return None if another command has already started it."""
    socket, log, config = folder / SOCKET_NAME, folder / "log", folder / "pinfold.toml"
    with (folder / "starting").open("a") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        if link.answers(socket):
            return None
        if not config.exists() or config.read_bytes() == _EARLIER_CONFIG.encode():
            config.write_text(_CONFIG)
        # The launcher, not `python -m`: an AppArmor profile attaches to its path.
        launcher = (
            Path(sys.argv[0])
            if Path(sys.argv[0]).name == "pinfold"
            else Path(sys.executable).with_name("pinfold")
        )
        options = {
            "--config": config,
            "--state-dir": folder,
            "--listen": f"unix:{socket}",
            "--while-locked": folder / "users",
        }
        with log.open("wb") as errors:
            process = subprocess.Popen(
                [launcher.absolute(), "serve", *(f"{name}={value}" for name, value in options.items())],
                stdin=subprocess.DEVNULL,
                stdout=errors,
                stderr=errors,
                start_new_session=True,
            )
        while b"message=ready" not in log.read_bytes():
            if process.poll() is not None:
                cause = log.read_text(errors="replace").strip().removeprefix("pinfold: ")
                raise Problem(503, "cannot_start", f"The private daemon did not start. {cause}")
            time.sleep(POLL_SECONDS)
        return process
