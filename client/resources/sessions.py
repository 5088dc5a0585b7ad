"""Routes for sessions."""

from collections.abc import Mapping, Sequence
from typing import IO, Any

from pinfold.asks import Ask, Body, Chunks, path
from pinfold.protocols.api.pages import Event, Page
from pinfold.protocols.api.sessions import Listing, SentRequest, Session, Turn
from pinfold.resource import Resource, W, download, endpoint, stream
from pinfold.resources.inside import Inside


class InsideSessions(Inside[W]):
    _nouns = "sessions"


class Sessions(Resource[W]):
    @property
    def inside(self) -> InsideSessions[W]:
        """The methods for commands, files and ports in a session's sandbox. They are the same as a kept sandbox's."""
        return InsideSessions(self._wire)

    @endpoint
    def create(self, session: Body, *, wait: float | None = None) -> Ask[Session]:
        """Open a session from a `NewSession`, and wait up to `wait` seconds for it to be ready."""
        return Ask("POST", path("sessions"), Session, session, {"wait": wait})

    @endpoint
    def get(self, session_id: str, *, wait: float | None = None) -> Ask[Session]:
        return Ask("GET", path("sessions", session_id), Session, query={"wait": wait})

    @endpoint
    def list(
        self,
        *,
        conversation: str | None = None,
        labels: Mapping[str, str] | None = None,
        person: str | None = None,
        cursor: str | None = None,
        limit: int | None = None,
    ) -> Ask[Page[Session]]:
        label = [f"{key}={value}" for key, value in (labels or {}).items()]
        query = {
            "conversation": conversation,
            "label": label,
            "person": person,
            "cursor": cursor,
            "limit": limit,
        }
        return Ask("GET", path("sessions"), Page[Session], query=query)

    @stream
    def events(self, session_id: str, *, after: int = 0) -> Ask[Event]:
        return Ask("GET", path("sessions", session_id, "events"), Event, query={"after": after})

    @endpoint
    def prompt(self, session_id: str, prompt: str | Sequence[Mapping[str, Any]]) -> Ask[Turn]:
        """Start a turn with text or ACP content blocks. Its output is in `events`."""
        body = {"text" if isinstance(prompt, str) else "prompt": prompt}
        return Ask("POST", path("sessions", session_id, "prompts"), Turn, body)

    @endpoint
    def cancel(self, session_id: str) -> Ask[Session]:
        """Cancel the open turn. The session goes on."""
        return Ask("POST", path("sessions", session_id, "cancel"), Session)

    @endpoint
    def answer(self, session_id: str, permission: int, option_id: str | None) -> Ask[Session]:
        place = path("sessions", session_id, "permissions", str(permission))
        return Ask("POST", place, Session, {"option_id": option_id})

    @endpoint
    def request(self, session_id: str, method: str, params: Mapping[str, Any]) -> Ask[SentRequest]:
        """Send the agent any other ACP request. Its reply is in `events`."""
        body = {"method": method, "params": params}
        return Ask("POST", path("sessions", session_id, "requests"), SentRequest, body)

    @endpoint
    def close(self, session_id: str) -> Ask[Session]:
        return Ask("POST", path("sessions", session_id, "close"), Session)

    @endpoint
    def remove(self, session_id: str) -> Ask[Session]:
        """Delete a session, with its log and files. A running session is killed first."""
        return Ask("DELETE", path("sessions", session_id), Session)

    @download
    def workspace(self, session_id: str) -> Chunks:
        """Download the whole workspace as a tar."""
        return Chunks("GET", path("sessions", session_id, "workspace"), bytes)

    @download
    def patch(self, session_id: str) -> Chunks:
        """The changes since the conversation began, for `git apply`."""
        return Chunks("GET", path("sessions", session_id, "patch"), bytes)

    @endpoint
    def list_files(
        self, session_id: str, also: Sequence[str] = (), *, ignore_files: bool = False
    ) -> Ask[Listing]:
        place = path("sessions", session_id, "workspace", "list")
        return Ask("POST", place, Listing, {"paths": also}, {"ignore_files": ignore_files or None})

    @download
    def read_files(self, session_id: str, paths: Sequence[str]) -> Chunks:
        """Download these paths of the workspace as a tar."""
        return Chunks("POST", path("sessions", session_id, "workspace", "read"), bytes, {"paths": paths})

    @endpoint
    def write_files(self, session_id: str, tar: bytes | IO[bytes]) -> Ask[Session]:
        return Ask("POST", path("sessions", session_id, "workspace", "write"), Session, upload=tar)

    @endpoint
    def remove_files(self, session_id: str, paths: Sequence[str]) -> Ask[Session]:
        return Ask("POST", path("sessions", session_id, "workspace", "remove"), Session, {"paths": paths})
