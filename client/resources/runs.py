"""Routes for runs and blobs."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import IO

from pinfold.asks import Ask, Body, Chunks, path
from pinfold.protocols.api.files import StoredBlob
from pinfold.protocols.api.pages import Event, Page
from pinfold.protocols.api.runs import Batch, Cancelled, Run
from pinfold.protocols.model import timestamp
from pinfold.resource import Resource, W, download, endpoint, stream


def _moment(time: datetime | str | None) -> str | None:
    """Format a time for a query. A datetime without a zone is local, as everywhere in Python."""
    return timestamp(time) if isinstance(time, datetime) else time


def _step_stream(run_id: str, step: int, name: str, *, interactor: bool = False) -> Ask[bytes]:
    whose = ["interactor"] if interactor else []
    return Ask("GET", path("runs", run_id, "steps", str(step), *whose, name), bytes)


class Runs(Resource[W]):
    @endpoint
    def submit(self, request: Body, *, wait: float | None = None) -> Ask[Run]:
        """Submit a `CommandRequest` or a `CheckRequest`, and wait up to `wait` seconds for it to finish."""
        return Ask("POST", path("runs"), Run, request, {"wait": wait})

    @endpoint
    def submit_batch(self, requests: Sequence[Body], *, wait: float | None = None) -> Ask[Batch]:
        """Submit several runs at once. If one is refused, none is stored."""
        return Ask("POST", path("runs", "batch"), Batch, {"runs": list(requests)}, {"wait": wait})

    @endpoint
    def get(self, run_id: str, *, wait: float | None = None) -> Ask[Run]:
        return Ask("GET", path("runs", run_id), Run, query={"wait": wait})

    @endpoint
    def list(
        self,
        *,
        kind: str | None = None,
        state: str | None = None,
        job: str | None = None,
        labels: Mapping[str, str] | None = None,
        ending: str | None = None,
        result: str | None = None,
        search: str | None = None,
        since: datetime | str | None = None,
        until: datetime | str | None = None,
        person: str | None = None,
        cursor: str | None = None,
        limit: int | None = None,
    ) -> Ask[Page[Run]]:
        """List runs, newest first. A run must have all of `labels`, and be created from `since` and before `until`."""
        query = {
            "kind": kind,
            "state": state,
            "job": job,
            "person": person,
            "label": [f"{key}={value}" for key, value in (labels or {}).items()],
            "ending": ending,
            "result": result,
            "search": search,
            "since": _moment(since),
            "until": _moment(until),
            "cursor": cursor,
            "limit": limit,
        }
        return Ask("GET", path("runs"), Page[Run], query=query)

    @endpoint
    def cancel(self, run_id: str) -> Ask[Run]:
        return Ask("POST", path("runs", run_id, "cancel"), Run)

    @endpoint
    def cancel_labelled(self, labels: Mapping[str, str]) -> Ask[Cancelled]:
        """Cancel every unfinished run that has all of these labels."""
        return Ask("POST", path("runs", "cancel"), Cancelled, {"labels": labels})

    @endpoint
    def log(self, run_id: str) -> Ask[bytes]:
        return Ask("GET", path("runs", run_id, "log"), bytes)

    @download
    def evidence(self, run_id: str, evidence_path: str) -> Chunks:
        return Chunks("GET", path("runs", run_id, "evidence", *evidence_path.split("/")), bytes)

    @endpoint
    def stdout(self, run_id: str, step: int, *, interactor: bool = False) -> Ask[bytes]:
        """Get the whole stdout of a step. Steps count from 0."""
        return _step_stream(run_id, step, "stdout", interactor=interactor)

    @endpoint
    def stderr(self, run_id: str, step: int, *, interactor: bool = False) -> Ask[bytes]:
        return _step_stream(run_id, step, "stderr", interactor=interactor)

    @stream
    def events(self, run_id: str, *, after: int = 0) -> Ask[Event]:
        return Ask("GET", path("runs", run_id, "events"), Event, query={"after": after})


class Blobs(Resource[W]):
    @endpoint
    def upload(self, content: bytes | IO[bytes]) -> Ask[StoredBlob]:
        """Store bytes or a file as a blob. An open file is streamed."""
        return Ask("POST", path("blobs"), StoredBlob, upload=content)

    @endpoint
    def delete(self, digest: str) -> Ask[StoredBlob]:
        return Ask("DELETE", path("blobs", digest), StoredBlob)
