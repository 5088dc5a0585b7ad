"""E2B's two ways to watch a folder: a stream, and a watcher that is polled."""

import posixpath
from collections.abc import AsyncGenerator
from contextlib import suppress

import trio
from quart import Response

from pinfold.daemon.areas.e2b import wire
from pinfold.daemon.areas.e2b.filesystem import AT, Path, place, view
from pinfold.daemon.areas.e2b.inside import Inside
from pinfold.daemon.areas.e2b.wire import Json, Message, reply
from pinfold.daemon.areas.sandboxes import files
from pinfold.daemon.areas.sandboxes.live import MAX_CALLS, LiveSandbox
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import Routes
from pinfold.daemon.http.streams import HEARTBEAT_SECONDS
from pinfold.daemon.services.tasks import Tasks
from pinfold.protocols.api.sandboxes import MAX_DEPTH
from pinfold.protocols.ids import new_id
from pinfold.protocols.problems import Problem, not_found

#: The most watchers in one sandbox. Each counts as one of its calls, so forgotten ones must leave room for others.
MAX_WATCHERS = MAX_CALLS // 2
UNPOLLED_SECONDS = 3600
#: A poll ends once no change has come for this long, so that it includes the changes of a call that just returned.
QUIET_SECONDS = 0.2
POLL_SECONDS, POLL_EVENTS = 1, 1000
_TYPES = {
    "created": "EVENT_TYPE_CREATE",
    "written": "EVENT_TYPE_WRITE",
    "changed": "EVENT_TYPE_CHMOD",
    "removed": "EVENT_TYPE_REMOVE",
    "moved_away": "EVENT_TYPE_RENAME",
}


class NewWatcher(Path):
    recursive: bool = False
    include_entry: bool = False


class Named(Message):
    watcher_id: str


class Watcher:
    def __init__(self, live: LiveSandbox, user: str | None, watch: files.Watch, with_entries: bool) -> None:
        self.live = live
        self._user = user
        self._watch = watch
        self._with_entries = with_entries
        self.close = watch.close
        self.polling = trio.Lock()
        #: Cancelling this ends a watcher that is polled.
        self.life = trio.CancelScope()

    async def take(self, seconds: float) -> Json | None:
        if (change := await self._watch.take(seconds)) is None:
            return None
        event: Json = {
            "name": posixpath.relpath(change.path, self._watch.folder),
            "type": _TYPES[change.change],
        }
        if self._with_entries and change.change not in ("removed", "moved_away"):
            with suppress(Problem):  # The file may be gone by now.
                event["entry"] = view(await files.simple(self.live, self._user, "stat", change.path))
        return event


async def _events(watcher: Watcher) -> AsyncGenerator[bytes, None]:
    yield wire.frame({"start": {}})
    while True:
        event = await watcher.take(HEARTBEAT_SECONDS)
        yield wire.frame({"filesystem": event} if event else {"keepalive": {}})


def routes(inside: Inside, tasks: Tasks) -> Routes:
    api = Routes("E2B")
    polled: dict[LiveSandbox, dict[str, Watcher]] = {}

    async def _open(call: Call, body: NewWatcher) -> Watcher:
        at, live = place(call, body.path, MAX_DEPTH if body.recursive else 1), await inside.enter(call)
        return Watcher(live, at.user, await files.watch(live, at.user, at.path, at.depth), body.include_entry)

    async def _keep(watcher_id: str, watcher: Watcher) -> None:
        with watcher.life:
            while not watcher.live.stopping:
                await trio.sleep(HEARTBEAT_SECONDS)
        del polled[watcher.live][watcher_id]
        if not polled[watcher.live]:
            del polled[watcher.live]
        watcher.close()

    async def _find(call: Call, body: Named) -> Watcher:
        if (watcher := polled.get(await inside.enter(call), {}).get(body.watcher_id)) is None:
            raise not_found("watcher", body.watcher_id)
        return watcher

    @api.post(f"{AT}/WatchDir", download=wire.STREAM)
    async def watch(call: Call, body: NewWatcher) -> Response:
        watcher = await _open(call, body)
        call.afterwards(watcher.close)
        return inside.stream(call, watcher.live, _events(watcher))

    @api.post(f"{AT}/CreateWatcher")
    async def create_watcher(call: Call, body: NewWatcher) -> Response:
        watcher = await _open(call, body)
        if len(others := polled.setdefault(watcher.live, {})) == MAX_WATCHERS:
            watcher.close()
            raise Problem(429, "too_many_calls", f"The sandbox has {MAX_WATCHERS} watchers. Stop one first.")
        others[watcher_id := new_id("wat")] = watcher
        watcher.life.deadline = trio.current_time() + UNPOLLED_SECONDS
        tasks.spawn(_keep, watcher_id, watcher)
        return reply({"watcherId": watcher_id})

    @api.post(f"{AT}/GetWatcherEvents")
    async def poll(call: Call, body: Named) -> Response:
        watcher = await _find(call, body)
        watcher.life.deadline = trio.current_time() + UNPOLLED_SECONDS
        events: list[Json] = []
        async with watcher.polling:
            until = trio.current_time() + POLL_SECONDS
            while len(events) < POLL_EVENTS and trio.current_time() < until:
                if (event := await watcher.take(QUIET_SECONDS)) is None:
                    break
                events.append(event)
        return reply({"events": events})

    @api.post(f"{AT}/RemoveWatcher")
    async def remove_watcher(call: Call, body: Named) -> Response:
        (await _find(call, body)).life.cancel()
        return reply({})

    return api
