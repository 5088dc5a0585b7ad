"""What a build's two sandboxes share: their program, their egress, and their output to the build's log."""

import json
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import trio

from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.output import GATHER_SECONDS, output_event
from pinfold.daemon.services.events import EventLog
from pinfold.daemon.workers.streams import egress
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.builds.transcript import Transcript
from pinfold.protocols.endings import Exit
from pinfold.protocols.worker.interface import Sandbox
from pinfold.protocols.worker.specs import File, Output, ProcessSpec

IMAGE = "builtin:build"
WORK = "/work"
#: The same in every build, so that the proxy's address never spoils a cached step.
PROXY_PORT = 3128
READ_BYTES = 64 * 1024
#: All output is scanned for the step that it is in. This keeps a flood from taking the event loop.
FLOOD_PAUSE_SECONDS = 0.001
#: What the guests import. None of it needs more than the standard library.
_LIBRARY = (
    "daemon/areas/builds/guest/checkouts.py",
    "daemon/areas/builds/guest/streams.py",
    "isolation/files/contexts.py",
    "protocols/builds/dockerignore.py",
    "protocols/decoding.py",
)


def _program(name: str) -> list[File]:
    """Return the files of a guest program, as a folder that Python can run."""
    places = {f"pinfold/{path}": path for path in _LIBRARY}
    places["__main__.py"] = f"daemon/areas/builds/guest/{name}.py"
    package = resources.files("pinfold")
    return [File(WORK, f"guest/{place}", (package / path).read_bytes()) for place, path in places.items()]


async def run_guest(
    attempt: Attempt,
    box: Sandbox,
    events: EventLog,
    program: str,
    order: Mapping[str, Any],
    env: Mapping[str, str],
    timeout: float,
    transcript: Transcript,
    reachable: Sequence[str],
) -> Exit:
    """Run `guest/PROGRAM.py` to its end."""
    log = attempt.run.job or attempt.run.id
    await box.put([File(WORK, "order.json", json.dumps(order).encode()), *_program(program)])
    notes: list[str] = []

    def refused(endpoint: str) -> None:
        notes.append(f"[Refused {endpoint!r}, which is not in the operator's [egress] build list.]\n")

    async def show(text: str) -> None:
        text += "".join(notes)
        notes.clear()
        if text:
            await events.emit(attempt.tenant, log, output_event(text.encode()))

    async with egress(box, reachable, refused, port=PROXY_PORT) as proxy:
        guest = ProcessSpec(("python3", "-IB", f"{WORK}/guest"), {**proxy, **env}, WORK, timeout)
        process, offset, exit = await attempt.spawn(box, guest), 0, None
        while exit is None:
            chunk = await process.read(Output.STDOUT, offset, READ_BYTES, offset, GATHER_SECONDS)
            offset, exit = offset + len(chunk.data), chunk.exit
            # This uses a thread, since the output is searched for each line of each secret.
            text = await in_thread(transcript.feed, chunk.data) if chunk.data else ""
            await show(text)
            await trio.sleep(GATHER_SECONDS if text and not exit else FLOOD_PAUSE_SECONDS)
    await show(transcript.feed(b""))
    attempt.allow(timeout)  # Collecting a large result can take long.
    return exit
