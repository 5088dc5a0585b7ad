"""What many routes share: pages, waiting, and events."""

from typing import Annotated, Any, Generic, TypeVar

from pydantic import Field

from pinfold.protocols.model import Model, Reply

T = TypeVar("T")

MAX_PAGE = 1000
MAX_WAIT_SECONDS = 3600
#: SQLite's largest integer.
MAX_INTEGER = 2**63 - 1


class PageQuery(Model):
    cursor: Annotated[str, Field(max_length=512)] | None = Field(
        default=None, description="The last page's `next_cursor`."
    )
    limit: int = Field(default=50, ge=1, le=MAX_PAGE)


class Page(Reply, Generic[T]):
    items: list[T]
    next_cursor: str | None = None


class WaitQuery(Model):
    wait: float = Field(
        default=0,
        ge=0,
        le=MAX_WAIT_SECONDS,
        description="Hold the reply this many seconds, or until it is finished.",
    )


class EventQuery(Model):
    after: int = Field(
        default=0, ge=0, le=MAX_INTEGER, description="An event id. `Last-Event-ID` overrides it."
    )


class Event(Reply):
    """One server-sent event."""

    id: int
    type: str
    data: Any
