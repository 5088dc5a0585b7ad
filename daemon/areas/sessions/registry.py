"""The sessions that are running, each until the transaction that finishes it."""

from pinfold.daemon.areas.sessions.live import LiveSession
from pinfold.daemon.services.tasks import Tasks
from pinfold.daemon.services.use import Use
from pinfold.protocols.acp.events import End, Reason, TurnOutcome
from pinfold.protocols.keyed import ByKey

STOPPING = End(Reason.LOST, "The daemon was stopped.", TurnOutcome.LOST)


class LiveSessions:
    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._by_id: dict[str, LiveSession] = {}
        #: By id: those who follow a session's events. They may begin before it runs.
        self.readers = ByKey[str, Use](Use)

    def add(self, live: LiveSession) -> None:
        self._by_id[live.id] = live

    def get(self, session_id: str) -> LiveSession | None:
        return self._by_id.get(session_id)

    def remove(self, session_id: str) -> None:
        self._by_id.pop(session_id, None)

    def close_all(self) -> None:
        """The daemon is stopping: ask each session to end."""
        for live in self._by_id.values():
            self._tasks.spawn(live.act, lambda talk, now: talk.close(now, STOPPING))
