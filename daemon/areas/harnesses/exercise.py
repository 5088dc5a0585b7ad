"""The conversation that conformance has with a harness: plain turns, then each declared capability.

It asks only for what an agent that knows nothing of Pinfold would do anyway. To catch a turn in the middle,
it holds that turn's model call at the gateway, so no step depends on how fast the harness is.
"""

import json
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import trio

from pinfold.daemon.areas.sessions.live import LiveSession
from pinfold.daemon.services.events import EventLog
from pinfold.daemon.services.gateway.gateway import Gateway
from pinfold.protocols.acp import capabilities, events, grammar
from pinfold.protocols.acp.capabilities import Trial, shown
from pinfold.protocols.acp.framing import Json, dump, member
from pinfold.protocols.acp.pins import WORKSPACE, Pins
from pinfold.protocols.gateway import mcp, scripted
from pinfold.protocols.problems import Problem

#: Lets output that trails a reply arrive before the next prompt would make it look in order.
SETTLE_SECONDS = 0.1
#: How long a cancel or a steer has to be answered while the model is held.
HOLD_SECONDS = 3

_NO_CALL = Trial(False, "The turn made no model call, so it could not be caught in the middle.")
_PLACE = {"cwd": WORKSPACE, "mcpServers": []}
#: These are in an order that leaves the session usable for as long as possible.
_REQUESTS: dict[str, tuple[str, Json]] = {
    "session_list": ("session/list", {}),
    "session_load": ("session/load", _PLACE),
    "session_resume": ("session/resume", _PLACE),
    "session_close": ("session/close", {}),
    "session_delete": ("session/delete", {}),
    "logout": ("logout", {}),
}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


