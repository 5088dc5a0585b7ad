"""The session that conformance has with a harness. A script drives it, and no workspace is kept."""

from dataclasses import asdict
from typing import Any

import trio

from pinfold.daemon.areas.harnesses.exercise import ConformanceScript
from pinfold.daemon.areas.sessions.driver import SessionDriver
from pinfold.daemon.areas.sessions.live import LiveSession
from pinfold.protocols.acp.conversation import Bounds
from pinfold.protocols.acp.pins import Pins
from pinfold.protocols.endings import Ending
from pinfold.protocols.limits import MB

#: The whole log is judged in memory.
MAX_EVENTS = 50_000
MAX_LOG_BYTES = 16 * MB
#: An agent that cannot be interrupted gets this long to finish a cancelled turn.
GRACE_SECONDS = 20
#: How long to wait for output after the end of input. No workspace is kept, so nothing else is waited for.
EXIT_SECONDS = 1


class ExerciseDriver(SessionDriver):
    name = "harness exercise"
    #: The script's own state is stored nowhere, so after a restart conformance begins a new session.
    resumable = False
    keeps_files = False

    def bounds(self, pins: Pins) -> Bounds:
        return Bounds(pins.turn_seconds, min(GRACE_SECONDS, pins.turn_seconds), MAX_EVENTS, MAX_LOG_BYTES)

    async def run_script(self, live: LiveSession, pins: Pins, data: dict[str, Any]) -> None:
        taps, exercise = self._gateway.usage.taps, ConformanceScript(self._events, self._gateway, live, pins)
        taps[live.id] = exercise.tap
        try:
            await exercise.run()
            await live.act(lambda talk, now: talk.close(now))
            with trio.move_on_after(EXIT_SECONDS):
                await live.exited.wait()
            live.box.stop(Ending.CANCELLED, None)
        finally:
            del taps[live.id]
            data["trials"] = {name: asdict(trial) for name, trial in exercise.trials.items()}
