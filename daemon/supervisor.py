"""The main process of a systemd unit. It runs the daemon as a child, and starts it again when it dies or hangs.

systemd kills every process of a unit when the main one ends, so the main one does as little as it can. It
outlives upgrades, so what it hears from a daemon, in `_hear`, must keep its meaning.
"""

import ctypes
import logging
import math
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from pinfold.daemon import logs, systemd

log = logging.getLogger("pinfold.daemon.supervisor")

#: The exit status for a bad config or an unfit host, which another try would not mend.
CANNOT_START = 2
#: After this many daemons in a row die before serving for `STEADY_SECONDS`, systemd starts the unit afresh.
MAX_FAILURES, STEADY_SECONDS = 5, 10
#: The time limit on each daemon's start. The first has the unit's `TimeoutStartSec` instead.
START_SECONDS = 300
#: How long a worker that the last daemon left has to end its guests. Then it is killed.
STOP_SECONDS = 30
TICK_SECONDS = 1.0
_STOP = {signal.SIGTERM, signal.SIGINT}
_FORWARDED = {*_STOP, signal.SIGHUP, signal.SIGUSR2}
_PR_SET_CHILD_SUBREAPER = 36


def become() -> NoReturn:
    """Replace this process, and all that it has imported, with a supervisor of the command that started it."""
    os.execv(sys.executable, [sys.executable, "-P", "-m", __name__, sys.executable, *sys.orig_argv[1:]])


class Supervisor:
    def __init__(self, command: list[str]) -> None:
        self._command = command
        self._listeners = systemd.listen_fds()
        self._inbox, self._outbox = socket.socketpair(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._patience = systemd.watchdog_seconds() or math.inf
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup)
        for number in (*_FORWARDED, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED)
        #: Signals wait here while a daemon starts, since they would kill it.
        self._held: set[int] = set()
        self._ready_at = self._deadline = math.inf
        self._has_served = self._stopping = False

    def run(self) -> int:
        """Keep a daemon running, and return the unit's exit status."""
        failures = 0
        while True:
            status = self._watch(self._start())
            if status in (0, CANNOT_START) or self._stopping:
                return 0 if -status in _STOP else status if status >= 0 else 128 - status
            failures = 1 if time.monotonic() - self._ready_at >= STEADY_SECONDS else failures + 1
            fields = {"fields": {"status": status}}
            if failures == MAX_FAILURES:
                log.error("the daemon died %d times in a row; giving up", failures, extra=fields)
                return 1
            log.error("the daemon died; starting another", extra=fields)
            self._await_ready()

    def _start(self) -> int:
        if pid := os.fork():
            return pid
        try:
            environment = systemd.supervised(self._outbox) | systemd.pass_on(self._listeners)
            os.execve(self._command[0], self._command, environment)
        finally:
            os._exit(127)

    def _await_ready(self) -> None:
        self._ready_at = math.inf
        self._deadline = time.monotonic() + START_SECONDS
        systemd.notify("STATUS=Starting the daemon")

    def _watch(self, daemon: int) -> int:
        """Watch a daemon until it has ended. Return its exit status, or minus its signal."""
        tick = min(TICK_SECONDS, self._patience / systemd.PINGS_PER_DEADLINE)
        while True:
            if self._patience < math.inf:
                systemd.notify("WATCHDOG=1")
            select.select([self._signals, self._inbox.fileno()], [], [], tick)
            ended = _reap()
            with suppress(BlockingIOError):
                while True:
                    self._hear(self._inbox.recv(4096).decode())
            with suppress(BlockingIOError):
                self._held |= _FORWARDED & set(os.read(self._signals, 4096))
            if self._held & _STOP:
                self._stopping, self._held = True, self._held & _STOP
            if daemon in ended:
                return ended[daemon]
            # Until a daemon has served there are no guests to drain, so a stop need not wait.
            if self._ready_at < math.inf or (self._stopping and not self._has_served):
                while self._held:
                    os.kill(daemon, self._held.pop())
            if time.monotonic() > self._deadline:
                log.error("the daemon hangs; killing it")
                os.kill(daemon, signal.SIGKILL)
                self._deadline = math.inf

    def _hear(self, message: str) -> None:
        state = message.partition("\n")[0]
        if state == "RELOADING=1":
            return self._await_ready()
        if state == "READY=1":
            self._ready_at, self._has_served = time.monotonic(), True
        self._stopping |= state == "STOPPING=1"
        if self._ready_at < math.inf:  # A stop has the unit's `TimeoutStopSec`.
            self._deadline = math.inf if self._stopping else time.monotonic() + self._patience
        if state != "WATCHDOG=1":
            systemd.notify(message)


def _reap() -> dict[int, int]:
    ended = {}
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def _children() -> set[int]:
    found = set()
    for status in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if b"\nPPid:\t%d\n" % os.getpid() in (status / "status").read_bytes():
                found.add(int(status.name))
    return found


def _end_orphans() -> None:
    deadline, told = time.monotonic() + STOP_SECONDS, set[int]()
    while children := _children():
        late = time.monotonic() > deadline
        for pid in children if late else children - told:
            os.kill(pid, signal.SIGKILL if late else signal.SIGTERM)
        told = children
        time.sleep(0.05)
        _reap()


def main(command: list[str]) -> int:
    logs.configure("info", "--json" in command)
    # So the worker of a daemon that died becomes this process's child.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    status = Supervisor(command).run()
    if _children():
        systemd.notify("STOPPING=1")
        _end_orphans()
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
