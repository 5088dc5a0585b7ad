"""What a build's two sandboxes share: their program, their way out, and their place in the build's log."""

import json
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import trio

from pinfold.daemon.engine.attempt import Attempt
from pinfold.daemon.engine.output import DISCARD_PAUSE_SECONDS, GATHER_SECONDS, output_event
from pinfold.daemon.services.events import EventLog
from pinfold.isolation.net.proxy import proxy_environment, serve_proxy
from pinfold.protocols.addresses import AllowList
from pinfold.protocols.builds.transcript import Transcript
from pinfold.protocols.endings import Exit

IMAGE = "builtin:build"
WORK = "/work"
#: The same in every build, so that the proxy's address never spoils a cached step.
PROXY_PORT = 3128


async def run_guest(
    attempt: Attempt,
    events: EventLog,
    program: str,
    order: Mapping[str, Any],
    env: Mapping[str, str],
    timeout: float,
    transcript: Transcript,
    reachable: Sequence[str],
) -> Exit:
    """Run `guest/PROGRAM.py` in the attempt's sandbox. However this ends, the guest is dead."""
    box, build = attempt.box, attempt.run.job
    assert box is not None, "ask for a sandbox first"
    assert build is not None
    work = box.folder(WORK)
    (work / "order.json").write_text(json.dumps(order))
    (work / "guest.py").write_bytes((resources.files(__package__) / "guest" / f"{program}.py").read_bytes())
    listed = AllowList(reachable)
    door, notes = await box.door(PROXY_PORT), list[str]()

    async def relay() -> None:
        while True:
            data = await box.stdout.receive_some()
            text = transcript.feed(bytes(data)) + "".join(notes)
            notes.clear()
            if text:
                await events.emit(attempt.tenant, build, output_event(text.encode()))
            if not data:
                return
            await trio.sleep(GATHER_SECONDS if text else DISCARD_PAUSE_SECONDS)

    def refused(endpoint: str) -> None:
        notes.append(f"[Refused {endpoint!r}, which is not in the operator's [egress] build list.]\n")

    try:
        async with trio.open_nursery() as proxy:
            proxy.start_soon(serve_proxy, door, listed, refused)
            argv = ["python3", "-I", f"{WORK}/guest.py"]
            await attempt.start(argv, {**env, **proxy_environment(door)}, WORK, timeout)
            async with trio.open_nursery() as reader:
                reader.start_soon(relay)
                exit = await box.wait(timeout)
            proxy.cancel_scope.cancel()
    finally:
        with trio.CancelScope(shield=True):
            await box.wait(0)
    attempt.allow(timeout)  # Collecting takes as long as there is to collect.
    return exit