class ConformanceScript:
    def __init__(self, log: EventLog, gateway: Gateway, live: LiveSession, pins: Pins) -> None:
        self._declared: list[str] = []
        self.trials: dict[str, Trial] = {}
        self._log, self._gateway, self._live, self._pins = log, gateway, live, pins
        #: Text to look for in model calls, and whether it has been seen.
        self._sought, self._seen = "", False
        self._held, self._release = trio.Event(), trio.Event()
        self._release.set()
        self._messages: list[Json] = []

    async def tap(self, body: bytes) -> None:
        self._seen |= self._sought.encode() in body
        self._held.set()
        await self._release.wait()

    async def run(self) -> None:
        """Run the script. It waits for ever on a harness that has died, so the caller must cancel it then."""
        ready = await self._until(lambda kind, _: kind == events.READY)
        self._declared = capabilities.declared(ready[-1][1]["initialize"])
        # Once the session is over nothing more can be sent, and its log says why.
        with suppress(Problem):
            for turn in range(grammar.PLAIN_TURNS):
                await self._turn(
                    _text(f"This is conformance turn {turn + 1}. Reply with one short sentence.")
                )
            if "mcp_http" in self._declared:
                self.trials["mcp_http"] = await self._tools()
            for name, (block, mark) in capabilities.ATTACHMENTS.items():
                if name in self._declared:
                    self._sought, self._seen = mark, False
                    await self._turn(_text("Describe the attachment in a few words."), block)
                    self.trials[name] = shown(self._seen, "The attachment did not reach the model.")
            if "steering" in self._declared:
                self.trials["steering"] = await self._steering()
            if "subagents" in self._declared:
                await self._turn(_text("Delegate to a subagent: have it reply with one short sentence."))
                self.trials["subagents"] = capabilities.of_subagents(self._messages)
            self.trials["interrupt"] = await self._interrupt()
            for name, (method, params) in _REQUESTS.items():
                if name in self._declared:
                    # This result stands if the request kills the harness.
                    self.trials[name] = capabilities.of_reply(method, None)
                    self.trials[name] = capabilities.of_reply(method, await self._ask(method, params))

    async def _until(self, last: Callable[[str, Json], bool]) -> list[tuple[str, Json]]:
        """The session's log from its start, up to the first event that is `last`."""
        log = []
        with self._log.follow(self._live.tenant, self._live.id) as follower:
            async for batch in follower:
                for event in batch:
                    log.append((event.type, json.loads(event.data)))
                    if last(*log[-1]):
                        return log
        raise AssertionError("a session's log ends only after its exercise")

    async def _turn(self, *blocks: Json) -> Json:
        """Run a turn, and return the data of its last event. The agent's messages are left in `_messages`."""
        turn = await self._live.act(lambda talk, now: talk.prompt(list(blocks), now))
        log = await self._until(lambda kind, data: kind == events.TURN_ENDED and data["turn"] == turn)
        start, ending = log.index((events.TURN_STARTED, {"turn": turn})), log[-1][1]
        self._messages = [data for kind, data in log[start:] if kind == events.RECEIVED]
        await trio.sleep(SETTLE_SECONDS)
        if ending["outcome"] == events.TurnOutcome.TIMEOUT:
            await self._live.act(lambda talk, now: talk.close(now))
        return ending

    async def _ask(self, method: str, params: Json) -> Json | None:
        with trio.move_on_after(self._pins.turn_seconds), suppress(Problem):
            sent = await self._live.act(lambda talk, now: talk.request(method, params, now))
            log = await self._until(
                lambda kind, data: kind == events.RECEIVED and "method" not in data and data["id"] == sent
            )
            return log[-1][1]
        return None

    @asynccontextmanager
    async def _stalled(self, ending: Json, over: trio.Event) -> AsyncIterator[bool]:
        """Start a turn, and yield whether it is now waiting for the model.

        The turn has ended once the block is left.
        """

        async def turn() -> None:
            with suppress(Problem):
                ending.update(await self._turn(_text("Count from one to twenty, in words.")))
            over.set()
            self._held.set()

        self._held, self._release = trio.Event(), trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(turn)
            await self._held.wait()
            try:
                yield not over.is_set()
            finally:
                self._release.set()

    async def _tools(self) -> Trial:
        if not self._pins.grants:
            return Trial(False, "The release is registered without MCP.")
        self._sought, self._seen = mcp.PROBE_DESCRIPTION, False
        await self._turn(_text(scripted.order(mcp.PROBE_TOOL, {"word": secrets.token_hex(4)})))
        served = await self._gateway.served_a_tool_call(self._live.tenant, self._live.id)
        why = f"{mcp.SERVER_NAME} served no call, whatever the harness may have said."
        return shown(served, why if self._seen else f"{why} The model was never shown the tool.")

    async def _steering(self) -> Trial:
        self._sought, self._seen = f"heron{secrets.token_hex(4)}", False
        prompt, replies, answered = [_text(f"Also say the word {self._sought}.")], [], trio.Event()

        async def steer() -> None:
            replies.append(await self._ask(capabilities.STEER, {"prompt": prompt}))
            answered.set()

        async with trio.open_nursery() as nursery, self._stalled({}, trio.Event()) as stalled:
            if stalled:
                nursery.start_soon(steer)
                with trio.move_on_after(HOLD_SECONDS):
                    await answered.wait()
        if not replies:
            return _NO_CALL
        if not (trial := capabilities.of_reply(capabilities.STEER, replies[0])).realized:
            return trial
        return shown(self._seen or self._sought in dump(self._messages), "The turn did not use the new text.")

    async def _interrupt(self) -> Trial:
        ending: Json = {}
        async with self._stalled(ending, over := trio.Event()) as stalled:
            if stalled:
                await self._live.act(lambda talk, now: talk.cancel(now))
                with trio.move_on_after(HOLD_SECONDS):
                    await over.wait()
            prompt = over.is_set()
        if not stalled:
            return _NO_CALL
        if (reason := member(ending, "stop_reason")) != "cancelled":
            detail = f"A cancelled turn ended with {grammar.quote(reason)}, not with 'cancelled'."
            return Trial(False, detail, broken="interrupt" in self._declared)
        return shown(prompt, "It answered the cancel only once the model had answered.")
