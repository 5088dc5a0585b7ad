"""What many routes share: pages, waiting, and events."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any, Generic, TypeVar

from pydantic import Field, PlainValidator

from pinfold.protocols.model import Model, Reply

T = TypeVar("T")

DEFAULT_PAGE, MAX_PAGE = 50, 1000
MAX_WAIT_SECONDS = 3600
#: SQLite's largest integer.
MAX_INTEGER = 2**63 - 1


def _read_moment(value: object) -> datetime:
    try:
        # A query's `+` arrives as a space unless it was escaped.
        moment = datetime.fromisoformat(
            re.sub(r"(?<=:\d\d)(\.\d+)? (?=\d\d:\d\d$)", r"\1+", str(value).upper())
        )
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise ValueError("must be a date or a time, such as 2030-01-31 or 2030-01-31T09:30:00Z") from None


#: A time in a query. One without a zone is in UTC.
Moment = Annotated[datetime, PlainValidator(_read_moment, json_schema_input_type=datetime)]


class PageQuery(Model):
    cursor: Annotated[str, Field(max_length=512)] | None = Field(
        default=None, description="The `next_cursor` of the previous page."
    )
    limit: int = Field(default=DEFAULT_PAGE, ge=1, le=MAX_PAGE)


class Page(Reply, Generic[T]):
    items: list[T]
    next_cursor: str | None = None


class WaitQuery(Model):
    wait: float = Field(
        default=0,
        ge=0,
        le=MAX_WAIT_SECONDS,
        description="Wait up to this many seconds for the work to finish before replying.",
    )


class AfterQuery(Model):
    after: int = Field(
        default=0,
        ge=0,
        le=MAX_INTEGER,
        description="Send only the events after this id. `Last-Event-ID` overrides it.",
    )


class EventQuery(AfterQuery):
    follow: bool = Field(default=True, description="With false, the reply ends after the events so far.")


class Event(Reply):
    """One server-sent event."""

    id: int
    type: str
    data: Any
