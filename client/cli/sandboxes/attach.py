"""Connects a process in a sandbox to this command's streams, signals and terminal."""

import base64
import json
import os
import queue
import select
import signal
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pinfold.link import Unreachable
from pinfold.protocols.api.sandboxes import ProcessEnd
from pinfold.protocols.problems import Problem
from pinfold.protocols.tolerance import read_reply
from pinfold.resources.inside import Inside
from pinfold.wire import SyncWire

_INPUT_BYTES = 256 * 1024
#: The signal that the process gets for each one that this command gets. Ctrl-\ ends a process that ignores Ctrl-C.
_PASSED = {
    signal.SIGINT: signal.SIGINT,
    signal.SIGTERM: signal.SIGTERM,
    signal.SIGHUP: signal.SIGHUP,
    signal.SIGQUIT: signal.SIGKILL,
}
#: Resets what an interrupted full-screen program leaves set: screen, cursor, colours, mouse, paste and key modes.
_PLAIN_SCREEN = b"\x1b[?1047l\x1b[?25h\x1b[0m\x1b[?1000;1002;1003;1006;2004;1l\x1b>"


def terminal_size() -> dict[str, int]:
    columns, rows = os.get_terminal_size(0)
    return {"columns": columns or 80, "rows": rows or 24}


@contextmanager
def _raw() -> Iterator[None]:
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        with suppress(termios.error):  # The terminal may have hung up.
            termios.tcsetattr(0, termios.TCSADRAIN, before)


def _write(descriptor: int, data: bytes) -> None:
    while data:
        select.select([], [descriptor], [])
        data = data[os.write(descriptor, data) :]


class Attached:
    """Runs one attached process. The main thread only waits on a queue, so blocked I/O cannot delay a signal."""

    def __init__(self, sandboxes: Inside[SyncWire], sandbox_id: str) -> None:
        self._sandboxes, self._id = sandboxes, sandbox_id
        self._process = ""
        #: Receives signals, and finally the process's end or an error.
        self._news = queue.SimpleQueue[int | ProcessEnd | Exception]()
        #: Bytes of output that were gone before they could be read.
        self.dropped = 0

    def run(self, request: dict[str, Any]) -> ProcessEnd:
        """Start the process that `request`, a `NewProcess`, describes, and stay attached until it ends."""
        self._sandboxes.processes(self._id)  # Ctrl-C still ends a wait for the sandbox itself.
        for number in _PASSED:
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, lambda number, _: self._news.put(number))
        if is_terminal := bool(request.get("terminal")):
            signal.signal(signal.SIGWINCH, lambda number, _: self._news.put(number))
        self._process = self._sandboxes.start(self._id, request).id
        if not is_terminal:
            return self._attend(request["stdin"], is_terminal)
        end = None
        with _raw():
            try:
                return (end := self._attend(True, is_terminal))
            finally:
                if end is None or end.ending != "exited":
                    with suppress(OSError):
                        _write(1, _PLAIN_SCREEN)

    def _attend(self, stdin: bool, is_terminal: bool) -> ProcessEnd:
        self._in_thread(self._show_output)
        if stdin:
            self._in_thread(lambda: self._send_input(is_terminal))
        try:
            while not isinstance(news := self._news.get(), ProcessEnd):
                if isinstance(news, Exception):
                    raise news
                if news == signal.SIGWINCH:
                    with suppress(Problem, OSError):
                        self._sandboxes.resize(self._id, self._process, **terminal_size())
                else:  # An interactive shell ignores the others.
                    number = (
                        signal.SIGHUP
                        if is_terminal and news != signal.SIGQUIT
                        else _PASSED[signal.Signals(news)]
                    )
                    self._sandboxes.signal(self._id, self._process, number)
        except Exception:
            with suppress(Problem):
                self._sandboxes.signal(self._id, self._process, signal.SIGKILL)
            raise
        return news

    def _in_thread(self, work: Callable[[], None]) -> None:
        def report() -> None:
            signal.pthread_sigmask(signal.SIG_BLOCK, [*_PASSED, signal.SIGWINCH])
            try:
                work()
            except Exception as error:
                self._news.put(error)

        threading.Thread(target=report, daemon=True).start()

    def _show_output(self) -> None:
        for event in self._sandboxes.events(self._id, self._process):
            data = event.data
            if event.type in ("stdout", "stderr"):
                content = base64.b64decode(data["base64"]) if "base64" in data else data["text"].encode()
                _write(1 if event.type == "stdout" else 2, content)
            elif event.type == "dropped":
                self.dropped += data["bytes"]
            elif event.type == "exit":
                return self._news.put(read_reply(ProcessEnd, json.dumps(data).encode()))
        raise Problem(409, "call_interrupted", "The sandbox stopped before the command had ended.")

    def _send_input(self, is_terminal: bool) -> None:
        data = b"more"
        while data:
            select.select([0], [], [])
            data = os.read(0, _INPUT_BYTES)
            try:
                self._sandboxes.input(self._id, self._process, data, close=not data)
            except Problem as problem:
                if problem.code == "input_closed":
                    return
                # At a terminal, the user sees that keys were lost during a restart of the daemon. Lost piped input
                # would go unnoticed.
                if not (is_terminal and isinstance(problem, Unreachable)):
                    raise
