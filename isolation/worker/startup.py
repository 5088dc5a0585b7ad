"""How a worker's process begins, on the daemon's host or on another."""

import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from pinfold.isolation.linux import bootstrap

#: The worker's exit status when another try would not help.
REFUSED = 2
#: Threads create and remove sandboxes. At the default 5 ms, one would hold up the replies for a short run.
GIL_SWITCH_SECONDS = 0.0002


def parser() -> ArgumentParser:
    parser = ArgumentParser("pinfold-worker")
    for name, kind in {
        "lock-fd": int,
        "min-free-mb": int,
        "cache": Path,
        "scratch": Path,
        "runtime": str,
    }.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    return parser


def take_lock(fd: int) -> None:
    os.pwrite(fd, b"%d\n" % os.getpid(), 0)
    os.set_inheritable(fd, False)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def enter(options: Namespace) -> bootstrap.HostEnvironment:
    """Set up the worker's process. Call this before starting any thread. Raises UnsupportedHost."""
    host = bootstrap.enter(options.cache, options.scratch)
    sys.setswitchinterval(GIL_SWITCH_SECONDS)
    return host
