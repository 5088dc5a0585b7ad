"""The daemon's own nats-server. It keeps no message, so it lives exactly as long as the daemon that starts it."""

import logging
import os
import re
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import trio

from pinfold.daemon.config.fleet import find_server
from pinfold.daemon.state import CannotStart, write_secret
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.addresses import split_endpoint
from pinfold.protocols.backoff import next_pause
from pinfold.protocols.fleet.nodes import CONFIG_NAME

log = logging.getLogger(__name__)

START_SECONDS = 60
#: A server that misses this many greetings in a row is hung. Probes are counted, not timed, so that a paused daemon
#: does not blame the server.
PROBE_SECONDS, MAX_MISSED_PROBES = 5, 4
#: The kernel kills the server when its parent's thread ends. The shell covers a daemon that died before that was set
#: up.
_TIED_TO_PARENT = ["setpriv", "--pdeathsig", "KILL", "sh", "-c", '[ "$PPID" = "$0" ] && exec "$@"']
_LOG_LINE = re.compile(r"(?:\[\d+\] \[([A-Z]{3})\] )?(.*)")


class NatsServer:
    def __init__(
        self, folder: Path, files: Mapping[str, str], address: str, on_ready: Callable[[], object]
    ) -> None:
        self._address = address
        self._folder = folder
        self._files = files
        self._on_ready = on_ready
        self._has_served = False
        self._refusal: str | None = None
        self._settled = trio.Event()

    async def await_start(self) -> None:
        """Wait for the first server to come up. Raise CannotStart if it does not."""
        await self._settled.wait()
        if self._refusal:
            raise CannotStart(f"The NATS server did not start: {self._refusal}. Check fleet.listen.")

    async def run(self) -> NoReturn:
        """Keep a server running, replacing one that dies or hangs."""
        pause = 0.0
        while True:
            self._has_served = False
            try:
                cause = await self._serve(await in_thread(self._prepare))
            except (OSError, ValueError) as error:
                cause = str(error)
            if not self._settled.is_set():
                self._refusal = cause
                self._settled.set()
                await trio.sleep_forever()
            log.error("the NATS server has stopped; starting another", extra={"fields": {"cause": cause}})
            await trio.sleep(pause := next_pause(0 if self._has_served else pause))

    def _prepare(self) -> str:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        for name, text in self._files.items():
            write_secret(self._folder / name, text)
        return find_server()[0]

    async def _serve(self, program: str) -> str:
        """Run one server until it ends, and return why it ended."""
        # Not trio's `open_process`, which forks on a thread that soon ends.
        with subprocess.Popen(
            [*_TIED_TO_PARENT, str(os.getpid()), program, "-c", CONFIG_NAME],
            cwd=self._folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={"PATH": os.environ.get("PATH", os.defpath)},
            start_new_session=True,  # Ctrl-C must not cut the workers off before the daemon has drained.
        ) as child:
            try:
                assert child.stdout is not None
                async with trio.lowlevel.FdStream(os.dup(child.stdout.fileno())) as output:
                    with trio.move_on_after(START_SECONDS) as patience:
                        async with trio.open_nursery() as nursery:
                            nursery.start_soon(self._probe, patience)
                            said = await self._follow(output, patience)
                            nursery.cancel_scope.cancel()
                if patience.cancelled_caught:
                    return "it did not answer"
            finally:
                child.kill()
        return said or f"it ended with status {child.returncode}"

    async def _probe(self, patience: trio.CancelScope) -> None:
        missed = 0
        while missed < MAX_MISSED_PROBES:
            with trio.move_on_after(PROBE_SECONDS):
                if not self._has_served:
                    await trio.sleep_forever()
                missed += 1
                # A failure to connect is the daemon's own trouble, or else the server's output is about to end.
                with suppress(OSError, trio.BrokenResourceError):
                    async with await trio.open_tcp_stream(*split_endpoint(self._address)) as stream:
                        await stream.receive_some()
                missed = 0
                await trio.sleep_forever()
        patience.cancel()

    async def _follow(self, output: trio.abc.ReceiveStream, patience: trio.CancelScope) -> str | None:
        """Read the server's log, and return its fatal message.

        The rest is debug level: any stranger can cause errors.
        """
        rest, fatal = b"", None
        async for data in output:
            *lines, rest = (rest + data).split(b"\n")
            for level, text in (_LOG_LINE.findall(line.decode(errors="replace"))[0] for line in lines):
                log.debug("%s", text, extra={"fields": {"from": "nats-server"}})
                if level in ("FTL", ""):
                    fatal = fatal or text
                elif text == "Server is ready":
                    patience.deadline, self._has_served = float("inf"), True
                    self._settled.set()
                    self._on_ready()
        return fatal
